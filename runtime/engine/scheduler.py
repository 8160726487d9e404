"""Continuous batching: what each step computes.

Sequences run first come, first served, within a budget of tokens a step. Only the newest can be
in the middle of its prompt, so those that are decoding never wait for budget. When the cache is
full the newest gives up its blocks and is computed again later. The oldest therefore always
makes progress, provided that one sequence fits in the cache, which the engine ensures.
"""

from collections import deque

from headrace.runtime.engine.blocks import BlockPool
from headrace.runtime.engine.sequence import Chunk, Sequence


class Scheduler:
    def __init__(self, pool: BlockPool, max_batch_size: int, max_batch_tokens: int) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.max_batch_size = min(max_batch_size, max_batch_tokens)
        self._max_batch_tokens = max_batch_tokens
        self._pool = pool

    def schedule(self) -> list[Chunk]:
        self._make_room()
        chunks: list[Chunk] = []
        budget = self._max_batch_tokens
        while budget and (len(chunks) < len(self.running) or self._admit_next()):
            sequence = self.running[len(chunks)]
            size = min(sequence.uncomputed, budget)
            chunks.append(Chunk(sequence, sequence.computed, sequence.computed + size))
            budget -= size
        return chunks

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence wherever it is, and free its blocks."""
        if sequence in self.running:
            self.running.remove(sequence)
            self._pool.release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def _make_room(self) -> None:
        grown = 0
        while grown < len(self.running):
            if self._pool.grow(self.running[grown]):
                grown += 1
            else:
                newest = self.running.pop()
                self._pool.release(newest)
                self.waiting.appendleft(newest)

    def _admit_next(self) -> bool:
        if not self.waiting or len(self.running) >= self.max_batch_size:
            return False
        if not self._pool.admit(self.waiting[0]):
            return False
        self.running.append(self.waiting.popleft())
        return True
