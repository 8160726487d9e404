"""One step's chunks as flat arrays, with a row for each token."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.runtime.engine.blocks import BLOCK_TOKENS
from headrace.runtime.engine.sequence import Chunk

Numbers = NDArray[Any]


class Layout:
    def __init__(self, chunks: list[Chunk]) -> None:
        self._chunks = chunks
        tokens: list[int] = []
        for chunk in chunks:
            sequence = chunk.sequence
            known = sequence.tokens
            if chunk.start < len(known):
                tokens += known[chunk.start : chunk.end]
            if chunk.end > len(known):
                tokens += chunk.draft or (~sequence.row,)
        self.tokens = np.array(tokens, np.int32)
        """One that the last step is still making is the complement of its row in those results."""

        self.starts = np.array([chunk.start for chunk in chunks])
        ends = np.array([chunk.end for chunk in chunks])
        self.sizes = sizes = ends - self.starts
        self.first_rows = sizes.cumsum() - sizes
        self.positions = np.arange(len(tokens)) + (self.starts - self.first_rows).repeat(sizes)
        samples = np.array([chunk.samples for chunk in chunks])
        self.sampled_rows = np.flatnonzero(self.positions >= (ends - samples).repeat(sizes))

        tables = [chunk.sequence.blocks for chunk in chunks]
        self.tables = np.frombuffer(bytearray().join(tables), np.int32)
        """Each chunk's blocks, one list after another."""
        widths = np.array(list(map(len, tables)))
        self.table_starts = widths.cumsum() - widths
        self.slots = self.slots_of(self.table_starts.repeat(sizes), self.positions)

    def long_rows(self) -> Numbers:
        """1 for each token whose sequence is long, as LongRoPE counts, and 0 for the others."""
        return np.array([int(chunk.sequence.is_long) for chunk in self._chunks]).repeat(self.sizes)

    def slots_of(self, table_starts: Numbers, positions: Numbers) -> Numbers:
        """Where these tokens are in the cache."""
        blocks = self.tables[table_starts + positions // BLOCK_TOKENS]
        slots: Numbers = blocks.astype(np.int64) * BLOCK_TOKENS + positions % BLOCK_TOKENS
        return slots


def staged(values: Any, device: torch.device) -> Tensor:
    """A copy from pinned memory waits for nothing, where any other would wait for the device."""
    tensor = torch.as_tensor(values)
    return tensor if device.type == "cpu" else tensor.pin_memory()


def upload(values: Any, device: torch.device) -> Tensor:
    return staged(values, device).to(device, non_blocking=True)


def resolved(tokens: Tensor, last_results: Tensor) -> Tensor:
    return torch.where(tokens < 0, last_results[(~tokens).clamp(min=0)], tokens)
