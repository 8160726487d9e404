"""LoRA adapters. Each row of a step gets its own adapter's update, after the base's product.

So the base's weights are shared, and may be FP8. A step with no adapter skips all of this.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.core.checkpoint import Architecture
from headrace.core.decoder_settings import Activation
from headrace.runtime.engine.adapter_weights import AdapterFile, Change
from headrace.runtime.engine.experts import ExpertWeights
from headrace.runtime.engine.layout import Layout, Numbers, upload
from headrace.runtime.engine.linear import Linear
from headrace.runtime.engine.model import Context, Norm
from headrace.runtime.engine.sequence import Chunk
from headrace.runtime.engine.weights import Weights

NONE = -1
"""The adapter of a row that has none, and the `affine` of a place that has none."""


class Place(NamedTuple):
    """Where one adapter's weights are in a bank."""

    start: int
    rank: int
    affine: int


@dataclass(frozen=True, slots=True)
class Bank:
    """All the adapters' updates to one product, whose parts are the projections that it joins.

    Adapters lie one after another, each at its own rank, so a large one costs the others nothing.
    """

    sizes: list[int]
    """Each part's outputs."""
    places: list[Place]
    down: Tensor
    """[parts * all ranks, inputs]. An adapter has `rank` rows for each part."""
    up: Tensor
    """[all ranks, outputs], with every scale in it. The parts lie side by side."""
    affine: Tensor
    """[adapters that have them, 2, outputs]: gains and offsets for the base's own result."""


AddUpdates = Callable[[Bank, Tensor, Tensor], None]
"""From a product's input rows to its results, which it changes in place."""


class Adapters:
    """All that a model holds. They never change while it is loaded."""

    def __init__(self, folders: Mapping[str, Path], weights: Weights, base: Architecture) -> None:
        """The model must have been made from `weights`."""
        self.numbers = {name: number for number, name in enumerate(folders)}
        files = [AdapterFile(name, folder, base) for name, folder in folders.items()]
        self.banks: dict[Linear, Bank] = {}
        for linear, modules in weights.modules_of.items():
            if any(module in file.updates for file in files for module in modules):
                changes = [[file.change(module, weights) for module in modules] for file in files]
                self.banks[linear] = _bank(changes, weights)

    def of_rows(self, chunks: list[Chunk], layout: Layout) -> Numbers | None:
        """The number of each token's adapter. None if no token has one."""
        names = [chunk.sequence.request.adapter for chunk in chunks]
        if not any(names):
            return None
        return np.array([self.numbers.get(name, NONE) for name in names]).repeat(layout.sizes)


class AdaptedContext:
    """Another context, with the adapters' updates added to its products."""

    def __init__(self, inner: Context, adapters: Adapters, add: AddUpdates) -> None:
        self._inner = inner
        self._banks = adapters.banks
        self._add = add

    def product(self, linear: Linear, rows: Tensor) -> Tensor:
        return self._inner.product(self._adapted(linear), rows)

    def normed_product(self, linear: Linear, rows: Tensor, norm: Norm) -> Tensor:
        return self._inner.normed_product(self._adapted(linear), rows, norm)

    def gated_product(
        self, linear: Linear, rows: Tensor, activation: Activation = "silu"
    ) -> Tensor:
        return self._inner.gated_product(self._adapted(linear), rows, activation)

    def normed(self, rows: Tensor, norm: Norm) -> Tensor:
        return self._inner.normed(rows, norm)

    def mix(self, experts: ExpertWeights, rows: Tensor, activation: Activation) -> Tensor:
        return self._inner.mix(experts, rows, activation)

    def rotate(self, layer: int, heads: Tensor) -> None:
        self._inner.rotate(layer, heads)

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return self._inner.attend(layer, queries, keys, values)

    def _adapted(self, linear: Linear) -> Linear:
        """It is given rows that are not quantized yet, as an update needs them."""
        if (bank := self._banks.get(linear)) is None:
            return linear

        def adapted(rows: Tensor) -> Tensor:
            self._add(bank, rows, results := self._inner.product(linear, rows))
            return results

        return adapted


class PlainUpdates:
    """One step's, from PyTorch's own kernels: two small products for each adapter in the step."""

    def __init__(self, of_rows: Numbers, device: torch.device) -> None:
        present = np.unique(of_rows[of_rows != NONE]).tolist()
        self._rows = {each: upload(np.flatnonzero(of_rows == each), device) for each in present}

    def __call__(self, bank: Bank, rows: Tensor, results: Tensor) -> None:
        parts = len(bank.sizes)
        for number, own in self._rows.items():
            start, rank, affine = bank.places[number]
            if affine != NONE:
                gains, offsets = bank.affine[affine]
                results[own] = (results[own] * gains + offsets).to(results.dtype)
            if rank:
                low = rows[own] @ bank.down[parts * start : parts * (start + rank)].t()
                ups = bank.up[start : start + rank].split_with_sizes(bank.sizes, dim=1)
                changes = map(torch.matmul, low.chunk(parts, dim=1), ups)
                results.index_add_(0, own, torch.cat(list(changes), dim=1))


def _bank(adapters: list[list[Change]], weights: Weights) -> Bank:
    """Each adapter has a change for each part."""
    sizes = [each.up.shape[1] for each in adapters[0]]
    places, downs, ups, start = [], [], [], 0
    affines: list[Tensor] = []
    for parts in adapters:
        rank = max(len(each.down) for each in parts)
        downs += [_padded(each.down, rank).to(weights.dtype) for each in parts]
        ups.append(torch.cat([_padded(each.up, rank) for each in parts], dim=1).to(weights.dtype))
        is_affine = any(each.is_affine for each in parts)
        places.append(Place(start, rank, len(affines) if is_affine else NONE))
        if is_affine:
            affines.append(torch.cat([each.affine for each in parts], dim=1))
        start += rank
    affine = torch.stack(affines) if affines else torch.zeros((0, 2, sum(sizes)))
    return Bank(sizes, places, torch.cat(downs), torch.cat(ups), affine.to(weights.device))


def _padded(rows: Tensor, count: int) -> Tensor:
    return torch.nn.functional.pad(rows, (0, 0, 0, count - len(rows)))
