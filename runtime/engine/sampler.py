"""Choosing next tokens, on the device.

The order is vLLM's: the grammar, bans and biases, penalties, and then the temperature, `min_p`,
`top_k` and `top_p`. Each takes a few calls for the whole batch, and none waits for the device.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.runtime.engine.drawing import draw
from headrace.runtime.engine.layout import Numbers, upload
from headrace.runtime.engine.sequence import Sequence

_MOST_LOGIT = 1e30  # an extreme penalty must not make a logit infinite, or the row would be NaN


class Row(NamedTuple):
    """A row of logits from which more is wanted than the likeliest token."""

    at: int
    sequence: Sequence
    output_index: int


def sample(logits: Tensor, rows: list[Row]) -> Tensor:
    """This may change `logits`."""
    if adjusted := [row for row in rows if row.sequence.bans_or_biases]:
        _ban(logits, adjusted)
        if biased := [row for row in adjusted if row.sequence.request.sampling.logit_bias]:
            _bias(logits := logits.float(), biased)
    if penalized := [row for row in rows if row.sequence.is_penalized]:
        _penalize(logits := logits.float(), penalized)
    drawn = [row for row in rows if row.sequence.draw_settings]
    if len(drawn) < len(logits):
        tokens = logits.argmax(dim=-1)
    else:
        tokens = logits.new_empty(len(logits), dtype=torch.long)
    if drawn:
        at, sequences, places = zip(*drawn, strict=True)
        settings = b"".join([each.draw_settings for each in sequences])
        draw(logits, tokens, np.array(at), np.array(places), settings)
    return tokens


def apply_masks(logits: Tensor, masks: Mapping[int, bytes]) -> None:
    """`masks` has, by row, a bit for each token that is allowed."""
    device, where = logits.device, upload(list(masks), logits.device)
    packed = upload(_joined(masks.values(), np.uint8), device)
    bits = packed[:, None] >> torch.arange(8, dtype=torch.uint8, device=device) & 1
    is_banned = bits.view(len(masks), -1)[:, : logits.shape[1]] == 0
    logits.index_copy_(0, where, logits.index_select(0, where).masked_fill_(is_banned, -torch.inf))


def _ban(logits: Tensor, rows: list[Row]) -> None:
    if bans := [row.at * logits.shape[1] + token for row in rows for token in _banned(row)]:
        logits.view(-1).index_fill_(0, upload(bans, logits.device), -torch.inf)


def _bias(logits: Tensor, rows: list[Row]) -> None:
    pairs = [row.sequence.biases for row in rows]
    ids, biases = np.concatenate(pairs).T
    starts = np.repeat([row.at * logits.shape[1] for row in rows], list(map(len, pairs)))
    where = upload(starts + ids.astype(np.int64), logits.device)
    logits.view(-1).index_add_(0, where, upload(biases.astype(np.float32), logits.device))


def _penalize(logits: Tensor, rows: list[Row]) -> None:
    """Only the logits of tokens that a sequence holds are read and written."""
    device, held = logits.device, [row.sequence.token_counts() for row in rows]
    lengths = [len(each.ids) for each in held]
    if not any(lengths):
        return
    ids = upload(_joined([each.ids for each in held], np.int32), device)
    at, repeats = upload(np.array([[row.at for row in rows], lengths]), device)
    owners = torch.repeat_interleave(repeats, output_size=len(ids))
    penalties = _joined([each.penalties for each in held], np.float64).reshape(-1, 3)
    repetition, presence, frequency = upload(penalties, device)[owners].T
    where = at[owners] * logits.shape[1] + ids
    scores = logits.view(-1)[where]
    changed = torch.where(scores > 0, scores / repetition, scores * repetition)
    if penalties[:, 1:].any():
        counts = upload(_joined([each.counts for each in held], np.int32), device)
        changed -= frequency * counts + presence * (counts > 0)
    changed = changed.clamp_(-_MOST_LOGIT, _MOST_LOGIT).float()
    logits.view(-1).index_copy_(0, where, torch.where(scores.isinf(), scores, changed))


def _banned(row: Row) -> list[int]:
    request = row.sequence.request
    banned = row.sequence.banned_next() if request.banned_sequences else []
    if row.output_index < request.min_tokens:
        banned += [stop[0] for stop in request.stop_sequences if len(stop) == 1]
        if request.end_id is not None:
            banned.append(request.end_id)
    return banned


def _joined(parts: Iterable[Any], dtype: type) -> Numbers:
    return np.frombuffer(bytearray().join(parts), dtype)
