"""One size of step, with its inputs at fixed addresses, so that a CUDA graph can replay it."""

import numpy as np
import torch
from torch import Tensor
from triton import next_power_of_2

from headrace.core.decoder_settings import Activation
from headrace.runtime.engine.blocks import BLOCK_TOKENS
from headrace.runtime.engine.experts import ExpertWeights
from headrace.runtime.engine.fast import kernels
from headrace.runtime.engine.fast.mixing import Routing
from headrace.runtime.engine.fp8 import FP8, Fp8Linear
from headrace.runtime.engine.layout import Layout, Numbers, staged
from headrace.runtime.engine.linear import Linear
from headrace.runtime.engine.model import Model, Norm
from headrace.runtime.engine.rotary import Rotation

_TILE_ROWS = (16, 64)  # for chunks that decode, and for longer ones
_PROGRAMS_THAT_FILL_A_GPU = 384
_WIDE_HEAD_BYTES = 256  # above this, a whole span of keys and values would crowd shared memory


class FusedContext:
    """Rows past the step's own are padding: they store nothing, and no other row reads them."""

    def __init__(
        self, model: Model, cache: Tensor, tables: Tensor, rows: int, sequences: int
    ) -> None:
        self._model = model
        self._cache = cache
        self._tables = tables
        shape = model.architecture
        self._group = shape.heads // shape.kv_heads
        self._tile_rows = [max(each, next_power_of_2(self._group)) for each in _TILE_ROWS]
        self._short, self._long = (each // self._group for each in self._tile_rows)
        # An FP8 cache's rounding comes between the rotation and the store, so those stay apart.
        self._fuses_rotation = not (shape.fp8 and shape.fp8.kv_cache)

        most_tiles = (
            min(rows, sequences),
            rows // self._long + min(sequences, rows // (self._short + 1)),
        )
        self._switches = shape.short_tokens is not None
        self._sizes = [
            rows,
            rows,
            rows,
            rows if self._switches else 0,
            *(4 * max(1, each) for each in most_tiles),
        ]
        self._inputs = torch.zeros(sum(self._sizes), dtype=torch.int32, device=model.device)
        parts = self._inputs.split_with_sizes(self._sizes)
        self.tokens, self._positions, self._slots, self._long_rows, *self._tiles = parts
        self._slots.fill_(-1)

    def load(self, layout: Layout) -> None:
        inputs = np.zeros(len(self._inputs), np.int32)
        tokens, positions, slots, long_rows, short, long = np.split(
            inputs, np.cumsum(self._sizes[:-1])
        )
        count, is_short = len(layout.tokens), layout.sizes <= self._short
        tokens[:count], positions[:count] = layout.tokens, layout.positions
        slots[:count], slots[count:] = layout.slots, -1
        if self._switches:
            long_rows[:count] = layout.long_rows()
        for tiles, members, size in ((short, is_short, self._short), (long, ~is_short, self._long)):
            found = _tiles(layout, members, size).ravel()
            tiles[: len(found)] = found
        for target, values in ((self._inputs, inputs), (self._tables, layout.tables)):
            target[: len(values)].copy_(staged(values, target.device), non_blocking=True)

    def normed(self, rows: Tensor, norm: Norm) -> Tensor:
        return _prepared(rows, norm)[0]

    def product(self, linear: Linear, rows: Tensor) -> Tensor:
        return _prepared_product(linear, rows) if isinstance(linear, Fp8Linear) else linear(rows)

    def normed_product(self, linear: Linear, rows: Tensor, norm: Norm) -> Tensor:
        return _prepared_product(linear, rows, norm)

    def gated_product(
        self, linear: Linear, rows: Tensor, activation: Activation = "silu"
    ) -> Tensor:
        return _prepared_product(linear, rows, gate=activation)

    def mix(self, experts: ExpertWeights, rows: Tensor, activation: Activation) -> Tensor:
        return Routing(experts, rows, self._slots, _quantized).mix(activation)

    def rotate(self, layer: int, heads: Tensor) -> None:
        if not self._fuses_rotation:
            rope, table = self._model.architecture.ropes[layer], self._model.frequencies[layer]
            long = self._long_rows if self._switches else None
            Rotation(rope, table, self._positions, long, heads.dtype)(heads)

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """The three lie side by side in one tensor, which starts where the queries do."""
        (rows, heads, size), key_heads, cache = queries.shape, keys.shape[1], self._cache[layer]
        shape, frequencies = self._model.architecture, self._model.frequencies[layer]
        kernels.rotate_and_store[(rows,)](
            queries,
            self._positions,
            self._slots,
            self._long_rows if self._switches else self._slots,
            frequencies,
            cache,
            QUERIES=heads,
            KEYS=key_heads,
            PADDED_HEADS=next_power_of_2(heads + 2 * key_heads),
            HALF=size // 2,
            PADDED_HALF=next_power_of_2(size // 2),
            ROTATE=self._fuses_rotation,
            PAIRS=frequencies.shape[1],
            MAGNITUDE=shape.ropes[layer].magnitude,
            SWITCHES=self._switches,
        )
        results = queries.new_zeros((rows, heads * size))
        for tiles, tile_rows, decodes in zip(
            self._tiles, self._tile_rows, (True, False), strict=True
        ):
            span, warps = _span_and_warps(
                size * cache.itemsize, len(tiles) // 4 * key_heads, decodes
            )
            kernels.attend_tiles[(len(tiles) // 4, key_heads)](
                queries,
                cache,
                tiles,
                self._tables,
                results,
                shape.attention_scale,
                KEYS=key_heads,
                GROUP=self._group,
                SIZE=size,
                PADDED_SIZE=max(16, next_power_of_2(size)),
                ROWS=tile_rows,
                SPAN=span,
                BLOCK_TOKENS=BLOCK_TOKENS,
                WINDOW=shape.windows[layer] or 0,
                num_warps=warps,
                num_stages=2,
            )
        return results


def _span_and_warps(head_bytes: int, programs: int, decodes: bool) -> tuple[int, int]:
    """The tokens that a program reads at once, and its warps, as timed on an H100."""
    if head_bytes > _WIDE_HEAD_BYTES:
        return 32, 4
    if not decodes:
        return 64, 4
    # A few programs wait on memory, and finish sooner in long strides. Many are best kept small.
    return (128, 4) if programs < _PROGRAMS_THAT_FILL_A_GPU else (32, 1)


def _tiles(layout: Layout, members: Numbers, size: int) -> Numbers:
    """For each: its first row, its count of tokens, its first position and its block table."""
    counts = -(-layout.sizes * members // size)
    chunk = np.arange(len(counts)).repeat(counts)
    offsets = (np.arange(len(chunk)) - (counts.cumsum() - counts)[chunk]) * size
    tokens = np.minimum(size, layout.sizes[chunk] - offsets)
    columns = (
        layout.first_rows[chunk] + offsets,
        tokens,
        layout.starts[chunk] + offsets,
        layout.table_starts[chunk],
    )
    return np.stack(columns, axis=1)


def _prepared_product(
    linear: Linear, rows: Tensor, norm: Norm | None = None, gate: Activation | None = None
) -> Tensor:
    if isinstance(linear, Fp8Linear):
        return linear.product(*_prepared(rows, norm, gate, FP8, linear.input_scale))
    return linear(_prepared(rows, norm, gate)[0])


def _quantized(rows: Tensor, input_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    return _prepared(rows, dtype=FP8, input_scale=input_scale)


def _prepared(
    rows: Tensor,
    norm: Norm | None = None,
    gate: Activation | None = None,
    dtype: torch.dtype | None = None,
    input_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The rows as a product takes them, and the scale of each if they are FP8."""
    width = rows.shape[1] // (2 if gate else 1)
    prepared = rows.new_empty((len(rows), width), dtype=dtype)
    scales = rows.new_empty((len(rows), 1), dtype=torch.float32)
    kernels.prepare_rows[(len(rows),)](
        rows,
        norm.weight if norm else rows,
        prepared,
        scales,
        scales if input_scale is None else input_scale,
        norm.epsilon if norm else 0.0,
        WIDTH=width,
        PADDED=next_power_of_2(width),
        NORM=norm is not None,
        GATED=gate is not None,
        GELU=gate == "gelu_tanh",
        QUANTIZE=dtype == FP8,
        STATIC=input_scale is not None,
        num_warps=min(16, max(4, next_power_of_2(width) // 1024)),
    )
    return prepared, scales
