"""A mixture of experts on the fused path: routed on the device, so a CUDA graph can hold it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from headrace.core.decoder_settings import Activation
from headrace.runtime.engine.experts import ExpertLinear, ExpertWeights, Stack
from headrace.runtime.engine.fast import expert_kernels
from headrace.runtime.engine.fp8 import FP8, row_scales, to_fp8

Quantize = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]
"""From rows and perhaps a static scale, to the rows in FP8 and the scale of each."""


class Tile(NamedTuple):
    rows: int
    columns: int
    """Of a gate and what it multiplies, together."""
    depth_bytes: int
    warps: int
    stages: int


_FEW = Tile(16, 128, 128, 4, 3)  # for experts that each have this many tokens or fewer
_MANY = Tile(64, 128, 128, 4, 3)


class Routing:
    """Which experts one layer's tokens have chosen. A token whose slot is negative is padding."""

    def __init__(
        self, experts: ExpertWeights, rows: Tensor, slots: Tensor, quantize: Quantize
    ) -> None:
        self._experts = experts
        self._rows = rows
        self._slots = slots
        self._quantize = quantize
        count = len(experts.router)
        self._shares = rows.new_empty(len(rows) * experts.chosen, dtype=torch.float32)
        self._counts = slots.new_zeros(next_power_of_2(count))
        self._members = slots.new_empty((count, len(rows)))
        expert_kernels.choose_experts[(len(rows),)](
            torch.nn.functional.linear(rows, experts.router),
            slots,
            self._shares,
            self._counts,
            self._members,
            len(rows),
            EXPERTS=count,
            PADDED_EXPERTS=len(self._counts),
            CHOSEN=experts.chosen,
            NORMALIZES=experts.normalizes,
            num_warps=1,
        )

    def mix(self, activation: Activation) -> Tensor:
        gated = self._product(self._experts.gate_up, self._rows, activation)
        outputs = self._product(self._experts.down, gated, None)
        results, width = torch.empty_like(self._rows), self._rows.shape[1]
        expert_kernels.add_shares[(len(results),)](
            outputs,
            self._shares,
            self._slots,
            results,
            WIDTH=width,
            PADDED=next_power_of_2(width),
            CHOSEN=self._experts.chosen,
            num_warps=8,
        )
        return results

    def _product(self, stack: ExpertLinear, rows: Tensor, gate: Activation | None) -> Tensor:
        """A row for each choice, from a row for each token or for each choice."""
        assert isinstance(stack, Stack)
        (count, outputs, inputs), choices = stack.values.shape, len(self._shares)
        tile = _MANY if choices > count * _FEW.rows else _FEW
        columns = tile.columns
        if gate:
            outputs, columns = outputs // 2, columns // 2
        # What is quantized next must hold numbers in its rows of padding too.
        is_quantized = stack.scales is not None
        results = (rows.new_zeros if gate and is_quantized else rows.new_empty)((choices, outputs))
        values, scales = self._quantized(stack, rows) if is_quantized else (rows, rows)
        most_tiles = min(count, choices) + choices // tile.rows
        expert_kernels.multiply_by_expert[(most_tiles, cdiv(outputs, columns))](
            values,
            scales,
            stack.values,
            scales if stack.scales is None else stack.scales,
            self._counts,
            self._members,
            results,
            len(self._rows),
            PADDED_EXPERTS=len(self._counts),
            CHOICES_PER_INPUT=choices // len(rows),
            INPUTS=inputs,
            OUTPUTS=outputs,
            GATED=gate is not None,
            GELU=gate == "gelu_tanh",
            SCALED=is_quantized,
            TILE_ROWS=tile.rows,
            TILE_COLUMNS=columns,
            TILE_DEPTH=tile.depth_bytes // values.itemsize,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        return results

    def _quantized(self, stack: Stack, rows: Tensor) -> tuple[Tensor, Tensor]:
        if stack.values.dtype == FP8:
            return self._quantize(rows, stack.input_scale)
        # A GPU with no FP8 cores cannot name the type in a kernel either.
        static = stack.input_scale
        scales = row_scales(rows) if static is None else static.repeat(len(rows), 1)
        return to_fp8(rows, scales).to(rows.dtype), scales
