"""Rotary position embeddings, and the ways in which models stretch them to longer contexts."""

import math

import torch
from torch import Tensor

from headrace.core.checkpoint import Architecture
from headrace.core.rope import Rope


def frequencies(architecture: Architecture) -> Tensor:
    """[layers, 2, pairs]: of a short sequence and of a long one, which differ only in LongRoPE."""
    tables = {rope: _table(rope, architecture.head_size) for rope in set(architecture.ropes)}
    return torch.stack([tables[rope] for rope in architecture.ropes])


def _table(rope: Rope, head_size: int) -> Tensor:
    size = rope.rotated_size(head_size)
    plain: Tensor = 1.0 / rope.rope_theta ** (torch.arange(0, size, 2).float() / size)
    if rope.rope_type == "longrope":
        return plain / torch.tensor([rope.short_factor, rope.long_factor])
    kept = _kept_shares(rope, plain)
    return torch.lerp(plain / (rope.factor or 1), plain, kept).expand(2, -1)


def _kept_shares(rope: Rope, plain: Tensor) -> Tensor:
    """0 for a wave that is slowed by the whole factor, and 1 for one that keeps its speed."""
    if rope.rope_type == "llama3":
        assert rope.low_freq_factor
        assert rope.high_freq_factor
        turns = rope.original_max_position_embeddings * plain / (2 * math.pi)
        band = rope.high_freq_factor - rope.low_freq_factor
        return ((turns - rope.low_freq_factor) / band).clamp(0, 1)
    if rope.rope_type == "yarn":
        return _yarn_shares(rope, len(plain))
    return torch.full_like(plain, 0.0 if rope.rope_type == "linear" else 1.0)


def _yarn_shares(rope: Rope, pairs: int) -> Tensor:
    def pair_that_makes(turns: float) -> float:
        period = rope.original_max_position_embeddings / turns
        return pairs * math.log(period / (2 * math.pi), rope.rope_theta)

    first, last = pair_that_makes(rope.beta_fast), pair_that_makes(rope.beta_slow)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    return 1 - ((torch.arange(pairs) - first) / (last - first or 0.001)).clamp(0, 1)


class Rotation:
    """The rotation of one step's tokens, in the layers that share one table of frequencies."""

    def __init__(
        self, rope: Rope, table: Tensor, positions: Tensor, long: Tensor | None, dtype: torch.dtype
    ) -> None:
        """`long` is 1 for each token of a sequence that is past the model's `short_tokens`."""
        angles = (positions[:, None] * table[0 if long is None else long])[:, None]
        cos, sin = angles.cos(), angles.sin()
        if (magnitude := rope.magnitude) != 1:
            cos, sin = cos * magnitude, sin * magnitude
        self._cos = torch.cat([cos, cos], dim=-1).to(dtype)
        self._sin = torch.cat([-sin, sin], dim=-1).to(dtype)

    def __call__(self, heads: Tensor) -> None:
        """Rotate [tokens, heads, head size] in place. The rotated part's two halves are paired."""
        if (size := self._cos.shape[-1]) < heads.shape[-1]:
            heads = heads[..., :size]
        swapped = heads.roll(size // 2, dims=-1)
        heads.mul_(self._cos).addcmul_(swapped, self._sin)


def rotations(
    architecture: Architecture,
    tables: Tensor,
    positions: Tensor,
    long: Tensor | None,
    dtype: torch.dtype,
) -> list[Rotation]:
    """Each layer's, worked out once for all that are alike."""
    found: dict[int, Rotation] = {}
    for layer, rope in enumerate(architecture.ropes):
        if id(rope) not in found:
            found[id(rope)] = Rotation(rope, tables[layer], positions, long, dtype)
    return [found[id(rope)] for rope in architecture.ropes]
