"""Who holds which block of the KV cache.

A full block is known by a digest of every token up to its end. It keeps that name after its
sequences have left, so a later prompt with the same start skips the work. Named blocks count as
free, and the one that has been unused longest is taken first when nothing else is left.
"""

import hashlib
from array import array
from collections import OrderedDict

from headrace.core.requests import TokenRequest
from headrace.runtime.engine.sequence import Sequence

BLOCK_TOKENS = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class BlockPool:
    def __init__(self, size: int, *, prefix_reuse: bool) -> None:
        self.size = size
        self.reused = 0
        self._prefix_reuse = prefix_reuse
        self._holders = [0] * size
        self._blank = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def admit(self, sequence: Sequence) -> bool:
        """Give a new sequence blocks for all of its tokens, or none at all."""
        cached = self._cached_prefix(sequence)
        already_held = sum(1 for block in cached if self._holders[block])
        length = len(sequence.tokens) + sequence.pending
        if blocks_for(length) - already_held > self.free:
            return False
        for block in cached:
            self._idle.pop(block, None)
            self._holders[block] += 1
        self.reused += len(cached)
        sequence.blocks, sequence.named = array("i", cached), len(cached)
        sequence.computed = len(cached) * BLOCK_TOKENS
        return self.grow(sequence, length)

    def grow(self, sequence: Sequence, length: int) -> bool:
        """Make room for so many tokens in all, if there is any."""
        needed = blocks_for(length) - len(sequence.blocks)
        if needed > self.free:
            return False
        sequence.blocks.extend(self._take() for _ in range(needed))
        return True

    def name_blocks(self, sequence: Sequence) -> None:
        """Those that are full of tokens that are computed, and known."""
        full = min(sequence.computed, len(sequence.tokens)) // BLOCK_TOKENS
        filled, sequence.named = range(sequence.named, full), full
        for index in filled if self._prefix_reuse else ():
            digest = _digest(sequence, index)
            if digest not in self._block_of:
                self._block_of[digest] = sequence.blocks[index]
                self._digest_of[sequence.blocks[index]] = digest

    def release(self, sequence: Sequence) -> None:
        # Last block first, so that a prefix's end is evicted before its start.
        for block in reversed(sequence.blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._digest_of:
                self._idle[block] = None
            else:
                self._blank.append(block)
        sequence.blocks = array("i")
        sequence.computed = sequence.named = 0

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        usable = sequence.reusable_tokens // BLOCK_TOKENS if self._prefix_reuse else 0
        blocks = []
        for index in range(usable):
            block = self._block_of.get(_digest(sequence, index))
            if block is None:
                break
            blocks.append(block)
        return blocks

    def _take(self) -> int:
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            del self._block_of[self._digest_of.pop(block)]
        self._holders[block] = 1
        return block


def _digest(sequence: Sequence, index: int) -> bytes:
    """Not `hash`: a collision would answer one prompt from another's cache."""
    digests = sequence.digests
    while len(digests) <= index:
        start = len(digests) * BLOCK_TOKENS
        tokens = array("i", sequence.tokens[start : start + BLOCK_TOKENS]).tobytes()
        before = digests[-1] if digests else _origin(sequence.request)
        kind = b"long" if sequence.is_long else b""
        digests.append(hashlib.sha256(before + tokens + kind).digest())
    return digests[index]


def _origin(request: TokenRequest) -> bytes:
    """An adapter's name is enough, since an engine's adapters never change."""
    return hashlib.sha256(repr((request.cache_salt, request.adapter)).encode()).digest()
