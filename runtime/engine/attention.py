"""Attention over the paged KV cache, from PyTorch's own kernels.

A step's tokens are laid out in one flat list. For attention, chunks of the same size and a
similar context are grouped and their keys gathered into one padded tensor. Padding at most
doubles a context, so one long sequence does not make the short ones pay.
"""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from headrace.core.checkpoint import Architecture
from headrace.runtime.engine.blocks import BLOCK_TOKENS, blocks_for
from headrace.runtime.engine.sequence import Chunk

_SHORT_CONTEXT_TOKENS = 128  # below this, another group costs more than the padding does


@dataclass(frozen=True, slots=True)
class _Group:
    rows: slice
    """Where the chunks' tokens are in the flat list."""
    slots: Tensor
    """Where their contexts are in the cache, one after another."""
    mask: Tensor
    """[chunks, 1, queries, context], added to the scores."""


def _kind(chunk: Chunk) -> tuple[int, int]:
    return chunk.size, (max(chunk.end, _SHORT_CONTEXT_TOKENS) - 1).bit_length()


class Batch:
    """One step's chunks as tensors."""

    def __init__(self, chunks: list[Chunk], cache: Tensor, architecture: Architecture) -> None:
        self._cache = cache
        self._heads_per_key = architecture.heads // architecture.kv_heads
        chunks = sorted(chunks, key=_kind)
        placed = [(each.sequence, at) for each in chunks for at in range(each.start, each.end)]
        self.tokens = self._tensor([sequence.tokens[at] for sequence, at in placed])
        self.positions = self._tensor([at for _, at in placed])
        blocks = self._tensor([sequence.blocks[at // BLOCK_TOKENS] for sequence, at in placed])
        self._slots = blocks * BLOCK_TOKENS + self.positions % BLOCK_TOKENS

        ends = itertools.accumulate(chunk.size for chunk in chunks)
        sampled = [(chunk, end) for chunk, end in zip(chunks, ends, strict=True) if chunk.samples]
        self.sampled_sequences = [chunk.sequence for chunk, _ in sampled]
        self.sampled_rows = self._tensor([end - 1 for _, end in sampled])

        self._groups: list[_Group] = []
        for _, alike in itertools.groupby(chunks, key=_kind):
            first_row = self._groups[-1].rows.stop if self._groups else 0
            self._groups.append(self._group(list(alike), first_row))

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Store this step's keys and values, then attend. Each is [tokens, heads, head size]."""
        cache = self._cache[layer]
        cache[self._slots] = torch.stack([keys, values], dim=1)
        results = [self._attend(group, queries[group.rows], cache) for group in self._groups]
        return torch.cat(results) if len(results) > 1 else results[0]

    def _attend(self, group: _Group, queries: Tensor, cache: Tensor) -> Tensor:
        chunks = len(group.mask)
        _, _, kv_heads, head_size = cache.shape
        context = cache.index_select(0, group.slots).view(chunks, -1, 2, kv_heads, head_size)
        keys, values = context.permute(2, 0, 3, 1, 4).unbind()
        # Heads that share a key become extra rows of one query, so keys are never repeated.
        shared = queries.view(chunks, -1, kv_heads, self._heads_per_key, head_size).transpose(1, 2)
        result = scaled_dot_product_attention(shared.flatten(2, 3), keys, values, group.mask)
        return result.reshape(shared.shape).transpose(1, 2).reshape(len(queries), -1)

    def _group(self, chunks: list[Chunk], first_row: int) -> _Group:
        rows = slice(first_row, first_row + len(chunks) * chunks[0].size)
        positions = self.positions[rows].view(len(chunks), -1)
        width = blocks_for(max(chunk.end for chunk in chunks))
        tables = self._tensor([(chunk.sequence.blocks + [0] * width)[:width] for chunk in chunks])
        context = torch.arange(width * BLOCK_TOKENS, device=self._cache.device)

        # Padding repeats the last token: unwritten memory may hold NaN, which no mask hides.
        written = torch.minimum(context, positions[:, -1:])
        slots = tables.gather(1, written // BLOCK_TOKENS) * BLOCK_TOKENS + written % BLOCK_TOKENS
        future = context > positions.repeat_interleave(self._heads_per_key, dim=1)[:, None, :, None]
        mask = self._cache.new_zeros(future.shape).masked_fill_(future, -torch.inf)
        return _Group(rows, slots.flatten(), mask)

    def _tensor(self, values: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._cache.device)


def cache_shape(architecture: Architecture, tokens: int) -> tuple[int, ...]:
    """Each layer has a slot for each token, which holds its keys and its values."""
    return (architecture.layers, tokens, 2, architecture.kv_heads, architecture.head_size)
