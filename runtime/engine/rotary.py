"""Rotary position embeddings, with Llama 3's scaling."""

import math

import torch
from torch import Tensor

from headrace.core.checkpoint import Architecture, Llama3Scaling


def frequencies(architecture: Architecture) -> Tensor:
    size = architecture.head_size
    plain: Tensor = 1.0 / architecture.rope_base ** (torch.arange(0, size, 2).float() / size)
    scaling = architecture.rope_scaling
    return plain if scaling is None else _stretched(plain, scaling)


def _stretched(plain: Tensor, scaling: Llama3Scaling) -> Tensor:
    """Slow waves are slowed by the whole factor, fast ones not at all, and the rest in between."""
    turns = scaling.original_context_tokens * plain / (2 * math.pi)
    band = scaling.high_freq_factor - scaling.low_freq_factor
    kept = ((turns - scaling.low_freq_factor) / band).clamp(0, 1)
    return torch.lerp(plain / scaling.factor, plain, kept)


class Rotation:
    """The rotation of one step's tokens, worked out once for all layers."""

    def __init__(self, positions: Tensor, frequencies: Tensor, dtype: torch.dtype) -> None:
        angles = (positions[:, None] * frequencies)[:, None]
        cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
        self._cos = torch.cat([cos, cos], dim=-1)
        self._sin = torch.cat([-sin, sin], dim=-1)

    def __call__(self, heads: Tensor) -> None:
        """Rotate [tokens, heads, head size] in place. A head's two halves are paired."""
        swapped = heads.roll(heads.shape[-1] // 2, dims=-1)
        heads.mul_(self._cos).addcmul_(swapped, self._sin)
