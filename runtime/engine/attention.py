"""The plain path: attention over the paged KV cache, from PyTorch's own kernels.

Chunks of the same size and a similar context are grouped, and their keys gathered into one padded
tensor. Padding at most doubles a context, so one long sequence does not make the short ones pay.
A layer with a sliding window gathers only what its window holds.
"""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from headrace.core.checkpoint import Architecture
from headrace.runtime.engine.adapters import AdaptedContext, Adapters, PlainUpdates
from headrace.runtime.engine.layout import Layout, resolved, upload
from headrace.runtime.engine.model import Context, Model, PlainContext
from headrace.runtime.engine.rotary import rotations
from headrace.runtime.engine.sequence import Chunk

_SHORT_CONTEXT_TOKENS = 128  # below this, another group costs more than the padding does


def cache_shape(architecture: Architecture, tokens: int) -> tuple[int, ...]:
    """Each layer has a slot for each token, which holds its keys and its values."""
    return (architecture.layers, tokens, 2, architecture.kv_heads, architecture.head_size)


class PlainRunner:
    def __init__(self, model: Model, cache: Tensor, adapters: Adapters | None = None) -> None:
        self._model = model
        self._adapters = adapters
        self._cache = cache

    def __call__(self, chunks: list[Chunk], last_results: Tensor) -> Tensor:
        chunks.sort(key=_kind)
        layout, device = Layout(chunks), self._model.device
        tokens = resolved(upload(layout.tokens, device), last_results)
        context: Context = _Batch(chunks, layout, self._cache, self._model)
        if self._adapters and (of_rows := self._adapters.of_rows(chunks, layout)) is not None:
            context = AdaptedContext(context, self._adapters, PlainUpdates(of_rows, device))
        hidden = self._model(tokens, context)
        return hidden[upload(layout.sampled_rows, device)]


@dataclass(frozen=True, slots=True)
class _Group:
    rows: slice
    slots: Tensor
    """Where the chunks' contexts are in the cache, one after another."""
    mask: Tensor
    """[chunks, 1, queries, context], added to the scores."""


def _kind(chunk: Chunk) -> tuple[int, int]:
    return chunk.end - chunk.start, (max(chunk.end, _SHORT_CONTEXT_TOKENS) - 1).bit_length()


class _Batch(PlainContext):
    def __init__(self, chunks: list[Chunk], layout: Layout, cache: Tensor, model: Model) -> None:
        self._cache = cache
        shape = model.architecture
        self._heads_per_key = shape.heads // shape.kv_heads
        self._scale = shape.attention_scale
        self._windows = shape.windows
        self._positions = upload(layout.positions, cache.device)
        self._slots = upload(layout.slots, cache.device)
        long = upload(layout.long_rows(), cache.device) if shape.short_tokens else None
        self.rotations = rotations(shape, model.frequencies, self._positions, long, model.dtype)
        counts = (len(list(alike)) for _, alike in itertools.groupby(chunks, key=_kind))
        bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
        members = [slice(*each) for each in bounds]
        self._groups = {
            window: [self._group(layout, each, window) for each in members]
            for window in set(shape.windows)
        }

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        cache = self._cache[layer]
        cache[self._slots] = torch.stack([keys, values], dim=1)
        groups = self._groups[self._windows[layer]]
        results = [self._attend(group, queries[group.rows], cache) for group in groups]
        return torch.cat(results) if len(results) > 1 else results[0]

    def _attend(self, group: _Group, queries: Tensor, cache: Tensor) -> Tensor:
        chunks = len(group.mask)
        _, _, kv_heads, head_size = cache.shape
        context = cache.index_select(0, group.slots).view(chunks, -1, 2, kv_heads, head_size)
        keys, values = context.permute(2, 0, 3, 1, 4).unbind()
        # Heads that share a key become extra rows of one query, so keys are never repeated.
        shared = queries.view(chunks, -1, kv_heads, self._heads_per_key, head_size).transpose(1, 2)
        result = scaled_dot_product_attention(
            shared.flatten(2, 3), keys, values, group.mask, scale=self._scale
        )
        return result.reshape(shared.shape).transpose(1, 2).reshape(len(queries), -1)

    def _group(self, layout: Layout, members: slice, window: int | None) -> _Group:
        starts, sizes, device = layout.starts[members], layout.sizes[members], self._cache.device
        ends, first_row = starts + sizes, int(layout.first_rows[members][0])
        rows = slice(first_row, first_row + int(sizes.sum()))
        firsts = np.maximum(starts - window + 1, 0)[:, None] if window else 0
        longest = int((ends[:, None] - firsts).max())
        width = -(-longest // 16) * 16  # as PyTorch's GPU kernels want a mask aligned
        seen = np.arange(width)[None] + firsts
        # Padding repeats the last token: unwritten memory may hold NaN, which no mask hides.
        written = np.minimum(seen, ends[:, None] - 1)
        slots = layout.slots_of(layout.table_starts[members, None], written)
        positions = self._positions[rows].view(len(sizes), -1)
        by_row = positions.repeat_interleave(self._heads_per_key, dim=1)[:, None, :, None]
        columns = upload(seen[:, None, None], device)
        hidden = columns > by_row
        if window:
            hidden |= columns <= by_row - window
        mask = self._cache.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return _Group(rows, upload(slots.ravel(), device), mask)
