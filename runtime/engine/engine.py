"""The engine's loop: schedule, run, finish."""

import torch

from headrace.core.requests import TokenRequest
from headrace.runtime.engine.attention import Batch, cache_shape
from headrace.runtime.engine.blocks import BLOCK_TOKENS, BlockPool, blocks_for
from headrace.runtime.engine.interface import EngineStats, Progress, extend, new_sequence
from headrace.runtime.engine.model import Model
from headrace.runtime.engine.sampler import sample
from headrace.runtime.engine.scheduler import Scheduler
from headrace.runtime.engine.sequence import Sequence


class Engine:
    def __init__(
        self,
        model: Model,
        *,
        context_tokens: int,
        cache_tokens: int,
        max_batch_size: int,
        max_batch_tokens: int,
        prefix_reuse: bool,
    ) -> None:
        self._model = model
        self._context_tokens = context_tokens
        self._pool = BlockPool(blocks_for(cache_tokens), prefix_reuse=prefix_reuse)
        self._scheduler = Scheduler(self._pool, max_batch_size, max_batch_tokens)
        shape = cache_shape(model.architecture, self._pool.size * BLOCK_TOKENS)
        self._cache = torch.empty(shape, dtype=model.dtype, device=model.device)

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting)

    def add(self, request: TokenRequest) -> Sequence:
        sequence = new_sequence(request, self._context_tokens, self._model.architecture.vocab_size)
        self._scheduler.waiting.append(sequence)
        return sequence

    def cancel(self, sequence: Sequence) -> None:
        self._scheduler.remove(sequence)

    def step(self) -> list[Progress]:
        chunks = self._scheduler.schedule()
        if not chunks:
            return []
        batch = Batch(chunks, self._cache, self._model.architecture)
        logits = self._model(batch)
        for chunk in chunks:
            self._pool.advance(chunk.sequence, chunk.end)
        sequences = batch.sampled_sequences
        tokens = sample(logits, sequences)
        return [self._append(*pair) for pair in zip(sequences, tokens, strict=True)]

    def stats(self) -> EngineStats:
        running = self._scheduler.running
        return EngineStats(
            running=len(running),
            waiting=len(self._scheduler.waiting),
            prefilling=sum(1 for sequence in running if not sequence.output_length),
            max_batch_size=self._scheduler.max_batch_size,
            blocks=self._pool.size,
            free_blocks=self._pool.free,
            reused_blocks=self._pool.reused,
            block_tokens=BLOCK_TOKENS,
        )

    def _append(self, sequence: Sequence, token: int) -> Progress:
        progress = extend(sequence, [token])
        if progress.finished:
            self._scheduler.remove(sequence)
        return progress
