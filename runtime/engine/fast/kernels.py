"""The kernels, in OpenAI's Triton. `context.py` launches them."""

import triton
import triton.language as tl


@triton.jit
def activated(values: tl.tensor, GELU: tl.constexpr) -> tl.tensor:
    """SiLU, or GELU in its form with tanh, which is a sigmoid of twice the argument."""
    if GELU:
        inner = 1.5957691216 * (values + 0.044715 * values * values * values)
        return values * tl.sigmoid(tl.maximum(inner, -80.0))  # or its exponential would overflow
    return values * tl.sigmoid(values)


@triton.jit
def prepare_rows(
    rows: tl.tensor,
    weights: tl.tensor,
    prepared: tl.tensor,
    scales: tl.tensor,
    input_scale: tl.tensor,
    epsilon: float,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    NORM: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    QUANTIZE: tl.constexpr,
    STATIC: tl.constexpr,
) -> None:
    """One token's input to a product: normalized or gated, and then quantized."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    source = rows + row * (2 * WIDTH if GATED else WIDTH) + columns
    values = tl.load(source, inside, 0.0).to(tl.float32)
    if GATED:
        values = activated(values, GELU) * tl.load(source + WIDTH, inside, 0.0).to(tl.float32)
    if NORM:
        values *= tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon)
        values *= tl.load(weights + columns, inside, 0.0).to(tl.float32)
    if QUANTIZE:
        if STATIC:
            scale = tl.load(input_scale)
        else:
            scale = tl.maximum(tl.max(tl.abs(values)) / 448.0, 1e-12)
        tl.store(scales + row, scale)
        values = tl.minimum(tl.maximum(values / scale, -448.0), 448.0)
    tl.store(prepared + row * WIDTH + columns, values.to(prepared.dtype.element_ty), inside)


@triton.jit
def rotate_and_store(
    heads: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    long: tl.tensor,
    frequencies: tl.tensor,
    cache: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    ROTATE: tl.constexpr,
    PAIRS: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    SWITCHES: tl.constexpr,
) -> None:
    """One token's heads: queries are rotated in place, and keys and values go to the cache.

    With SWITCHES, `long` says which of two lists of frequencies each token takes.
    """
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    head = tl.arange(0, PADDED_HEADS)[:, None]
    pair = tl.arange(0, PADDED_HALF)[None, :]
    inside = (head < QUERIES + 2 * KEYS) & (pair < HALF) & (slot >= 0)
    one, other = pair, pair + HALF
    if PAIRS < HALF:  # the start of a head is rotated, and its other columns are only copied
        one = tl.where(pair < PAIRS, pair, pair + PAIRS)
        other = tl.where(pair < PAIRS, pair + PAIRS, other)
    source = heads + (token * (QUERIES + 2 * KEYS) + head) * 2 * HALF
    first = tl.load(source + one, inside, 0.0).to(tl.float32)
    second = tl.load(source + other, inside, 0.0).to(tl.float32)
    if ROTATE:
        position = tl.load(positions + token).to(tl.float32)
        if SWITCHES:
            frequencies += tl.load(long + token) * PAIRS
        angles = position * tl.load(frequencies + pair, pair < PAIRS, 0.0)
        turns = (head < QUERIES + KEYS) & (pair < PAIRS)
        cos = tl.where(turns, tl.cos(angles) * MAGNITUDE, 1.0)
        sin = tl.where(turns, tl.sin(angles) * MAGNITUDE, 0.0)
        first, second = first * cos - second * sin, second * cos + first * sin
        tl.store(source + one, first, inside & (head < QUERIES))
        tl.store(source + other, second, inside & (head < QUERIES))
    target = cache + (slot * 2 * KEYS + head - QUERIES) * 2 * HALF
    tl.store(target + one, first, inside & (head >= QUERIES))
    tl.store(target + other, second, inside & (head >= QUERIES))


@triton.jit
def attend_tiles(
    heads: tl.tensor,
    cache: tl.tensor,
    tiles: tl.tensor,
    tables: tl.tensor,
    results: tl.tensor,
    scale: float,
    KEYS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    """Flash attention for a few tokens of one sequence, and the query heads that share one key."""
    tile = tiles + 4 * tl.program_id(0)
    count = tl.load(tile + 1)
    if count == 0:
        return
    first_row, first_position = tl.load(tile).to(tl.int64), tl.load(tile + 2)
    table, key_head = tables + tl.load(tile + 3), tl.program_id(1)

    token = tl.arange(0, ROWS) // GROUP
    head = key_head * GROUP + tl.arange(0, ROWS) % GROUP
    column = tl.arange(0, PADDED_SIZE)[None, :]
    inside = (token < count)[:, None] & (column < SIZE)
    at = ((first_row + token) * KEYS * (GROUP + 2) + head)[:, None] * SIZE + column
    queries = tl.load(heads + at, inside, 0.0)

    highest = tl.full([ROWS], -1e30, tl.float32)  # finite, as a window may hide a whole span
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, PADDED_SIZE], tl.float32)
    end = first_position + count
    own = tl.minimum(first_position + token, end - 1)[:, None]
    earliest = tl.maximum(first_position - WINDOW + 1, 0) if WINDOW else 0
    for start in range(earliest, end, SPAN):
        position = start + tl.arange(0, SPAN)
        written = position < end
        block = tl.load(table + position // BLOCK_TOKENS, written, 0).to(tl.int64)
        slot = block * BLOCK_TOKENS + position % BLOCK_TOKENS
        source = cache + (slot * 2 * KEYS + key_head)[:, None] * SIZE + column
        present = written[:, None] & (column < SIZE)
        keys, values = tl.load(source, present, 0.0), tl.load(source + KEYS * SIZE, present, 0.0)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        seen = position[None, :] <= own
        if WINDOW:
            seen &= position[None, :] > own - WINDOW
        scores = tl.where(seen, scores, float("-inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_highest[:, None]), tl.exp(highest - new_highest)
        total = total * fade + tl.sum(weights, 1)
        mixed = tl.dot(
            weights.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee"
        )
        highest = new_highest

    at = ((first_row + token) * KEYS * GROUP + head)[:, None] * SIZE + column
    tl.store(results + at, (mixed / total[:, None]).to(results.dtype.element_ty), inside)
