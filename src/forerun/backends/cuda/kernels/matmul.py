"""The one matmul.

An output is the sum, in order, of the parts that the weight's shape fixes, and a part is the sum, in order,
of its groups of 32 inputs. A tile's shape, and which warp takes a part, change no bit.
"""

import triton.language as tl
from triton.language import tensor as Value
from triton.language import tuple as Values

from forerun.backends.cuda.kernels.records import (
    BAND,
    HALF_SUMS,
    SHEET,
    STEPS,
    SUMS,
    TILE,
    WARP,
    as_left,
    as_right,
    by_output,
    by_row,
    masked,
    minimum_of,
    numbers,
    scale_of,
    staged,
)
from forerun.backends.cuda.kernels.shared import (
    INTERPRETED,
    activated,
    finished,
    follow,
    kernel,
    lead,
    product,
)
from forerun.backends.cuda.kernels.staging import put_staged

_LINE = tl.constexpr(128)  # bytes
_PREFETCH = tl.constexpr("{ .reg .pred p; setp.gt.s32 p, $2, 0; @p prefetch.global.L2 [$1]; }")


@kernel()
def _prefetch(tiles: Value, lane: Value, start: Value, end: Value, SIZE: tl.constexpr) -> None:
    """Asks for SIZE bytes from `start` on, and none from `end` on, to be brought to the L2 cache."""
    for i in tl.static_range((SIZE + WARP * _LINE - 1) // (WARP * _LINE)):
        own = (i * WARP + lane) * _LINE
        left = tl.minimum(end - start, SIZE) - own
        tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [tiles + (start + own), left], tl.int32, False, 1)


