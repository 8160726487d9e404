"""Matrix products, which are nearly all of a step's time."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

Linear = Callable[[Tensor], Tensor]

_HALF_EXPONENT = 15  # float16 holds numbers up to just under 2**16
_NEGLIGIBLE = 2.0**-23  # of a weight scaled that far: well below float32's own rounding


def make_linear(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Linear:
    bias = None if bias is None else bias.to(dtype)
    if weight.is_cpu and dtype == torch.float32 and (packed := _pack_as_half(weight, bias)):
        return packed
    return partial(torch.nn.functional.linear, weight=weight.to(dtype), bias=bias)


def _pack_as_half(weight: Tensor, bias: Tensor | None) -> Linear | None:
    """Float32 arithmetic on weights stored in 16 bits, where that loses nothing.

    Decoding on a CPU waits on memory, so half the bytes is about twice the speed. Checkpoints
    come in bfloat16, whose values float16 holds exactly once a power of two has moved them into
    its range. True float32 weights do not survive, and keep the plain product.
    """
    if torch.backends.quantized.engine not in ("x86", "fbgemm"):
        return None
    lowest, highest = weight.aminmax()
    _, exponent = math.frexp(max(-float(lowest), float(highest)))
    scale = 2.0 ** (_HALF_EXPONENT - exponent)
    scaled = weight * scale
    if not scaled.half().to(scaled.dtype).sub_(scaled).abs_().max() <= _NEGLIGIBLE:
        return None
    scaled_bias = None if bias is None else bias * scale
    packed = torch.ops.quantized.linear_prepack_fp16(scaled.float(), scaled_bias)
    product = torch.ops.quantized.linear_dynamic_fp16.default
    unscale = torch.tensor(1 / scale)

    def linear(rows: Tensor) -> Tensor:
        result: Tensor = product(rows, packed)
        return result.mul_(unscale)

    return linear
