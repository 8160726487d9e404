"""Drawing tokens at random from many rows at once, with no sort and no wait for the device.

A row is cut into blocks. A draw picks a block by its sum, and then a token in it, so only sums of
blocks need 64 bits. The k likeliest tokens lie in the k blocks with the likeliest best tokens.

`top_p` alone would need the whole row in order. Instead a drawn token is kept if those likelier
than it weigh less than `top_p`, and is otherwise drawn again from among those (as in FlashInfer).
The host cannot see when every row is done, so the number of tries is fixed. A row that is still
not done takes its likeliest token: under one in 10,000 do, for any `top_p` from 0.01 up.

How a row is treated depends on its own settings alone, and its random numbers on its seed and its
place in the answer. So an answer does not depend on what shares its batch, on whether it was
computed twice or resumed, or on what was guessed.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from headrace.runtime.engine.draw_settings import DRAW_SETTINGS, MOST_TRIES
from headrace.runtime.engine.layout import Numbers, upload

_BLOCK = 128
_NUMBERS_AT_ONCE = 1 << 27  # half a gigabyte, of which a draw holds up to three
_ALMOST_ONE = 1 - 1e-12


def draw(logits: Tensor, tokens: Tensor, rows: Numbers, places: Numbers, packed: bytes) -> None:
    """Set `tokens` at `rows`. Each has a place in its answer, and its packed settings."""
    settings = np.frombuffer(packed, DRAW_SETTINGS)
    most = max(1, _NUMBERS_AT_ONCE // logits.shape[1])
    for kind in np.unique(settings["kind"]):
        alike = np.flatnonzero(settings["kind"] == kind)
        for some in np.split(alike, range(most, len(alike), most)):
            where = upload(rows[some], logits.device)
            own = logits if len(some) == len(logits) else logits.index_select(0, where)
            drawn = _draw_alike(own, settings.take(some), places[some])
            tokens.index_copy_(0, where, drawn.clamp_(max=logits.shape[1] - 1))


def _draw_alike(logits: Tensor, settings: Numbers, places: Numbers) -> Tensor:
    tries = int(settings["tries"][0])
    uniforms = _uniforms(settings["seed"], places + settings["answered"], max(1, tries))
    columns = [settings[name] for name in ("coldness", "min_p", "top_k", "top_p")]
    table = upload(np.vstack([*columns, uniforms]), logits.device)[:, :, None]
    coldness, min_p, top_k, top_p = table[:4].float()
    if (settings["coldness"] != 1).any():
        logits = logits * coldness
    weights = torch.softmax(logits, dim=-1, dtype=torch.float32)
    if spare := -weights.shape[1] % _BLOCK:
        weights = pad(weights, (0, spare))
    if settings["min_p"].any():
        weights.masked_fill_(weights < min_p * weights.amax(dim=-1, keepdim=True), 0)
    if tries:
        return _from_nucleus(weights, top_p, table[4:])
    if most := int(settings["top_k"].max()):
        weights.masked_fill_(weights < _least_kept(weights, most, top_k, top_p), 0)
    return _pick(weights, _running_sums(weights), table[4])[:, 0]


def _least_kept(weights: Tensor, most: int, top_k: Tensor, top_p: Tensor) -> Tensor:
    blocks = _blocks(weights)
    chosen = blocks.amax(dim=-1).topk(min(most, blocks.shape[1]), sorted=False).indices
    candidates = blocks.gather(1, chosen[:, :, None].expand(-1, -1, _BLOCK)).flatten(1)
    best = candidates.topk(min(most, candidates.shape[1])).values
    ranks = torch.arange(best.shape[1], device=best.device)
    sums = (best * (ranks < top_k)).cumsum(dim=-1, dtype=torch.float64)
    return best.gather(1, (sums < top_p * sums[:, -1:]).sum(dim=-1, keepdim=True))


def _from_nucleus(weights: Tensor, top_p: Tensor, uniforms: Tensor) -> Tensor:
    tokens, sums = weights.argmax(dim=-1, keepdim=True), _running_sums(weights)
    limit = top_p * sums[:, -1:]
    is_done = torch.zeros_like(tokens, dtype=torch.bool)
    for uniform in uniforms:
        drawn = _pick(weights, sums, uniform)
        weights.masked_fill_(weights <= weights.gather(1, drawn), 0)
        sums = _running_sums(weights)
        is_kept = (sums[:, -1:] < limit) & ~is_done
        tokens = torch.where(is_kept, drawn, tokens)
        is_done |= is_kept
    return tokens[:, 0]


def _blocks(weights: Tensor) -> Tensor:
    return weights.view(len(weights), -1, _BLOCK)


def _running_sums(weights: Tensor) -> Tensor:
    return _blocks(weights).sum(dim=-1).cumsum(dim=-1, dtype=torch.float64)


def _pick(weights: Tensor, sums: Tensor, uniform: Tensor) -> Tensor:
    target = uniform * sums[:, -1:]
    block = _first_above(sums, target)
    below = pad(sums, (1, 0)).gather(1, block)
    share = ((target - below) / (sums.gather(1, block) - below)).clamp_(max=_ALMOST_ONE)
    members = _blocks(weights).gather(1, block[:, :, None].expand(-1, -1, _BLOCK))[:, 0]
    inner = members.cumsum(dim=-1, dtype=torch.float64)
    return block * _BLOCK + _first_above(inner, share * inner[:, -1:])


def _first_above(sums: Tensor, target: Tensor) -> Tensor:
    """It stays in range even for a row of zeros or NaN."""
    return torch.searchsorted(sums, target, right=True).clamp_(max=sums.shape[1] - 1)


def _uniforms(seeds: Numbers, places: Numbers, count: int) -> Numbers:
    """[count, rows], from SplitMix64 (Steele et al., 2014), which can start at any place."""
    counters = (places * MOST_TRIES + np.arange(1, count + 1)[:, None]).astype(np.uint64)
    bits = _mixed(_mixed(seeds) + counters * np.uint64(0x9E3779B97F4A7C15))
    uniforms: Numbers = (bits >> np.uint64(11)) / float(1 << 53)
    return uniforms


def _mixed(bits: Numbers) -> Numbers:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    mixed: Numbers = bits
    return mixed
