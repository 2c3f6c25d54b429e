"""Attention speculation's choice and skip flag. `hits` is [rows, layers]."""

import triton.language as tl
from triton.language import tensor as Value

from forerun.backends.cuda.kernels.shared import kernel, when


@kernel("layers", "layer", "sender")
def choose(
    out: Value,
    guess: Value,
    exact: Value,
    hits: Value,
    layers: Value,
    layer: Value,
    count: Value,
    width: Value,
    sender: Value,
    tolerance: Value,
    ROWS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = row < tl.load(count)
    may = tl.load(hits + row * layers + layer, live, 0.0) != 0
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
    hit = when(sender != 0, close & may)
    tl.debug_barrier()  # several threads read each hit, and one writes it
    tl.store(hits + row * layers + layer, hit.to(tl.float32), live)
    takes = (hit | (sender == 0))[:, None]
    for start in range(0, width, WIDE):
        inside = live[:, None] & (start + lane < width)
        guessed, summed = tl.load(guess + at + start, inside), tl.load(exact + at + start, inside)
        tl.store(out + at + start, tl.where(takes, guessed, summed), inside)


@kernel("layers", "layer")
def decide_skip(
    unskipped: Value,
    counts: Value,
    hits: Value,
    layers: Value,
    layer: Value,
    COUNTS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """If every row took its guess, the ops that a skip passes over are given no rows."""
    rows, misses = tl.load(counts), 0
    for start in range(0, rows, WIDE):
        row = start + tl.arange(0, WIDE)
        misses += tl.sum((tl.load(hits + row * layers + layer, row < rows, 1.0) == 0).to(tl.int32), 0)
    each = tl.arange(0, COUNTS)
    tl.store(unskipped + each, tl.where(misses > 0, tl.load(counts + each), 0))
