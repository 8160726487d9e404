"""The kernels that add adapters' updates, in OpenAI's Triton. `adapting.py` launches them.

A tile is up to TILE rows of one adapter, from anywhere in the step. `tiles` holds their count, and
then for each its adapter and its rows. Programs take the tiles in turn, so the work is that of the
rows which have an adapter, however many adapters are loaded.
"""

import triton
import triton.language as tl


@triton.jit
def project_down(
    rows: tl.tensor,
    down: tl.tensor,
    places: tl.tensor,
    tiles: tl.tensor,
    sums: tl.tensor,
    inputs: int,
    parts: int,
    width: int,
    span: int,
    TILE: tl.constexpr,
    RANKS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Some ranks of one part, over one `span` of the inputs. `sums` is [rows, spans, parts, width].

    A few rows make few tiles, so the inputs are split among programs too.
    """
    part, first_rank = tl.program_id(1) % parts, tl.program_id(1) // parts * RANKS
    ranks, split = first_rank + tl.arange(0, RANKS), tl.program_id(2)
    for index in range(tl.program_id(0), tl.load(tiles), tl.num_programs(0)):
        tile = tiles + 1 + index * (1 + TILE)
        place = places + 3 * tl.load(tile)
        start, rank = tl.load(place).to(tl.int64), tl.load(place + 1)
        if first_rank < rank:
            row = tl.load(tile + 1 + tl.arange(0, TILE)).to(tl.int64)[:, None]
            own = down + (parts * start + part * rank + ranks)[None, :] * inputs
            total = tl.zeros([TILE, RANKS], tl.float32)
            for offset in range(0, span, STEP):
                column = split * span + offset + tl.arange(0, STEP)
                inside = column < inputs
                values = tl.load(
                    rows + row * inputs + column[None, :], (row >= 0) & inside[None, :], 0.0
                )
                weights = tl.load(
                    own + column[:, None], inside[:, None] & (ranks < rank)[None, :], 0.0
                )
                total = tl.dot(values, weights, total, input_precision="ieee")
            at = ((row * tl.num_programs(2) + split) * parts + part) * width + ranks[None, :]
            tl.store(sums + at, total, row >= 0)


@triton.jit
def project_up(
    results: tl.tensor,
    up: tl.tensor,
    affine: tl.tensor,
    bounds: tl.tensor,
    places: tl.tensor,
    tiles: tl.tensor,
    sums: tl.tensor,
    outputs: int,
    parts: int,
    width: int,
    splits: int,
    TILE: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
    AFFINE: tl.constexpr,
) -> None:
    """Some columns of the results, in place. `bounds` has the column at which each part starts."""
    first = tl.program_id(1) * COLUMNS
    column = (first + tl.arange(0, COLUMNS))[None, :]
    inside = column < outputs
    for index in range(tl.program_id(0), tl.load(tiles), tl.num_programs(0)):
        tile = tiles + 1 + index * (1 + TILE)
        place = places + 3 * tl.load(tile)
        start, rank = tl.load(place).to(tl.int64), tl.load(place + 1)
        own_affine = tl.load(place + 2).to(tl.int64)
        if (rank > 0) | (own_affine >= 0):
            row = tl.load(tile + 1 + tl.arange(0, TILE)).to(tl.int64)[:, None]
            target = results + row * outputs + column
            total = tl.load(target, (row >= 0) & inside, 0.0).to(tl.float32)
            if AFFINE:
                gains = affine + 2 * own_affine * outputs + column
                total *= tl.load(gains, inside & (own_affine >= 0), 1.0)
                total += tl.load(gains + outputs, inside & (own_affine >= 0), 0.0)
            for part in range(parts):
                low, high = tl.load(bounds + part), tl.load(bounds + part + 1)
                if (low < first + COLUMNS) & (first < high):
                    for first_rank in range(0, rank, RANKS):
                        ranks = first_rank + tl.arange(0, RANKS)
                        lowered = tl.zeros([TILE, RANKS], tl.float32)
                        for split in range(splits):
                            at = ((row * splits + split) * parts + part) * width + ranks[None, :]
                            lowered += tl.load(sums + at, row >= 0, 0.0)
                        own = up + (start + ranks)[:, None] * outputs + column
                        weights = tl.load(own, (ranks < rank)[:, None] & inside, 0.0)
                        change = tl.dot(lowered.to(weights.dtype), weights, input_precision="ieee")
                        total += tl.where((low <= column) & (column < high), change, 0.0)
            tl.store(target, total.to(results.dtype.element_ty), (row >= 0) & inside)
