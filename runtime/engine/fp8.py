"""FP8 weights and activations."""

from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.core.errors import SetupError
from headrace.runtime.engine.linear import Linear, make_linear

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0

_SMALLEST_SCALE = 1e-12  # for a row of zeros
_HEADROOM = 2.0**15  # or sums would overflow float16, which still holds each weight exactly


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


def quantize(weight: Tensor) -> Fp8Weight:
    scales = row_scales(weight)
    return Fp8Weight(to_fp8(weight.float(), scales), scales.flatten(), None)


class Fp8Linear:
    """A product on a GPU's FP8 cores. A CPU can run it too, slowly."""

    def __init__(self, weight: Fp8Weight, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.input_scale = weight.input_scale
        self._columns = weight.values.t()
        self._scales = weight.scales.float().contiguous().view(1, -1)
        self._bias = None if bias is None else bias.to(dtype)
        self._dtype = dtype

    def __call__(self, rows: Tensor) -> Tensor:
        scales = (
            row_scales(rows) if self.input_scale is None else self.input_scale.repeat(len(rows), 1)
        )
        return self.product(to_fp8(rows, scales), scales)

    def product(self, values: Tensor, scales: Tensor) -> Tensor:
        # With a scale for each row, CUDA gives bfloat16 and nothing else.
        out = torch.bfloat16 if values.is_cuda else self._dtype
        result = torch._scaled_mm(
            values, self._columns, scales, self._scales, out_dtype=out, use_fast_accum=True
        ).to(self._dtype)
        return result if self._bias is None else result.add_(self._bias)


def make_scaled_linear(weight: Fp8Weight, bias: Tensor | None, dtype: torch.dtype) -> Linear:
    """It is tried here, since the fast path and the plain one both rely on it."""
    if any(size % 16 for size in weight.values.shape):
        return make_emulated_linear(weight, bias, dtype)
    linear = Fp8Linear(weight, None, dtype)
    rows = torch.randn(16, weight.values.shape[1], device=weight.values.device)
    values = to_fp8(rows, scales := row_scales(rows))
    expected = (values.float() * scales) @ weight.values.float().t() * weight.scales
    if not (linear.product(values, scales) - expected).norm() <= 0.03 * expected.norm():
        raise SetupError("FP8 products are wrong on this machine; set engine.kernels to false")
    return Fp8Linear(weight, bias, dtype)


def make_emulated_linear(weight: Fp8Weight, bias: Tensor | None, dtype: torch.dtype) -> Linear:
    """Every FP8 number is a 16-bit number too, so a plain product gives what an H100 would."""
    product = make_linear(weight.values.to(torch.bfloat16) / _HEADROOM, None, dtype)
    weight_scales = weight.scales * _HEADROOM

    def linear(rows: Tensor) -> Tensor:
        scales = row_scales(rows) if weight.input_scale is None else weight.input_scale
        result = product(to_fp8(rows, scales).to(dtype)) * (scales * weight_scales)
        return (result if bias is None else result + bias).to(dtype)

    return linear
