"""Choosing each sequence's next token.

A sequence draws from its own seeded source, once a token. Its answer therefore does not depend
on what shares its batch, or on whether it was set aside and computed again.
"""

import torch
from torch import Tensor

from headrace.core.requests import Sampling
from headrace.runtime.engine.sequence import Sequence


@torch.inference_mode()
def sample(logits: Tensor, sequences: list[Sequence]) -> list[int]:
    for row, sequence in zip(logits, sequences, strict=True):
        _penalize(row, sequence)
        if banned := _banned(sequence):
            row[banned] = -torch.inf
    tokens: list[int] = logits.argmax(dim=-1).tolist()
    for index, sequence in enumerate(sequences):
        sampling = sequence.request.sampling
        if not sampling.greedy:
            tokens[index] = _draw(logits[index], sampling, sequence.random.random())
    return tokens


def _penalize(logits: Tensor, sequence: Sequence) -> None:
    """Repetition counts the prompt, as in transformers; the other two do not, as at OpenAI."""
    sampling = sequence.request.sampling
    if (penalty := sampling.repetition_penalty) != 1:
        seen = torch.tensor(sequence.tokens, device=logits.device)
        scores = logits[seen]
        logits[seen] = torch.where(scores > 0, scores / penalty, scores * penalty)
    if (sampling.presence_penalty or sampling.frequency_penalty) and sequence.output_length:
        counts = torch.tensor(sequence.output, device=logits.device).bincount(minlength=len(logits))
        logits -= sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)


def _banned(sequence: Sequence) -> list[int]:
    request = sequence.request
    endings = list(request.banned_sequences)
    if sequence.output_length < request.min_tokens:
        endings += [stop for stop in request.stop_sequences if len(stop) == 1]
        if request.end_id is not None:
            endings.append((request.end_id,))
    return [ending[-1] for ending in endings if sequence.ends_with(ending[:-1])]


def _draw(logits: Tensor, sampling: Sampling, uniform: float) -> int:
    # Extreme penalties and tiny temperatures overflow float32, but not this.
    scores = logits.nan_to_num().double() / sampling.temperature
    order = None
    if sampling.top_k or sampling.top_p < 1:
        scores, order = scores.topk(min(sampling.top_k or len(scores), len(scores)))
    cumulative = scores.softmax(dim=-1).cumsum(dim=-1)
    last = min(int((cumulative < sampling.top_p * cumulative[-1]).sum()), len(scores) - 1)
    index = min(int((cumulative <= uniform * cumulative[last]).sum()), last)
    return index if order is None else int(order[index])
