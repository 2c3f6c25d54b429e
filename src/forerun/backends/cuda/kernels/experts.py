"""A mixture's routing. A pair is a row and one of its active experts, numbered row * active + rank.

A row of `routes` holds its experts' numbers and then their shares, all as floats.
"""

import triton.language as tl
from triton.language import tensor as Value

from forerun.backends.cuda.kernels.shared import kernel, ranked


@kernel("experts", "active", "renormalized")
def route(
    routes: Value,
    scores: Value,
    count: Value,
    experts: Value,
    active: Value,
    renormalized: Value,
    ROWS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, WIDE)[None, :]
    inside = (row < tl.load(count)) & (expert < experts)
    score = tl.load(scores + row * experts + expert, inside, -3e38)
    key = ranked(score, expert)
    rank = tl.where(inside, active, active + 1)
    for each in range(active):
        left = rank == active
        best = tl.max(tl.where(left, key, -(1 << 63)), 1)
        rank = tl.where(left & (key == best[:, None]), each, rank)
    taken = rank < active
    odds = tl.exp(score - tl.max(score, 1)[:, None])
    total = tl.sum(tl.where(taken | (inside & (renormalized == 0)), odds, 0.0), 1)
    tl.store(routes + 2 * row * active + rank, tl.broadcast_to(expert, [ROWS, WIDE]).to(tl.float32), taken)
    tl.store(routes + (2 * row + 1) * active + rank, odds / total[:, None], taken)


@kernel("active", "room")
def list_pairs(
    pairs: Value, sizes: Value, routes: Value, count: Value, active: Value, room: Value, WIDE: tl.constexpr
) -> None:
    """A program lists one expert's pairs."""
    expert, total, size = tl.program_id(0), tl.load(count) * active, 0
    for start in range(0, total, WIDE):
        pair = start + tl.arange(0, WIDE)
        chosen = tl.load(routes + pair + pair // active * active, pair < total, -1.0)
        own = (chosen.to(tl.int32) == expert).to(tl.int32)
        tl.store(pairs + expert * room + size + tl.cumsum(own, 0) - 1, pair, own != 0)
        size += tl.sum(own, 0)
    tl.store(sizes + expert, size)


@kernel("active")
def mix(
    out: Value,
    results: Value,
    routes: Value,
    count: Value,
    active: Value,
    width: Value,
    ROWS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = tl.program_id(1) * WIDE + tl.arange(0, WIDE)[None, :]
    live = row < tl.load(count)
    inside = live & (column < width)
    total = tl.full([ROWS, WIDE], 0.0, tl.float32)
    for rank in range(active):
        share = tl.load(routes + (2 * row + 1) * active + rank, live, 0.0)
        total += share * tl.load(results + (row * active + rank) * width + column, inside, 0.0)
    tl.store(out + row * width + column, total, inside)
