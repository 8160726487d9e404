"""The kernels of a mixture of experts. `mixing.py` launches them.

A *choice* is one token's use of one expert, numbered `token * CHOSEN + rank`. No shape depends on
what was chosen: the grid is large enough for any routing, and a program with no work returns.
"""

import triton
import triton.language as tl

from headrace.runtime.engine.fast.kernels import activated


@triton.jit
def choose_experts(
    logits: tl.tensor,
    slots: tl.tensor,
    shares: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    rows: int,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    NORMALIZES: tl.constexpr,
) -> None:
    """One token's choices join their experts' lists. No result depends on the order of a list."""
    token = tl.program_id(0)
    if tl.load(slots + token) < 0:
        return
    expert = tl.arange(0, PADDED_EXPERTS)
    scores = tl.load(logits + token * EXPERTS + expert, expert < EXPERTS, float("-inf"))
    scores = scores.to(tl.float32)
    odds = tl.exp(scores - tl.max(scores))
    # An overflow must still choose among the experts that there are.
    left = tl.where(expert < EXPERTS, tl.where(odds == odds, odds, 0.0), -1.0)
    rank = tl.full([PADDED_EXPERTS], -1, tl.int32)
    for each in tl.static_range(CHOSEN):
        is_best = expert == tl.argmax(left, 0)
        rank, left = tl.where(is_best, each, rank), tl.where(is_best, -1.0, left)
    is_chosen = rank >= 0
    total = tl.sum(tl.where(is_chosen, odds, 0.0)) if NORMALIZES else tl.sum(odds)
    choice = token * CHOSEN + rank
    tl.store(shares + choice, odds / total, is_chosen)
    place = tl.atomic_add(
        counts + expert, tl.full([PADDED_EXPERTS], 1, tl.int32), is_chosen, sem="relaxed"
    )
    tl.store(members + expert * rows + place, choice, is_chosen)


@triton.jit
def multiply_by_expert(
    inputs: tl.tensor,
    input_scales: tl.tensor,
    weights: tl.tensor,
    weight_scales: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    results: tl.tensor,
    rows: int,
    PADDED_EXPERTS: tl.constexpr,
    CHOICES_PER_INPUT: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    SCALED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    """Some columns of the product, for a tile of one expert's choices.

    With GATED, an expert has OUTPUTS rows of gates and then as many that they multiply.
    """
    tile, every = tl.program_id(0), tl.arange(0, PADDED_EXPERTS)
    tiles = (tl.load(counts + every) + TILE_ROWS - 1) // TILE_ROWS
    is_earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert == PADDED_EXPERTS:
        return
    place = (tile - tl.sum(tl.where(is_earlier, tiles, 0))) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    is_member = place < tl.load(counts + expert)
    choice = tl.load(members + expert * rows + place, is_member, 0).to(tl.int64)
    row = choice // CHOICES_PER_INPUT
    column = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    # Columns past the last repeat others, so that loading them takes no mask.
    channel = expert.to(tl.int64) * (2 * OUTPUTS if GATED else OUTPUTS) + column % OUTPUTS

    depth = tl.arange(0, TILE_DEPTH)
    left = inputs + row[:, None] * INPUTS + depth[None, :]
    right = weights + channel[None, :] * INPUTS + depth[:, None]
    product = tl.zeros([TILE_ROWS, TILE_COLUMNS], tl.float32)
    up = tl.zeros([TILE_ROWS, TILE_COLUMNS], tl.float32)
    for start in range(0, INPUTS, TILE_DEPTH):
        inside = depth < INPUTS - start
        values = tl.load(left + start, is_member[:, None] & inside[None, :], 0.0)
        first = tl.load(right + start, inside[:, None], 0.0)
        product = tl.dot(values, first, product, input_precision="ieee")
        if GATED:
            second = tl.load(right + OUTPUTS * INPUTS + start, inside[:, None], 0.0)
            up = tl.dot(values, second, up, input_precision="ieee")

    if SCALED:
        by_row = tl.load(input_scales + row, is_member, 0.0)[:, None]
        product *= by_row * tl.load(weight_scales + channel)[None, :]
        if GATED:
            up *= by_row * tl.load(weight_scales + OUTPUTS + channel)[None, :]
    if GATED:
        product = activated(product, GELU) * up
    target = results + choice[:, None] * OUTPUTS + column[None, :]
    is_wanted = is_member[:, None] & (column < OUTPUTS)[None, :]
    tl.store(target, product.to(results.dtype.element_ty), is_wanted)


@triton.jit
def add_shares(
    outputs: tl.tensor,
    shares: tl.tensor,
    slots: tl.tensor,
    results: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    CHOSEN: tl.constexpr,
) -> None:
    """One token's result, from those of its choices. Padding has made none, and gets zeros."""
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    is_real, inside = tl.load(slots + token) >= 0, columns < WIDTH
    total = tl.zeros([PADDED], tl.float32)
    for rank in tl.static_range(CHOSEN):
        choice = token * CHOSEN + rank
        output = tl.load(outputs + choice * WIDTH + columns, inside & is_real, 0.0)
        total += output.to(tl.float32) * tl.load(shares + choice, is_real, 0.0)
    tl.store(results + token * WIDTH + columns, total.to(results.dtype.element_ty), inside)
