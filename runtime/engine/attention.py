"""Attention over the paged KV cache, from PyTorch's own kernels.

A step's tokens are laid out in one flat list. For attention, chunks of the same size and a
similar context are grouped and their keys gathered into one padded tensor. Padding at most
doubles a context, so one long sequence does not make the short ones pay.
"""

import itertools
from collections import defaultdict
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
    rows: Tensor
    """[chunks, chunk size]: where the chunks' tokens are in the flat list."""
    slots: Tensor
    """[chunks, context]: where their contexts are in the cache."""
    mask: Tensor


class Batch:
    """One step's chunks as tensors."""

    def __init__(self, chunks: list[Chunk], cache: Tensor, architecture: Architecture) -> None:
        def tensor(values: list[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.long, device=cache.device)

        self._cache = cache
        self._heads_per_key = architecture.heads // architecture.kv_heads
        placed = [(each.sequence, at) for each in chunks for at in range(each.start, each.end)]
        self.tokens = tensor([sequence.tokens[at] for sequence, at in placed])
        self.positions = tensor([at for _, at in placed])
        blocks = tensor([sequence.blocks[at // BLOCK_TOKENS] for sequence, at in placed])
        self._slots = blocks * BLOCK_TOKENS + self.positions % BLOCK_TOKENS

        sampled_rows = []
        alike: dict[tuple[int, int], list[tuple[Chunk, int]]] = defaultdict(list)
        for chunk, end in zip(chunks, itertools.accumulate(c.size for c in chunks), strict=True):
            magnitude = (max(chunk.end, _SHORT_CONTEXT_TOKENS) - 1).bit_length()
            alike[chunk.size, magnitude].append((chunk, end - chunk.size))
            if chunk.samples:
                sampled_rows.append(end - 1)
        self.sampled_rows = tensor(sampled_rows)
        self._groups = [self._group(members) for members in alike.values()]

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Store this step's keys and values, then attend. Each is [tokens, heads, head size]."""
        cache = self._cache[layer]
        cache.index_copy_(0, self._slots, torch.stack([keys, values], dim=1))
        result = torch.empty_like(queries)
        for group in self._groups:
            context = cache.index_select(0, group.slots.flatten()).unflatten(0, group.slots.shape)
            context_keys, context_values = context.permute(2, 0, 3, 1, 4)
            # Heads that share a key become extra rows of one query, so keys are never repeated.
            shared = queries[group.rows].unflatten(2, (-1, self._heads_per_key)).transpose(1, 2)
            attended = scaled_dot_product_attention(
                shared.flatten(2, 3), context_keys, context_values, attn_mask=group.mask
            )
            result[group.rows] = attended.reshape(shared.shape).transpose(1, 2).flatten(2, 3)
        return result.flatten(1)

    def _group(self, members: list[tuple[Chunk, int]]) -> _Group:
        device = self._cache.device
        chunks = [chunk for chunk, _ in members]
        width = blocks_for(max(chunk.end for chunk in chunks))
        tables = [(chunk.sequence.blocks + [0] * width)[:width] for chunk in chunks]
        first_rows = torch.tensor([row for _, row in members], device=device)
        rows = first_rows[:, None] + torch.arange(chunks[0].size, device=device)

        positions = self.positions[rows]
        context = torch.arange(width * BLOCK_TOKENS, device=device)
        # Padding repeats a sequence's last token. Unwritten memory may hold NaN, which no mask hides.
        written = torch.minimum(context, positions[:, -1:])
        blocks = torch.tensor(tables, device=device).gather(1, written // BLOCK_TOKENS)
        hidden = context > positions.repeat_interleave(self._heads_per_key, dim=1)[:, None, :, None]
        mask = torch.zeros(hidden.shape, dtype=self._cache.dtype, device=device)
        slots = blocks * BLOCK_TOKENS + written % BLOCK_TOKENS
        return _Group(rows, slots, mask.masked_fill_(hidden, -torch.inf))


def cache_shape(architecture: Architecture, tokens: int) -> tuple[int, ...]:
    """Each layer has a slot for each token, which holds its keys and its values."""
    return (architecture.layers, tokens, 2, architecture.kv_heads, architecture.head_size)
