"""FP8 weights and activations."""

from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.runtime.engine.linear import Linear, make_linear

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0

_SMALLEST_SCALE = 1e-12  # for a row of zeros


@dataclass(frozen=True, slots=True)
class Fp8Weight:
    """The real weight is `values` times `scales`, which has one entry for each row."""

    values: Tensor
    scales: Tensor
    input_scale: Tensor | None
    """None where each token is scaled by its own largest value."""


def to_fp8(values: Tensor, scale: Tensor) -> Tensor:
    # The cast alone would turn whatever is out of range into NaN.
    return (values / scale).clamp_(-FP8_MAX, FP8_MAX).to(FP8)


def row_scales(rows: Tensor) -> Tensor:
    return (rows.abs().amax(dim=-1, keepdim=True).float() / FP8_MAX).clamp_(min=_SMALLEST_SCALE)


def make_fp8_linear(weight: Fp8Weight, bias: Tensor | None, dtype: torch.dtype) -> Linear:
    """Every FP8 number is a 16-bit number too, so a plain product gives what an H100 would."""
    product = make_linear(weight.values.to(torch.bfloat16), None, dtype)

    def linear(rows: Tensor) -> Tensor:
        scales = row_scales(rows) if weight.input_scale is None else weight.input_scale
        result = product(to_fp8(rows, scales).to(dtype)) * scales * weight.scales
        return (result if bias is None else result + bias).to(dtype)

    return linear
