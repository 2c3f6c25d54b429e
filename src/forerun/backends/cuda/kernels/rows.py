"""Ops on each row by itself. A program takes ROWS rows, and WIDE columns at a time."""

import triton.language as tl
from triton.language import tensor as Value

from forerun.backends.cuda.kernels.shared import finished, kernel, quantized, steady_sum, turned, when

FLOATS, HALVES = tl.constexpr(0), tl.constexpr(-1)  # what `stage` writes, where SPAN is no count of inputs


@kernel("runs", "normed")
def stage(
    out: Value,
    steps: Value,
    sums: Value,
    x: Value,
    gain: Value,
    count: Value,
    runs: Value,
    width: Value,
    normed: Value,
    eps: Value,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """The norm of each of a row's `runs`, if wanted, in the form that a matmul reads.

    That is floats; or two bf16 whose sum keeps 16 bits; or int8, with a step and a sum for every 16.
    """
    rows = tl.load(count) * runs
    if tl.program_id(0) * ROWS >= rows:
        return
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    lane = tl.arange(0, WIDE)[None, :]
    factor = tl.full([ROWS], 1.0, tl.float32)
    if normed != 0:
        squares = tl.full([ROWS, WIDE], 0.0, tl.float32)
        for start in range(0, width, WIDE):
            part = tl.load(x + row * width + start + lane, (row < rows) & (start + lane < width), 0.0)
            squares = tl.fma(part, part, squares)
        factor = 1 / tl.sqrt(steady_sum(squares) / width + eps)
    for start in range(0, width, WIDE):
        column = start + lane
        at, inside = row * width + column, (row < rows) & (column < width)
        gains = tl.load(gain + column, when(normed != 0, column < width), 1.0)
        y = tl.load(x + at, inside, 0.0) * factor[:, None] * gains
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


@kernel("how")
def combine(
    out: Value, other: Value, y: Value, count: Value, width: Value, how: Value, WIDE: tl.constexpr
) -> None:
    """Takes all the rows as one."""
    at = tl.program_id(0).to(tl.int64) * WIDE + tl.arange(0, WIDE)
    inside = at < tl.load(count).to(tl.int64) * width
    tl.store(out + at, finished(how, tl.load(other + at, inside, 0.0), tl.load(y + at, inside, 0.0)), inside)


@kernel("picked")
def place(
    out: Value,
    x: Value,
    sources: Value,
    count: Value,
    picked: Value,
    width: Value,
    out_width: Value,
    first: Value,
    ROWS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Copies x, or the rows of it that `sources` lists, to the columns from `first` on."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * WIDE + tl.arange(0, WIDE)[None, :]
    live = row < tl.load(count)
    source = tl.where(picked != 0, tl.load(sources + row, live, 0), row).to(tl.int64)
    inside = live & (column < width)
    values = tl.load(x + source * width + column, inside)
    tl.store(out + row.to(tl.int64) * out_width + first + column, values, inside)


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


@kernel("sender", "first_hit")
def choose(
    out: Value,
    hits: Value,
    guess: Value,
    exact: Value,
    speculative: Value,
    count: Value,
    width: Value,
    first_hit: Value,
    sender: Value,
    tolerance: Value,
    ROWS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = row < tl.load(count)
    lane = tl.arange(0, WIDE)[None, :]
    at = row.to(tl.int64)[:, None] * width + lane
    errors = tl.full([ROWS, WIDE], 0.0, tl.float32)
    sizes = tl.full([ROWS, WIDE], 0.0, tl.float32)
    for start in range(0, width, WIDE):
        inside = when(sender != 0, live[:, None] & (start + lane < width))
        right = tl.load(exact + at + start, inside, 0.0)
        error = tl.load(guess + at + start, inside, 0.0) - right
        errors, sizes = tl.fma(error, error, errors), tl.fma(right, right, sizes)
    close = tl.sqrt(tl.sum(errors, 1)) <= tolerance * tl.sqrt(tl.sum(sizes, 1))
    hit = when(sender != 0, close & (tl.load(speculative + row, live, 0) != 0))
    tl.store(hits + first_hit + row, hit.to(tl.uint8), live)
    takes = (hit | (sender == 0))[:, None]
    for start in range(0, width, WIDE):
        inside = live[:, None] & (start + lane < width)
        guessed, summed = tl.load(guess + at + start, inside), tl.load(exact + at + start, inside)
        tl.store(out + at + start, tl.where(takes, guessed, summed), inside)


@kernel("first_hit")
def decide_skip(
    unskipped: Value, counts: Value, hits: Value, first_hit: Value, COUNTS: tl.constexpr, WIDE: tl.constexpr
) -> None:
    """If every row took its guess, the ops that a skip passes over are given no rows."""
    rows, misses = tl.load(counts), 0
    for start in range(0, rows, WIDE):
        row = start + tl.arange(0, WIDE)
        misses += tl.sum((tl.load(hits + first_hit + row, row < rows, 1) == 0).to(tl.int32), 0)
    each = tl.arange(0, COUNTS)
    tl.store(unskipped + each, tl.where(misses > 0, tl.load(counts + each), 0))
