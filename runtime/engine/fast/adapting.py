"""Adapters' updates for one size of step. No launch depends on which adapters are in the step."""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import cdiv

from headrace.runtime.engine.adapters import NONE, Adapters, Bank
from headrace.runtime.engine.fast import adapter_kernels
from headrace.runtime.engine.layout import Numbers, staged

_TILE_ROWS = _RANKS = 16  # the least that tensor cores take
_STEP, _COLUMNS = 128, 256
_LEAST_SPAN = 512
_SMALL_STEP_ROWS = 256
_SPARE_PROGRAMS = 16  # for the tiles that are not full, of which each adapter in a step has one


class BankTables(NamedTuple):
    """What the kernels read of a bank, beside its weights."""

    places: Tensor
    bounds: Tensor
    width: int
    """The highest rank, in whole steps of the kernels."""


def bank_tables(adapters: Adapters) -> dict[int, BankTables]:
    """By each bank's `id`."""
    tables = {}
    for bank in adapters.banks.values():
        bounds = list(itertools.accumulate(bank.sizes, initial=0))
        tables[id(bank)] = BankTables(
            torch.tensor(bank.places, dtype=torch.int32, device=bank.up.device),
            torch.tensor(bounds, dtype=torch.int32, device=bank.up.device),
            cdiv(max(each.rank for each in bank.places), _RANKS) * _RANKS,
        )
    return tables


class FusedUpdates:
    def __init__(self, tables: dict[int, BankTables], rows: int, device: torch.device) -> None:
        self._tables = tables
        self._programs = min(rows, rows // _TILE_ROWS + _SPARE_PROGRAMS)
        self._most_splits = 8 if rows <= _SMALL_STEP_ROWS else 2
        self._tiles = torch.zeros(1 + rows * (1 + _TILE_ROWS), dtype=torch.int32, device=device)

    def load(self, of_rows: Numbers) -> None:
        """`of_rows` has the number of each token's adapter."""
        rows = np.argsort(of_rows, kind="stable")[np.count_nonzero(of_rows == NONE) :]
        numbers = of_rows[rows]
        seats = (np.arange(len(rows)) - np.searchsorted(numbers, numbers)) % _TILE_ROWS
        owners = np.cumsum(seats == 0) - 1
        values = np.full(1 + (owners[-1] + 1) * (1 + _TILE_ROWS), NONE, np.int32)
        values[0], tiles = owners[-1] + 1, values[1:].reshape(-1, 1 + _TILE_ROWS)
        tiles[owners, 0], tiles[owners, 1 + seats] = numbers, rows
        self._tiles[: len(values)].copy_(staged(values, self._tiles.device), non_blocking=True)

    def __call__(self, bank: Bank, rows: Tensor, results: Tensor) -> None:
        places, bounds, width = self._tables[id(bank)]
        inputs, outputs, parts = rows.shape[1], results.shape[1], len(bank.sizes)
        splits = min(self._most_splits, cdiv(inputs, _LEAST_SPAN))
        sums = rows.new_empty((len(rows), splits, parts, max(1, width)), dtype=torch.float32)
        if width:  # or its adapters change only biases
            adapter_kernels.project_down[(self._programs, parts * width // _RANKS, splits)](
                rows,
                bank.down,
                places,
                self._tiles,
                sums,
                inputs,
                parts,
                width,
                cdiv(inputs, splits * _STEP) * _STEP,
                TILE=_TILE_ROWS,
                RANKS=_RANKS,
                STEP=_STEP,
            )
        has_affine = len(bank.affine) > 0
        adapter_kernels.project_up[(self._programs, cdiv(outputs, _COLUMNS))](
            results,
            bank.up if width else results,
            bank.affine if has_affine else sums,
            bounds,
            places,
            self._tiles,
            sums,
            outputs,
            parts,
            width,
            splits,
            TILE=_TILE_ROWS,
            RANKS=_RANKS,
            COLUMNS=_COLUMNS,
            AFFINE=has_affine,
        )
