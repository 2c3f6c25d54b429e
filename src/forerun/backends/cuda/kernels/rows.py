"""Ops on each row by itself. A program takes ROWS rows, and WIDE columns at a time."""

import triton.language as tl
from triton.language import tensor as Value

from forerun.backends.cuda.kernels.shared import activated, kernel, quantized, steady_sum, turned, when

FLOATS, HALVES = tl.constexpr(0), tl.constexpr(-1)  # what `stage` writes, where SPAN is no count of inputs


@kernel("runs", "gains")
def stage(
    out: Value,
    steps: Value,
    sums: Value,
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
) -> None:
    """The norm of each of a row's `runs`, if wanted, in the form that a matmul reads.

    That is floats; or two bf16 whose sum keeps 16 bits; or int8, with a step and a sum for every 16.
    The runs take turns at so many `gains`, which lie end to end. With none there is no norm.
    """
    rows = tl.load(count) * runs
    if tl.program_id(0) * ROWS >= rows:
        return
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    lane = tl.arange(0, WIDE)[None, :]
    factor = tl.full([ROWS], 1.0, tl.float32)
    if gains != 0:
        squares = tl.full([ROWS, WIDE], 0.0, tl.float32)
        for start in range(0, width, WIDE):
            part = tl.load(x + row * width + start + lane, (row < rows) & (start + lane < width), 0.0)
            squares = tl.fma(part, part, squares)
        factor = 1 / tl.sqrt(steady_sum(squares) / width + eps)
    own_gain = gain + row.to(tl.int32) % tl.maximum(gains, 1) * width
    for start in range(0, width, WIDE):
        column = start + lane
        at, inside = row * width + column, (row < rows) & (column < width)
        y = tl.load(x + at, inside, 0.0) * factor[:, None]
        y *= tl.load(own_gain + column, when(gains != 0, inside), 1.0)
        if SPAN == FLOATS:
            tl.store(out + at, y, inside)
        elif SPAN == HALVES:
            high = y.to(tl.int32, bitcast=True) >> 16
            rest = y - (high << 16).to(tl.float32, bitcast=True)
            low = (rest.to(tl.int32, bitcast=True) + 0x8000) >> 16
            tl.store(out + at + row * width, high.to(tl.int16).to(tl.bfloat16, bitcast=True), inside)
            tl.store(out + at + (row + 1) * width, low.to(tl.int16).to(tl.bfloat16, bitcast=True), inside)
        else:
            integers, scales = quantized(tl.reshape(y, [ROWS, WIDE // SPAN, SPAN]))
            tl.store(out + at, tl.reshape(integers, [ROWS, WIDE]).to(tl.int8), inside)
            spread = tl.broadcast_to(scales[:, :, None], [ROWS, WIDE // SPAN, SPAN // 16])
            step = tl.reshape(spread, [ROWS, WIDE // 16])
            piece = start // 16 + tl.arange(0, WIDE // 16)[None, :]
            place, held = row * (width // 16) + piece, (row < rows) & (piece < width // 16)
            tl.store(steps + place, step, held)
            tl.store(sums + place, tl.sum(tl.reshape(integers, [ROWS, WIDE // 16, 16]), 2) * step, held)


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
) -> None:
    """Takes each of a row's `runs` as a row, and all of it at once. `bias` may be None."""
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
) -> None:
    """Takes all the rows as one. A number of x serves `spread` columns. `times` and `plus` may be None."""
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
) -> None:
    """Copies `width` columns of each of a row's `runs`. If there are `sources`, they list the rows of x."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * WIDE + tl.arange(0, WIDE)[None, :]
    live = row < tl.load(count) * runs
    source = row if sources is None else tl.load(sources + row, live, 0)
    inside = live & (column < width)
    values = tl.load(x + source.to(tl.int64) * x_stride + column, inside)
    tl.store(out + row.to(tl.int64) * out_stride + column, values, inside)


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
) -> None:
    """Takes each of a row's `blocks` as a row."""
    block = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    lane = tl.arange(0, 1 << LEVELS)[None, :]
    at, live = (block.to(tl.int64) << LEVELS) + lane, block < tl.load(count) * blocks
    sign = tl.load(signs + ((block % blocks) << LEVELS) + lane)
    y = turned(tl.load(x + at, live, 0.0) * tl.where(inverse != 0, 1.0, sign), LEVELS)
    tl.store(out + at, y * tl.where(inverse != 0, sign, 1.0), live)
