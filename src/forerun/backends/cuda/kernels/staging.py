"""Writing a matmul's input in the order in which it reads it. Any kernel that has the numbers may do that."""

import triton.language as tl
from triton.language import tensor as Value

from forerun.backends.cuda.kernels.records import (
    BAND,
    FLOAT_BYTES,
    HALF_SUMS,
    INTEGER_BYTES,
    SHEET,
    STEPS,
    SUMS,
)
from forerun.backends.cuda.kernels.shared import GROUP, kernel, quantized

# A SPAN is the count of inputs that share a step, or one of these: a tensor's rows, or a matmul's floats.
PLAIN, FLOATS, HALVES = tl.constexpr(0), tl.constexpr(-1), tl.constexpr(-2)


@kernel()
def _put(at: Value, values: Value, inside: Value) -> None:
    tl.store(at.to(tl.pointer_type(values.dtype)), values, inside)


@kernel()
def put_staged(
    out: Value, y: Value, row: Value, first: Value, count: Value, width: Value, SPAN: tl.constexpr
) -> None:
    """Each line of y has `count` numbers of its `row`, from column `first` on, where a span starts.

    They become floats; or two bf16 whose sum keeps 16 bits; or int8, with a step and sums for each group.
    """
    LINES: tl.constexpr = y.shape[0]
    TAKEN: tl.constexpr = y.shape[1]
    lane = tl.arange(0, TAKEN)[None, :]
    column, inside, band = first + lane, lane < count, (row // BAND).to(tl.int64) * (width // GROUP)
    place = column % GROUP
    if SPAN < 0:
        at = out + (band + column // GROUP) * FLOAT_BYTES + row % BAND * 64
        if SPAN == FLOATS:
            _put(at + place // 16 * SHEET + place % 4 * 16 + place // 4 % 4 * 4, y, inside)
        else:
            high = y.to(tl.int32, bitcast=True) >> 16
            rest = y - (high << 16).to(tl.float32, bitcast=True)
            at += place // 2 % 4 * 16 + place // 8 * 4 + place % 2 * 2
            _put(at, high.to(tl.int16), inside)
            _put(at + SHEET, ((rest.to(tl.int32, bitcast=True) + 0x8000) >> 16).to(tl.int16), inside)
    else:
        integers, scales = quantized(tl.reshape(y, [LINES, TAKEN // SPAN, SPAN]))
        at = out + (band + column // GROUP) * INTEGER_BYTES + row % BAND * GROUP + place
        _put(at, tl.reshape(integers, [LINES, TAKEN]).to(tl.int8), inside)
        spread = tl.broadcast_to(scales[:, :, None], [LINES, TAKEN // SPAN, SPAN // GROUP])
        step = tl.reshape(spread, [LINES, TAKEN // GROUP])
        early, late = tl.split(
            tl.sum(tl.reshape(integers, [LINES, TAKEN // GROUP, 2, 16]), 3) * step[:, :, None]
        )
        group = tl.arange(0, TAKEN // GROUP)[None, :]
        floats, held = (
            out + (band + first // GROUP + group) * INTEGER_BYTES + row % BAND * 4,
            group * GROUP < count,
        )
        _put(floats + STEPS, step, held)
        _put(floats + SUMS, early + late, held)
        _put(floats + HALF_SUMS, early, held)
        _put(floats + HALF_SUMS + 4 * BAND, late, held)
