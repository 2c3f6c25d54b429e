"""Ops on each row by itself. A program takes ROWS rows, and WIDE columns at a time."""

import triton.language as tl
from triton.language import tensor as Value

from forerun.backends.cuda.kernels.shared import activated, begin, follow, inverse_rms, kernel, lead, turned
from forerun.backends.cuda.kernels.staging import PLAIN, put_staged


@kernel("runs", "gains")
def stage(
    out: Value,
    x: Value,
    gain: Value,
    count: Value,
    runs: Value,
    width: Value,
    gains: Value,
    eps: Value,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    WIDE: tl.constexpr,
    TAKEN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The norm of each of a row's `runs`, unless `gain` is None, in the form that a matmul reads.

    The runs take turns at so many `gains`, which lie end to end. A program writes TAKEN columns.
    """
    lead(OVERLAP)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.program_id(1) * TAKEN + tl.arange(0, TAKEN)[None, :]
    if gain is not None:
        own_gain = tl.load(gain + row % gains * width + column, column < width, 0.0)
    rows = tl.load(count) * runs
    follow(OVERLAP)
    if tl.program_id(0) * ROWS >= rows:
        return
    start_of_row, inside = row.to(tl.int64) * width, (row < rows) & (column < width)
    y = tl.load(x + start_of_row + column, inside, 0.0)
    if gain is not None:
        squares, lane = tl.full([ROWS, WIDE], 0.0, tl.float32), tl.arange(0, WIDE)[None, :]
        for start in range(0, width, WIDE):
            part = tl.load(x + start_of_row + start + lane, (row < rows) & (start + lane < width), 0.0)
            squares = tl.fma(part, part, squares)
        y = y * inverse_rms(squares, width, eps) * own_gain
    if SPAN == PLAIN:
        tl.store(out + start_of_row + column, y, inside)
    else:
        first = tl.program_id(1) * TAKEN
        put_staged(out, y, row, first, tl.where(row < rows, width - first, 0), width, SPAN)


@kernel("runs")
def layer_norm(
    out: Value,
    x: Value,
    gain: Value,
    bias: Value,
    count: Value,
    runs: Value,
    width: Value,
    eps: Value,
    ROWS: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Takes each of a row's `runs` as a row, and all of it at once. `bias` may be None."""
    begin(OVERLAP)
    row, lane = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDE)[None, :]
    at, inside = row.to(tl.int64) * width + lane, (row < tl.load(count) * runs) & (lane < width)
    y = tl.load(x + at, inside, 0.0)
    y = tl.where(inside, y - tl.sum(y, 1)[:, None] / width, 0.0)
    y = y / tl.sqrt(tl.sum(y * y, 1)[:, None] / width + eps) * tl.load(gain + lane, lane < width, 0.0)
    if bias is not None:
        y += tl.load(bias + lane, lane < width, 0.0)
    tl.store(out + at, y, inside)


@kernel("how")
def elementwise(
    out: Value,
    x: Value,
    times: Value,
    plus: Value,
    count: Value,
    width: Value,
    spread: Value,
    how: Value,
    constant: Value,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Takes all the rows as one. A number of x serves `spread` columns. `times` and `plus` may be None."""
    begin(OVERLAP)
    at = tl.program_id(0).to(tl.int64) * WIDE + tl.arange(0, WIDE)
    inside = at < tl.load(count).to(tl.int64) * width
    factor = tl.full([WIDE], 1.0, tl.float32) if times is None else tl.load(times + at, inside, 0.0)
    y = activated(how, tl.load(x + at // spread, inside, 0.0), constant, factor)
    if plus is not None:
        y += tl.load(plus + at, inside, 0.0)
    tl.store(out + at, y, inside)


@kernel("runs")
def place(
    out: Value,
    x: Value,
    sources: Value,
    count: Value,
    runs: Value,
    width: Value,
    out_stride: Value,
    x_stride: Value,
    ROWS: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Copies `width` columns of each of a row's `runs`. If there are `sources`, they list the rows of x."""
    begin(OVERLAP)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * WIDE + tl.arange(0, WIDE)[None, :]
    live = row < tl.load(count) * runs
    source = row if sources is None else tl.load(sources + row, live, 0)
    inside = live & (column < width)
    values = tl.load(x + source.to(tl.int64) * x_stride + column, inside)
    tl.store(out + row.to(tl.int64) * out_stride + column, values, inside)


@kernel("adds")
def stand_in(
    out: Value,
    x: Value,
    given: Value,
    places: Value,
    sources: Value,
    count: Value,
    width: Value,
    given_stride: Value,
    adds: Value,
    ROWS: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`places` has each row's place in `given`, or -1. If there are `sources`, they list the rows of x."""
    begin(OVERLAP)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * WIDE + tl.arange(0, WIDE)[None, :]
    live = row < tl.load(count)
    source = row if sources is None else tl.load(sources + row, live, 0)
    found, inside = tl.load(places + source, live, -1), live & (column < width)
    at = row.to(tl.int64) * width + column
    own = tl.load(x + at, inside, 0.0)
    other = tl.load(given + found.to(tl.int64) * given_stride + column, inside & (found >= 0), 0.0)
    tl.store(out + at, tl.where(found < 0, own, tl.where(adds != 0, own, 0.0) + other), inside)


@kernel("blocks", "inverse")
def hadamard(
    out: Value,
    x: Value,
    signs: Value,
    count: Value,
    blocks: Value,
    inverse: Value,
    LEVELS: tl.constexpr,
    ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Takes each of a row's `blocks` as a row."""
    begin(OVERLAP)
    block = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    lane = tl.arange(0, 1 << LEVELS)[None, :]
    at, live = (block.to(tl.int64) << LEVELS) + lane, block < tl.load(count) * blocks
    sign = tl.load(signs + ((block % blocks) << LEVELS) + lane)
    y = turned(tl.load(x + at, live, 0.0) * tl.where(inverse != 0, 1.0, sign), LEVELS)
    tl.store(out + at, y * tl.where(inverse != 0, sign, 1.0), live)
