"""The engine's loop: schedule, launch, finish.

With `overlap`, a step is launched before the last one's tokens have been read, and takes them from
the device's own memory. The host then finishes one step while the device computes the next. A
sequence that turns out to have ended has wasted one row.
"""

import time
from collections.abc import Callable, Collection

import torch
from torch import Tensor

from headrace.core.requests import TokenRequest
from headrace.runtime.engine.blocks import BLOCK_TOKENS, BlockPool
from headrace.runtime.engine.interface import EngineStats, Progress, extend, new_sequence
from headrace.runtime.engine.model import Model
from headrace.runtime.engine.sampler import Row, sample
from headrace.runtime.engine.scheduler import Scheduler
from headrace.runtime.engine.sequence import Chunk, Sequence
from headrace.runtime.engine.speculation import MAX_SEQUENCES, Speculation

Runner = Callable[[list[Chunk], Tensor], Tensor]
"""From chunks, which it may reorder, and the last step's tokens, to the states to sample from."""


class _Launched:
    def __init__(self, chunks: list[Chunk], tokens: Tensor) -> None:
        self.chunks = chunks
        self._tokens = tokens.to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream().record_event() if tokens.is_cuda else None

    def wait(self) -> list[int]:
        if self._copied:
            self._copied.synchronize()
        return self._tokens.tolist()


class Engine:
    def __init__(
        self,
        model: Model,
        runner: Runner,
        pool: BlockPool,
        scheduler: Scheduler,
        *,
        context_tokens: int,
        overlap: bool,
        speculation: bool,
        adapters: Collection[str],
    ) -> None:
        self.context_tokens = context_tokens
        self.vocab_size = model.architecture.vocab_size
        self._model = model
        self._adapters = adapters
        self._runner = runner
        self._pool = pool
        self._scheduler = scheduler
        self._overlap = overlap
        self._speculates = speculation
        self._speculation = Speculation()
        self._launched: _Launched | None = None
        self._last_results = torch.zeros(1, dtype=torch.long, device=model.device)
        self._steps = 0

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting)

    def add(self, request: TokenRequest) -> Sequence:
        sequence = new_sequence(request, self.context_tokens, self.vocab_size, self._adapters)
        self._scheduler.waiting.append(sequence)
        return sequence

    def cancel(self, sequence: Sequence) -> None:
        self._scheduler.remove(sequence)

    @torch.inference_mode()
    def step(self) -> list[Progress]:
        running = self._scheduler.running
        speculates = self._speculates and len(running) <= MAX_SEQUENCES
        if self._overlap and not speculates and not any(each.reads_history for each in running):
            earlier, self._launched = self._launched, self._launch(self._scheduler.schedule())
            return self._finish(earlier)

        progress, self._launched = self._finish(self._launched), None
        began_s, chunks = time.perf_counter(), self._scheduler.schedule()
        for chunk, draft in self._speculation.drafts(chunks) if speculates else ():
            self._scheduler.add_draft(chunk, draft)
        progress += self._finish(self._launch(chunks), verifies=speculates)
        if speculates and any(chunk.samples for chunk in chunks):
            tokens = sum(chunk.end - chunk.start for chunk in chunks)
            self._speculation.saw_step(tokens, time.perf_counter() - began_s)
        return progress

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
            steps=self._steps,
            drafted_tokens=self._speculation.drafted,
            accepted_tokens=self._speculation.accepted,
        )

    def _launch(self, chunks: list[Chunk]) -> _Launched | None:
        if not chunks:
            return None
        states = self._runner(chunks, self._last_results)
        self._steps += 1
        sampled, rows, at = [], [], 0
        for chunk in chunks:
            sequence = chunk.sequence
            sequence.computed = chunk.end
            if chunk.end // BLOCK_TOKENS > sequence.named:
                self._pool.name_blocks(sequence)
            if count := chunk.samples:
                if not sequence.is_plain:
                    first = chunk.end - count + 1 - len(sequence.request.prompt)
                    rows += [Row(at + index, sequence, first + index) for index in range(count)]
                sampled.append(chunk)
                sequence.pending += 1
                sequence.row = at
                at += count
        if not sampled:
            return None
        self._last_results = sample(self._model.head(states), rows)
        return _Launched(sampled, self._last_results)

    def _finish(self, launched: _Launched | None, *, verifies: bool = False) -> list[Progress]:
        if launched is None:
            return []
        progress, results, at = [], launched.wait(), 0
        for chunk in launched.chunks:
            tokens = results[at : (at := at + chunk.samples)]
            if (sequence := chunk.sequence).pending:  # or it has ended since
                sequence.pending -= 1
                if verifies:
                    tokens = self._speculation.verify(chunk, tokens)
                    sequence.computed -= chunk.samples - len(tokens)
                progress.append(made := extend(sequence, tokens))
                if made.finished:
                    self._scheduler.remove(sequence)
        return progress
