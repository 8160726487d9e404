"""One rank's share of each product, under the names that a TensorRT-LLM checkpoint gives."""

import itertools
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from headrace.runtime.engine.fp8 import Fp8Weight, to_fp8
from headrace.runtime.engine.weights import Weights

Tensors = dict[str, Tensor]


@dataclass(frozen=True, slots=True)
class Projection:
    """In 16 bits, or in FP8 with a scale for each output."""

    values: Tensor
    bias: Tensor | None
    scales: Tensor | None = None
    input_scale: Tensor | None = None

    @classmethod
    def read(cls, weights: Weights, module: str, dtype: torch.dtype) -> Self:
        matrix, bias = weights.matrix(module), weights.optional(f"{module}.bias")
        bias = None if bias is None else bias.to(dtype)
        if isinstance(matrix, Fp8Weight):
            return cls(matrix.values, bias, matrix.scales, matrix.input_scale)
        return cls(matrix.to(dtype), bias)

    def split(self, sizes: list[int]) -> list[Self]:
        """By its outputs, where a checkpoint joins several."""
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [self._outputs(slice(*each)) for each in bounds]

    def share_of_outputs(self, shares: int, share: int) -> Self:
        size = len(self.values) // shares
        return self._outputs(slice(share * size, (share + 1) * size))

    def share_of_inputs(self, shares: int, share: int) -> Self:
        return replace(self, values=self.values.chunk(shares, 1)[share])

    def _outputs(self, rows: slice) -> Self:
        bias, scales = (None if each is None else each[rows] for each in (self.bias, self.scales))
        return replace(self, values=self.values[rows], bias=bias, scales=scales)


def joined(*parts: Projection) -> Tensors:
    """With static scales, all the parts take the largest."""
    tensors = {}
    if biases := [each.bias for each in parts if each.bias is not None]:
        tensors["bias"] = torch.cat(biases)
    values = [each.values for each in parts]
    scales = [each.scales for each in parts if each.scales is not None]
    if input_scales := [each.input_scale for each in parts if each.input_scale is not None]:
        scale = torch.cat(scales).max()
        pairs = zip(values, scales, strict=True)
        values = [to_fp8(each.float(), scale / own[0]) for each, own in pairs]
        tensors["weights_scaling_factor"] = scale[None]
        tensors["activation_scaling_factor"] = torch.stack(input_scales).max()[None]
    elif scales:
        tensors["per_channel_scale"] = torch.cat(scales)
    return tensors | {"weight": torch.cat(values)}


def stacked(experts: list[Tensors]) -> Tensors:
    """Each keeps its weights' scale, and all share one for their inputs."""
    tensors = {name: torch.stack([each[name] for each in experts]) for name in experts[0]}
    if (input_scales := tensors.get("activation_scaling_factor")) is not None:
        tensors["activation_scaling_factor"] = input_scales.amax(dim=0)
    return tensors
