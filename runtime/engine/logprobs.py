"""Log probabilities: the model's own, before any penalty, grammar or temperature, as in vLLM."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from headrace.core.contracts.logprobs import Table
from headrace.core.requests import Logprob
from headrace.runtime.engine.download import Download
from headrace.runtime.engine.layout import upload
from headrace.runtime.engine.sampler import Row
from headrace.runtime.engine.sequence import Chunk, Sequence

_SCORED_AT_ONCE = 128  # rows of a prompt, each a whole vocabulary of floats


class AnswerLogprobs:
    """Those of one step. It copies their logits, which sampling may change."""

    def __init__(self, logits: Tensor, rows: list[Row]) -> None:
        self._rows = rows
        self._where = upload([row.at for row in rows], logits.device)
        self._logits = logits.index_select(0, self._where)

    def score(self, tokens: Tensor) -> None:
        top = max(row.sequence.request.logprobs or 0 for row in self._rows)
        self._scores = _score(self._logits, tokens[self._where], top)
        del self._logits

    def deliver(self) -> None:
        """To the sequences, for those of the step's tokens that they have kept."""
        columns = (each.tolist() for each in self._scores.wait())
        for row, value, ids, values in zip(self._rows, *columns, strict=True):
            if row.output_index < row.sequence.output_length:
                top = tuple(zip(ids, values, strict=True))[: row.sequence.request.logprobs]
                row.sequence.logprobs.append(Logprob(value, top))


class PromptLogprobs:
    """Owns the scores of prompts that have not begun their answers. Each token is scored once."""

    def __init__(self, head: Callable[[Tensor], Tensor]) -> None:
        self.parts: dict[Sequence, list[Download]] = {}
        self._head = head

    def run(self, runner: Callable[[list[Chunk]], Tensor], chunks: list[Chunk]) -> Tensor:
        """The states that `runner` would give. It is asked for those of whole prompts too."""
        samples = {each.sequence: each.samples for each in chunks if each.sequence.unscored}
        if not samples:
            return runner(chunks)
        for chunk in chunks:
            if chunk.sequence in samples:
                chunk.samples = chunk.end - chunk.start
        states, at = runner(chunks), 0
        sampled: list[int] = []
        for chunk in chunks:
            start, at = at, at + chunk.samples
            if chunk.sequence in samples:
                self._score_chunk(chunk, states[start:at])
                chunk.samples = samples[chunk.sequence]
            sampled += range(at - chunk.samples, at)
        return states[upload(np.array(sampled, np.int64), states.device)]

    def deliver(self, sequence: Sequence) -> None:
        if parts := self.parts.pop(sequence, None):
            columns = zip(*(each.wait() for each in parts), strict=True)
            sequence.prompt_logprobs = Table(*(torch.cat(each).numpy().ravel() for each in columns))

    def _score_chunk(self, chunk: Chunk, states: Tensor) -> None:
        sequence = chunk.sequence
        prompt, top = sequence.request.prompt, sequence.request.prompt_logprobs or 0
        last = min(chunk.end, len(prompt) - 1)
        for start in range(len(prompt) - 1 - sequence.unscored, last, _SCORED_AT_ONCE):
            end = min(start + _SCORED_AT_ONCE, last)
            logits = self._head(states[start - chunk.start : end - chunk.start])
            following = upload(prompt[start + 1 : end + 1], states.device)
            self.parts[sequence].append(_score(logits, following, top))
            sequence.unscored -= end - start


def _score(logits: Tensor, tokens: Tensor, top: int) -> Download:
    logprobs = torch.log_softmax(logits, dim=-1, dtype=torch.float32)
    best = logprobs.topk(min(top, logits.shape[1]))
    return Download(logprobs.gather(1, tokens[:, None])[:, 0], best.indices.int(), best.values)
