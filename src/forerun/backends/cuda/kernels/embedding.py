"""The embedding, which reads the matmul's packed weights."""

import triton.language as tl
from triton.language import tensor as Value

from forerun.backends.cuda.kernels.records import TILE, WARP, minimum_of, numbers, scale_of
from forerun.backends.cuda.kernels.shared import GROUP, begin, kernel, widened


@kernel("groups")
def embed(
    out: Value,
    tokens: Value,
    count: Value,
    scale: Value,
    matrix: Value,
    levels: Value,
    groups: Value,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
    WARPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The grid is (rows, records). A warp reads a record of a token's tile, and keeps one output of it."""
    begin(OVERLAP)
    if tl.program_id(0) * ROWS >= tl.load(count):
        return
    row, thread = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WARPS * WARP)[None, :]
    live, lane, records = row < tl.load(count), thread % WARP, tl.cdiv(groups, FORM.groups)
    token, record = tl.load(tokens + row, live, 0), tl.program_id(1) * WARPS + thread // WARP
    at = matrix + ((token // TILE).to(tl.int64) * records + tl.minimum(record, records - 1)) * FORM.size
    NEAR: tl.constexpr = 4 if FORM.scales else 2 if FORM.kind == "bf16" else 1
    SHAPE: tl.constexpr = (ROWS, WARPS * WARP, 8 // NEAR, 2, NEAR)
    slot, quarter = tl.arange(0, 16)[None, None, :], (lane % 4)[:, :, None]
    far, near = slot // (2 * NEAR), slot % NEAR
    column = quarter * 8 + far * NEAR + near if FORM.scales else (far * 4 + quarter) * NEAR + near
    wanted = live[:, :, None] & ((lane // 4)[:, :, None] + slot // NEAR % 2 * 8 == (token % TILE)[:, :, None])
    for i in tl.static_range(tl.constexpr(FORM.groups)):
        values = widened(numbers(at, lane, levels, i, FORM))
        if FORM.scales:
            integers = tl.reshape(values, SHAPE) * (1 / (1 << FORM.raised))
            for piece in tl.static_range(tl.constexpr(FORM.pieces)):
                own = integers * scale_of(at, lane, i, piece, FORM)[:, :, None, :, None]
                if FORM.minima:
                    own += minimum_of(at, lane, i, piece, FORM)[:, :, None, :, None]
                values = tl.where(
                    column // (GROUP // FORM.pieces) == piece, tl.reshape(own, values.shape), values
                )
        group = (record * FORM.groups + i)[:, :, None]
        written = out + (row[:, :, None].to(tl.int64) * groups + group) * GROUP + column
        tl.store(written, values * scale, wanted & (group < groups))
