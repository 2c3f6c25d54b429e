"""Sparse attention: score each row's blocks, pick the best, and attend to those slot by slot.

No program holds two rows, so a row's bits cannot depend on its batch. A row's line is its sequence's first
visit, its position, the length of its trunk, where its branch's slots lie after the lines, and where its
scores start.
"""

import triton.language as tl
from triton.language import tensor as Value

from forerun.backends.cuda.kernels.attention import UNSEEN, narrowed
from forerun.backends.cuda.kernels.cache import ENTRY, PLANE, read_slots
from forerun.backends.cuda.kernels.shared import PAGE, kernel, product, turned

LINE = tl.constexpr(5)


@kernel()
def _found(pages: Value, visits: Value, lines: Value, row: Value, positions: Value) -> tuple[Value, Value]:
    """The entries of the pages that hold these positions of a row's path, and their offsets there."""
    line = lines + row * LINE
    past = positions - tl.load(line + 2)
    slots = tl.where(past < 0, positions, tl.load(lines + tl.load(line + 3) + past, past >= 0, 0))
    return pages + tl.load(visits + 3 * (tl.load(line) + slots // PAGE)) * ENTRY, slots % PAGE


@kernel("layer", "heads", "block")
def score_blocks(
    scores: Value,
    q: Value,
    pages: Value,
    visits: Value,
    lines: Value,
    count: Value,
    layer: Value,
    heads: Value,
    block: Value,
    QUERIES: tl.constexpr,
    TAKEN: tl.constexpr,
    DENSE: tl.constexpr,
    SIZE: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """The grid is (blocks, rows). It stores the scores' bits, which sort as they do: none is negative."""
    head, lane = tl.arange(0, QUERIES)[:, None], tl.arange(0, WIDE)[None, :]
    for row in range(tl.program_id(1), tl.load(count), tl.num_programs(1)):
        blocks = (tl.load(lines + row * LINE + 1) + 1) // block
        narrow, size = narrowed(q + (row * heads + head) * SIZE + lane, (head < heads) & (lane < SIZE), 1)
        for start in range(tl.program_id(0) * TAKEN, blocks, tl.num_programs(0) * TAKEN):
            number = start + tl.arange(0, TAKEN)
            planes, offsets = _found(pages, visits, lines, row, tl.minimum(number + 1, blocks) * block - 1)
            keys = read_slots(planes, layer, offsets, 0, 16, SIZE, WIDE, DENSE)
            products = product(narrow[0], tl.trans(keys), tl.full([QUERIES, TAKEN], 0.0, tl.float32)) * size
            total = tl.sum(tl.where(products <= 0, 0.0, products), 0)
            bits = tl.where(total == total, total, float("inf")).to(tl.int32, bitcast=True)
            tl.store(scores + tl.load(lines + row * LINE + 4) + number, bits, number < blocks)


@kernel()
def _above(scores: Value, blocks: Value, bar: Value, WIDE: tl.constexpr) -> Value:
    found = tl.full([WIDE], 0, tl.int32)
    for start in range(0, blocks, WIDE):
        number = start + tl.arange(0, WIDE)
        found += (tl.load(scores + number, number < blocks, -1) > bar).to(tl.int32)
    return tl.sum(found, 0)


@kernel("block", "wanted")
def pick_blocks(
    out: Value, scores: Value, lines: Value, count: Value, block: Value, wanted: Value, WIDE: tl.constexpr
) -> None:
    """Finds the least score that is picked, bit by bit, and then lists the blocks."""
    for row in range(tl.program_id(0), tl.load(count), tl.num_programs(0)):
        blocks = (tl.load(lines + row * LINE + 1) + 1) // block
        own, least = scores + tl.load(lines + row * LINE + 4), tl.full([], 0, tl.int32)
        for bit in range(tl.where(blocks > wanted, 31, 0)):
            tried = least + (0x40000000 >> bit)
            least = tl.where(_above(own, blocks, tried - 1, WIDE) >= wanted, tried, least)
        ties, listed = wanted - _above(own, blocks, least, WIDE), tl.full([], 0, tl.int32)
        for start in range(0, tl.maximum(blocks, wanted), WIDE):
            number = start + tl.arange(0, WIDE)
            score = tl.load(own + number, number < blocks, -1)
            tied = (score == least).to(tl.int32)
            picked = tl.where(tl.cumsum(tied, 0) <= ties, tied, 0) + (score > least).to(tl.int32)
            place = listed + tl.cumsum(picked, 0) - 1
            tl.store(out + row * wanted + place, number.to(tl.float32), picked != 0)
            tl.store(out + row * wanted + number, -1.0, (number >= blocks) & (number < wanted))
            ties -= tl.sum(tied, 0)
            listed += tl.sum(picked, 0)


@kernel("layer", "kv_heads", "group", "block", "wanted")
def attend_picked(
    out: Value,
    q: Value,
    picks: Value,
    pages: Value,
    visits: Value,
    lines: Value,
    count: Value,
    layer: Value,
    scale: Value,
    kv_heads: Value,
    group: Value,
    block: Value,
    wanted: Value,
    QUERIES: tl.constexpr,
    TAKEN: tl.constexpr,
    LEVELS: tl.constexpr,
    DENSE: tl.constexpr,
    KEY_BITS: tl.constexpr,
    VALUE_BITS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """The grid is (rows, KV heads, queries). Scores are in powers of two."""
    head, lane = tl.program_id(1), tl.arange(0, WIDE)[None, :]
    query = tl.program_id(2) * QUERIES + tl.arange(0, QUERIES)[:, None]
    inside = (query < group) & (lane < SIZE)
    for row in range(tl.program_id(0), tl.load(count), tl.num_programs(0)):
        at = ((tl.cast(row, tl.int64) * kv_heads + head) * group + query) * SIZE + lane
        narrow, size = narrowed(q + at, inside, 1)
        end = tl.load(lines + row * LINE + 1) + 1
        picked = tl.minimum(end // block, wanted) * block  # positions; the tail comes after them
        seen = picked + end % block
        peak = tl.full([QUERIES], UNSEEN, tl.float32)
        mass = tl.full([QUERIES], 0.0, tl.float32)
        value = tl.full([QUERIES, WIDE], 0.0, tl.float32)
        for start in range(0, seen, TAKEN):
            place = start + tl.arange(0, TAKEN)
            first = tl.load(picks + row * wanted + place // block, place < picked, 0.0).to(tl.int32) * block
            positions = tl.where(
                place < picked, first + place % block, tl.minimum(end - seen + place, end - 1)
            )
            planes, offsets = _found(pages, visits, lines, row, positions)
            keys = read_slots(planes, layer, offsets, head, KEY_BITS, SIZE, WIDE, DENSE)
            scores = product(narrow[0], tl.trans(keys), tl.full([QUERIES, TAKEN], 0.0, tl.float32))
            scores = tl.where(place[None, :] < seen, scores * (size * scale), UNSEEN)
            top = tl.maximum(peak, tl.max(scores, 1))
            shares, kept = tl.exp2(scores - top[:, None]).to(tl.float16), tl.exp2(peak - top)
            held = read_slots(planes + PLANE, layer, offsets, head, VALUE_BITS, SIZE, WIDE, DENSE)
            mass = mass * kept + tl.sum(shares.to(tl.float32), 1)
            value, peak = product(shares, held, value * kept[:, None]), top
        tl.store(out + at, turned(value / mass[:, None], LEVELS), inside)