@kernel()
def _added(
    part: Value,
    at: Value,
    lane: Value,
    levels: Value,
    inputs: Values,
    IN_RUN: tl.constexpr,
    FORM: tl.constexpr,
) -> Value:
    """`part` with one more group of the run that starts `at` these weights and at these `inputs`."""
    TILES: tl.constexpr = at.shape[0]
    BANDS: tl.constexpr = part.shape[2] // BAND
    INDEX: tl.constexpr = IN_RUN % FORM.groups
    PASSED: tl.constexpr = IN_RUN * FORM.staged
    at, x, even, odd = at + IN_RUN // FORM.groups * FORM.size, inputs[0] + PASSED, inputs[1], inputs[2]
    weights = numbers(at, lane, levels, INDEX, FORM)
    if FORM.scales:
        # Added to the bits of this float, an integer is that many of its last place: no conversion is needed.
        BITS: tl.constexpr = 0x4B400000 - (FORM.raised << 23)
        met, left = staged(x, tl.int8), as_left(weights)
        step = by_row(even + (PASSED + STEPS), odd + (PASSED + STEPS), TILES)
        for piece in tl.static_range(tl.constexpr(FORM.pieces)):
            # An integer dot takes no fewer than 32 inputs, so a piece of 16 meets 16 zeros.
            own = met if FORM.pieces == 1 else masked(met, lane // 2 % 2 == piece)
            bits = tl.dot(left, as_right(own), tl.full(part.shape, BITS, tl.int32), out_dtype=tl.int32)
            dot = bits.to(tl.float32, bitcast=True) - 12582912.0 / (1 << FORM.raised)
            part = tl.fma(dot, by_output(scale_of(at, lane, INDEX, piece, FORM), BANDS) * step, part)
            if FORM.minima:
                sums = PASSED + (SUMS if FORM.pieces == 1 else HALF_SUMS + piece * 4 * BAND)
                minimum = by_output(minimum_of(at, lane, INDEX, piece, FORM), BANDS)
                part += minimum * by_row(even + sums, odd + sums, TILES)
    elif FORM.kind == "bf16":
        left, high, rest = as_left(weights), staged(x, tl.bfloat16), staged(x + SHEET, tl.bfloat16)
        part = product(left, as_right(high), product(left, as_right(rest), part))
    else:
        part = product(as_left(weights.to(tl.float32)), as_right(staged(x, tl.float32)), part)
    return part


@kernel()
def _in_order(total: Value, parts: Value) -> Value:
    """total + parts[:, 0] + parts[:, 1] and so on, of a power of two."""
    if parts.shape[1] == 1:
        total += tl.reshape(parts, total.shape)
    else:
        halves = tl.reshape(parts, [parts.shape[0], 2, parts.shape[1] // 2])
        early, late = tl.split(tl.permute(halves, 0, 2, 1))
        total = _in_order(_in_order(total, early), late)
    return total


@kernel()
def _row(pairs: Value, place: Value, rows: Value) -> Value:
    """A place past the last row stands for that one, so that no load needs a mask."""
    place = tl.minimum(place, rows - 1)
    if pairs is not None:  # on one axis, or the loop would pass its inputs through shared memory
        place = tl.reshape(tl.load(pairs + tl.reshape(place, [place.numel])), place.shape)
    return place


@kernel()
def _inputs(
    x: Value,
    pairs: Value,
    band: Value,
    lane: Value,
    rows: Value,
    groups: Value,
    fan: Value,
    heads: Value,
    head: Value,
    FORM: tl.constexpr,
) -> Values:
    """Each [bands, threads], at the first group: a thread's staged numbers, and its two rows' floats."""
    found: Values = ()
    for i in tl.static_range(3):
        row = _row(pairs, band + (lane // 4 if i == 0 else lane % 4 * 2 + i - 1), rows)
        source = row // fan if pairs is not None else row if heads is None else row * heads + head
        within = (source % BAND * 4 + lane % 4) * (8 if FORM.scales else 16) if i == 0 else source % BAND * 4
        found += (x + (source // BAND * groups).to(tl.int64) * FORM.staged + within,)
    return found


@kernel()
def _finish(
    out: Value, parts: Value, biases: Values, other: Value, at: Value, inside: Value, HOW: tl.constexpr
) -> Value:
    """`parts` is [rows, outputs, sides, ways], and each of `biases` is [1, outputs]."""
    SUMMED: tl.constexpr = parts.numel // parts.shape[3]
    total = _in_order(tl.full([SUMMED], 0.0, tl.float32), tl.reshape(parts, [SUMMED, parts.shape[3]]))
    if parts.shape[2] == 2:
        gate, total = tl.split(tl.reshape(total, [at.shape[0], at.shape[1], 2]))
        if len(biases):
            gate, total = gate + biases[0], total + biases[1]
        total = activated(HOW, gate, 1.0, total)
    else:
        total = tl.reshape(total, at.shape)
        if len(biases):
            total += biases[0]
        if other is not None:
            total = finished(HOW, tl.load(other + at, inside, 0.0), total)
        elif HOW != 0:
            total = activated(HOW, total, 1.0, tl.full(at.shape, 1.0, tl.float32))
    tl.store(out + at, total, inside)
    return total


@kernel("groups", "heads", "per_part", "runs", "fan", "room", "ahead")
def matmul(
    outs: Values,
    matrices: Values,
    biases: Values,
    widths: Values,
    other: Value,
    x: Value,
    levels: Value,
    count: Value,
    pairs: Value,
    onward: Value,
    groups: Value,
    heads: Value,
    per_part: Value,
    runs: Value,
    fan: Value,
    room: Value,
    ahead: Value,
    FORM: tl.constexpr,
    HOW: tl.constexpr,
    WARPS: tl.constexpr,
    WAYS: tl.constexpr,
    TILES: tl.constexpr,
    BANDS: tl.constexpr,
    RUN: tl.constexpr,
    WHOLE: tl.constexpr,
    ONWARD_SPAN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The grid is (rows, outputs, experts). The outputs of several matrices follow each other along it.

    Two matrices with one of `outs` are a gate and what it multiplies. `biases` may be empty. `other`, unless
    it is None, is added or is the gate; with neither kind of gate, HOW is a function of the product itself.

    With `pairs`, each expert has a count and a list of the rows that it writes; `fan` of those come from one
    row of x. With `heads`, a row of x is that many staged rows, and a warp reads one of them.
    With `onward`, the result is also staged there for the next matmul. Each of the three may be None.

    A warp takes TILES by BANDS, and WAYS warps take a part each. A part takes up to `runs` of RUN groups,
    which start at a record; WHOLE says that they hold no group of another part. A warp asks for its weights
    `ahead` runs before it needs them, and for the first while the last kernel is still running.
    """
    SIDES: tl.constexpr = len(matrices) // len(outs)
    TEAMS: tl.constexpr = WARPS // WAYS // SIDES  # of warps that share their outputs
    OUTPUTS: tl.constexpr = TEAMS * TILES * TILE
    ROWS: tl.constexpr = BANDS * BAND
    RECORDS: tl.constexpr = RUN // FORM.groups
    out, matrix, outputs, block, before = outs[0], matrices[0], widths[0], tl.program_id(1), 0
    bias = biases[0] if len(biases) else None
    for i in tl.static_range(1, len(outs)):
        before += tl.cdiv(widths[i - 1], OUTPUTS)
        if tl.program_id(1) >= before:
            out, matrix, outputs, block = outs[i], matrices[i], widths[i], tl.program_id(1) - before
            if len(biases):
                bias = biases[i]
    expert, first_row = tl.program_id(2), tl.program_id(0) * ROWS
    if pairs is not None:
        follow(OVERLAP)
        pairs += expert * room
    rows = tl.load(count + expert)
    if first_row >= rows:
        follow(OVERLAP)
        return

    thread = tl.arange(0, WARPS * WARP)[None, :]
    warp, lane = thread // WARP, thread % WARP
    way = warp % WAYS if WAYS > 1 else 0
    tiles, records = tl.cdiv(outputs, TILE), tl.cdiv(groups, FORM.groups)
    first_tile = tl.minimum((block * TEAMS + warp // (WAYS * SIDES)) * TILES, tiles - 1)
    tile = tl.minimum(first_tile + tl.arange(0, TILES)[:, None], tiles - 1)
    if SIDES == 2:
        matrix = tl.where(warp // WAYS % 2 == 0, matrix, matrices[1])
    weights = matrix + (expert * tiles + tile).to(tl.int64) * records * FORM.size
    last = records if WAYS == 1 else tl.minimum(tl.cdiv((way + 1) * per_part, FORM.groups), records)
    for run in range(ahead):
        wanted = way * per_part // FORM.groups + run * RECORDS
        _prefetch(weights, lane, wanted * FORM.size, last * FORM.size, RECORDS * FORM.size)
    band = first_row + tl.arange(0, BANDS)[:, None] * BAND
    head = 0 if heads is None else first_tile * TILE // (outputs // heads)
    inputs = _inputs(x, pairs, band, lane, rows, groups, fan, heads, head, FORM)
    follow(OVERLAP)
    lead(OVERLAP)  # not before, or several matmuls would fetch weights at once and crowd each other's out

    total = tl.full([WARPS, TILES * TILE, ROWS], 0.0, tl.float32)
    for start in range(0, groups, WAYS * per_part):
        part = tl.full(total.shape, 0.0, tl.float32)
        if WAYS == 1:
            runs = tl.cdiv(tl.minimum(per_part, groups - start) + start % FORM.groups, RUN)
        for run in range(runs):
            record = (start + way * per_part) // FORM.groups + run * RECORDS
            if not INTERPRETED:
                wanted = record + ahead * RECORDS
                _prefetch(weights, lane, wanted * FORM.size, last * FORM.size, RECORDS * FORM.size)
            if not WHOLE:  # a run that would pass the matrix's end starts earlier
                record = tl.minimum(record, records - RECORDS)
                first = start + (tl.arange(0, WARPS) % WAYS * per_part)[:, None, None] if WAYS > 1 else start
                meant = first // FORM.groups * FORM.groups + run * RUN
                begun = tl.minimum(meant, records * FORM.groups - RUN)
                low, high = tl.maximum(first, meant) - begun, tl.minimum(first + per_part, groups) - begun
            at, passed = weights + record * FORM.size, record * (FORM.groups * FORM.staged)
            own = (inputs[0] + passed, inputs[1] + passed, inputs[2] + passed)
            for i in tl.static_range(RUN):
                more = _added(part, at, lane, levels, own, i, FORM)
                part = more if WHOLE else tl.where((low <= i) & (i < high), more, part)
        total += part

    output, place = block * OUTPUTS + tl.arange(0, OUTPUTS)[None, :], first_row + tl.arange(0, ROWS)[:, None]
    added: Values = ()
    for i in tl.static_range(SIDES if len(biases) else 0):
        added += (tl.load((biases[1] if i else bias) + expert * outputs + output, output < outputs, 0.0),)
    parts = tl.permute(tl.reshape(total, [TEAMS, SIDES, WAYS, TILES * TILE, ROWS]), 4, 0, 3, 1, 2)
    row, inside = _row(pairs, place, rows), (place < rows) & (output < outputs)
    written = row.to(tl.int64) * outputs + output
    result = _finish(out, tl.reshape(parts, [ROWS, OUTPUTS, SIDES, WAYS]), added, other, written, inside, HOW)
    if onward is not None:
        held = tl.where(place < rows, outputs - block * OUTPUTS, 0)
        put_staged(onward, result, row, block * OUTPUTS, held, outputs, ONWARD_SPAN)
