"""A mixture's routing. A pair is a row and one of its active experts, numbered row * active + rank.

A row of `routes` holds its experts' numbers and then their shares, all as floats.
"""

import triton.language as tl
from triton.language import tensor as Value

from forerun.backends.cuda.kernels.shared import begin, kernel, ranked


@kernel()
def _best(key: Value, among: Value) -> Value:
    return among & (key == tl.max(tl.where(among, key, -(1 << 63)), 1)[:, None])


@kernel()
def _ranks(key: Value, inside: Value, count: Value) -> Value:
    """Of each row's `count` highest keys, from 0. All others get `count` or more. Equal keys share a rank."""
    rank = tl.where(inside, count, count + 1)
    for each in range(count):
        rank = tl.where(_best(key, rank == count), each, rank)
    return rank


@kernel()
def _in_best_groups(
    merit: Value, expert: Value, inside: Value, size: Value, groups: Value, kept: Value
) -> Value:
    key, group = ranked(merit, expert), expert // size
    worth = tl.full(merit.shape, 0.0, tl.float32)
    for each in range(groups):
        own = inside & (group == each)
        first = _best(key, own)
        two = tl.where(first | _best(key, own & ~first), merit, 0.0)
        worth = tl.where(own, tl.sum(two, 1)[:, None], worth)
    return _ranks(ranked(worth, group), inside, kept) < kept


@kernel("experts", "active", "renormalized", "groups", "kept")
def route(
    routes: Value,
    scores: Value,
    bias: Value,
    factors: Value,
    count: Value,
    experts: Value,
    active: Value,
    renormalized: Value,
    groups: Value,
    kept: Value,
    SIGMOID: tl.constexpr,
    ROWS: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`bias` and `factors` may be None."""
    begin(OVERLAP)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, WIDE)[None, :]
    inside = (row < tl.load(count)) & (expert < experts)
    merit = tl.load(scores + row * experts + expert, inside, -3e38)
    if SIGMOID:
        odds = 1 / (1 + tl.exp(-merit))
        merit = odds if bias is None else odds + tl.load(bias + expert, expert < experts, 0.0)
        if kept < groups:
            competes = _in_best_groups(merit, expert, inside, experts // groups, groups, kept)
            merit = tl.where(competes, merit, -3e38)
    else:
        odds = tl.exp(merit - tl.max(merit, 1)[:, None])
    rank = _ranks(ranked(merit, expert), inside, active)
    taken = rank < active
    total = tl.sum(tl.where(taken | (inside & (renormalized == 0)), odds, 0.0), 1)[:, None]
    share = odds / (tl.where(renormalized != 0, total, 1.0) if SIGMOID else total)
    if factors is not None:
        share *= tl.load(factors + expert, expert < experts, 0.0)
    tl.store(routes + 2 * row * active + rank, tl.broadcast_to(expert, [ROWS, WIDE]).to(tl.float32), taken)
    tl.store(routes + (2 * row + 1) * active + rank, share, taken)


@kernel("active", "room")
def list_pairs(
    pairs: Value,
    sizes: Value,
    routes: Value,
    count: Value,
    active: Value,
    room: Value,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program lists one expert's pairs."""
    begin(OVERLAP)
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
    OVERLAP: tl.constexpr,
) -> None:
    begin(OVERLAP)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = tl.program_id(1) * WIDE + tl.arange(0, WIDE)[None, :]
    live = row < tl.load(count)
    inside = live & (column < width)
    total = tl.full([ROWS, WIDE], 0.0, tl.float32)
    for rank in range(active):
        share = tl.load(routes + (2 * row + 1) * active + rank, live, 0.0)
        total += share * tl.load(results + (row * active + rank) * width + column, inside, 0.0)
    tl.store(out + row * width + column, total, inside)
