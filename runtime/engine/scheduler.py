"""Continuous batching: what each step computes.

Sequences run first come, first served, within a budget of tokens a step. Only the newest can be
in the middle of its prompt, so those that are decoding never wait for budget. When the cache is
full the newest gives up its blocks and is computed again later. The oldest therefore always
makes progress, provided that one sequence fits in the cache, which the engine ensures.
"""

from collections import deque

from headrace.core.requests import Tokens
from headrace.runtime.engine.blocks import BLOCK_TOKENS, BlockPool
from headrace.runtime.engine.sequence import Chunk, Sequence


class Scheduler:
    def __init__(
        self,
        pool: BlockPool,
        max_batch_size: int,
        max_batch_tokens: int,
        short_tokens: int | None = None,
    ) -> None:
        """A sequence that grows past `short_tokens` is computed again, as LongRoPE requires."""
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, None] = {}
        self.max_batch_size = min(max_batch_size, max_batch_tokens)
        self.spare_tokens = 0
        """What the last step has left of its budget."""
        self._max_batch_tokens = max_batch_tokens
        self._short_tokens = short_tokens
        self._pool = pool

    def schedule(self) -> list[Chunk]:
        if self._short_tokens:
            self._restart_those_now_long()
        self._make_room()
        chunks: list[Chunk] = []
        budget = self._max_batch_tokens
        queue = iter(list(self.running))
        while budget and (sequence := next(queue, None) or self._admit_next()):
            start, length = sequence.computed, len(sequence.tokens) + sequence.pending
            if length < sequence.limit:  # or its last token is on its way
                end = length if length - start <= budget else start + budget
                chunks.append(Chunk(sequence, start, end, end == length))
                budget -= end - start
        self.spare_tokens = budget
        return chunks

    def add_draft(self, chunk: Chunk, draft: Tokens) -> None:
        """As much of it as there is room for. A guess is never worth another's place."""
        draft = draft[: min(self.spare_tokens, chunk.sequence.limit - chunk.end - 1)]
        if self._short_tokens and not chunk.sequence.is_long:
            draft = draft[: self._short_tokens - chunk.end]
        if draft and self._pool.grow(chunk.sequence, chunk.end + len(draft)):
            chunk.draft = draft
            chunk.end += len(draft)
            chunk.samples += len(draft)
            self.spare_tokens -= len(draft)

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence wherever it is, and free its blocks."""
        sequence.pending = 0
        if sequence in self.running:
            del self.running[sequence]
            self._pool.release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def _restart_those_now_long(self) -> None:
        for sequence in reversed(list(self.running)):
            if self._becomes_long(sequence):
                del self.running[sequence]
                self._pool.release(sequence)
                self.waiting.appendleft(sequence)

    def _becomes_long(self, sequence: Sequence) -> bool:
        length = len(sequence.tokens) + sequence.pending
        is_past = self._short_tokens is not None and self._short_tokens < length < sequence.limit
        return is_past and not sequence.is_long

    def _make_room(self) -> None:
        for sequence in list(self.running):
            length = len(sequence.tokens) + sequence.pending
            if len(sequence.blocks) * BLOCK_TOKENS < length < sequence.limit:
                while sequence in self.running and not self._pool.grow(sequence, length):
                    newest, _ = self.running.popitem()
                    self._pool.release(newest)
                    self.waiting.appendleft(newest)

    def _admit_next(self) -> Sequence | None:
        if not self.waiting or len(self.running) >= self.max_batch_size:
            return None
        if self._becomes_long(first := self.waiting[0]):
            first.is_long, first.digests = True, []
        if not self._pool.admit(first):
            return None
        self.running[sequence := self.waiting.popleft()] = None
        return sequence
