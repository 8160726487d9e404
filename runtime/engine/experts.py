"""A mixture of experts: a router sends each token through a few of many small MLPs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear

from headrace.runtime.engine.fp8 import row_scales, to_fp8

ExpertLinear = Callable[[int, Tensor], Tensor]
"""One projection of every expert: from an expert's number and its rows, to their product."""


@dataclass(frozen=True, slots=True)
class Stack:
    """An `ExpertLinear` in one tensor, which is what the fused path needs."""

    values: Tensor
    """[experts, outputs, inputs]. FP8 numbers are held in 16 bits where there are no FP8 cores."""
    scales: Tensor | None = None
    """[experts, outputs], if it is quantized."""
    input_scale: Tensor | None = None

    def __call__(self, expert: int, rows: Tensor) -> Tensor:
        if self.scales is None:
            return linear(rows, self.values[expert])
        scales = row_scales(rows) if self.input_scale is None else self.input_scale
        product = linear(to_fp8(rows, scales).float(), self.values[expert].float())
        return (product * scales * self.scales[expert]).to(rows.dtype)


@dataclass(frozen=True, slots=True)
class ExpertWeights:
    router: Tensor
    gate_up: ExpertLinear
    down: ExpertLinear
    chosen: int
    normalizes: bool

    def mix(self, rows: Tensor, gated: Callable[[Tensor], Tensor]) -> Tensor:
        """The plain path, in which the host waits to learn which experts were chosen."""
        shares, experts = linear(rows, self.router).float().softmax(dim=-1).topk(self.chosen)
        if self.normalizes:
            shares /= shares.sum(dim=-1, keepdim=True)
        order = experts.flatten().argsort()
        counts = experts.flatten().bincount().tolist()
        inputs = rows[order // self.chosen].split_with_sizes(counts)
        results = rows.new_empty((len(order), rows.shape[1]))
        results[order] = torch.cat(
            [
                self.down(expert, gated(self.gate_up(expert, each)))
                for expert, each in enumerate(inputs)
                if len(each)
            ]
        )
        weighted = results.view(len(rows), self.chosen, -1) * shares[..., None]
        return weighted.sum(dim=1).to(rows.dtype)
