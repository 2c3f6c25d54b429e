"""The one matmul, and the embedding that reads the same packed weights.

An output is the sum, in order, of the parts that the weight's shape fixes, and a part is the sum, in order,
of its groups of 32 inputs. A tile's shape, and which program takes a part, change no bit.
"""

import triton.language as tl
from triton.language import tensor as Value

from forerun.backends.cuda.kernels.shared import GROUP, activated, finished, kernel, product, when, widened

MOST_PARTS = tl.constexpr(8)


@kernel()
def _plane(codes: Value, at: Value, BITS: tl.constexpr, COUNT: tl.constexpr = GROUP) -> Value:
    """A group's COUNT fields of BITS bits, for each output. A byte holds neighbours, the first lowest."""
    packed = tl.load(codes + at[:, None] * (COUNT * BITS // 8) + tl.arange(0, COUNT * BITS // 8)[None, :])
    shifts = (tl.arange(0, 8 // BITS) * BITS).to(tl.uint8)
    return tl.reshape((packed[:, :, None] >> shifts[None, None, :]) & ((1 << BITS) - 1), [at.shape[0], COUNT])


@kernel()
def _numbers(
    codes: Value,
    highs: Value,
    signs: Value,
    levels: Value,
    group: Value,
    padded: Value,
    output: Value,
    lowest: Value,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    ENTRY: tl.constexpr,
) -> Value:
    """[outputs, GROUP] as int8, or as the floats that they are. An index gives ENTRY levels, if any."""
    at = group * padded + output
    if ENTRY > 0:
        index = _plane(codes, at, LOW, GROUP // ENTRY).to(tl.int32)
        if HIGH == 1:  # two groups share a byte
            both = tl.load(highs + (group // 2 * padded + output)).to(tl.int32)
            shifts = (group % 2 * 4).to(tl.int32) + tl.arange(0, 4)
            index |= (both[:, None] >> shifts[None, :] & 1) << LOW
        elif HIGH > 0:
            index |= _plane(highs, at, HIGH, GROUP // ENTRY).to(tl.int32) << LOW
        entries = tl.load(levels + index[:, :, None] * ENTRY + tl.arange(0, ENTRY)[None, None, :])
        numbers = tl.reshape(entries, [at.shape[0], GROUP])
        if signs is not None:
            numbers = tl.where(_plane(signs, at, 1) != 0, -numbers, numbers)
    elif LOW >= 8:
        numbers = tl.load(codes + at[:, None] * GROUP + tl.arange(0, GROUP)[None, :])
    else:
        code = _plane(codes, at, LOW)
        if HIGH > 0:
            code |= _plane(highs, at, HIGH) << LOW
        numbers = (
            code.to(tl.int8) + lowest.to(tl.int8) if levels is None else tl.load(levels + code.to(tl.int32))
        )
    return numbers


@kernel()
def _factor(outer: Value, inner: Value, outer_at: Value, sub: Value, padded: Value, output: Value) -> Value:
    if outer.dtype.element_ty == tl.uint8:  # 2 ** (byte - 128), of which the least two are subnormal
        byte = tl.load(outer + outer_at).to(tl.int32)
        factor = tl.where(byte < 2, (byte + 1) << 21, (byte - 1) << 23).to(tl.float32, bitcast=True)
    else:
        factor = tl.load(outer + outer_at).to(tl.float32)
    if inner is not None:
        if inner.dtype.element_ty == tl.uint8:  # two to a byte, and a nibble n stands for 2n + 1
            pair = tl.load(inner + (sub // 2 * padded + output)).to(tl.int32)
            factor *= ((pair >> (sub % 2 * 4).to(tl.int32) & 15) * 2 + 1).to(tl.float32)
        else:
            factor *= tl.load(inner + (sub * padded + output)).to(tl.float32)
    return factor[:, None]


@kernel("groups", "block", "lowest", "per_part", "how", "heads", "fan", "room")
def matmul(
    out: Value,
    other: Value,
    bias: Value,
    x: Value,
    steps: Value,
    sums: Value,
    count: Value,
    pairs: Value,
    partials: Value,
    arrivals: Value,
    outputs: Value,
    heads: Value,
    per_part: Value,
    how: Value,
    fan: Value,
    room: Value,
    codes: Value,
    highs: Value,
    signs: Value,
    levels: Value,
    scales: Value,
    sub_scales: Value,
    minima: Value,
    sub_minima: Value,
    padded: Value,
    groups: Value,
    block: Value,
    lowest: Value,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    ENTRY: tl.constexpr,
    PIECES: tl.constexpr,
    DIVISOR: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The grid is (outputs, rows, third). With `partials` the third axis is of parts.

    With `pairs` it is of experts, each with a count and a list of the rows that it writes; `fan` of those
    come from one row of x. With `heads`, a row of x is that many staged rows, and a tile reads one of them.

    `bias` may be None. Without `other`, `how` is a function of the product itself.
    """
    third = tl.program_id(2)
    rows = tl.load(count if pairs is None else count + third)
    if tl.program_id(1) * ROWS >= rows:
        return
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    place = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    live = place < rows
    if pairs is None:
        row = place.to(tl.int64)
        source, before = row * heads + tl.program_id(0) * heads // tl.num_programs(0), 0
    else:
        row = tl.load(pairs + third * room + place, live, 0).to(tl.int64)
        source, before = row // fan, third * groups
    if partials is None:
        first, end = 0, groups
    else:
        first, end = third * per_part, tl.minimum((third + 1) * per_part, groups)

    lane = tl.arange(0, GROUP)[:, None]
    inputs = (
        x + source[None, :] * (groups * (2 * GROUP if x.dtype.element_ty == tl.bfloat16 else GROUP)) + lane
    )
    total = tl.full([OUTPUTS, ROWS], 0.0, tl.float32)
    for start in range(first, end, per_part):
        part = tl.full([OUTPUTS, ROWS], 0.0, tl.float32)
        for group in range(start, tl.minimum(start + per_part, end)):
            stacked = tl.cast(before + group, tl.int64)
            numbers = _numbers(codes, highs, signs, levels, stacked, padded, output, lowest, LOW, HIGH, ENTRY)
            met = tl.load(inputs + group * GROUP, live[None, :], 0.0)
            if scales is not None:
                outer_at = tl.cast((before + group) // block, tl.int64) * padded + output
                for piece in tl.static_range(PIECES):
                    # An integer dot takes no fewer than 32 inputs, so a piece of 16 meets 16 zeros.
                    own = met if PIECES == 1 else tl.where(lane // 16 == piece, met, 0)
                    sub = stacked * PIECES + piece
                    staged = (source * groups + group) * 2 + piece
                    factor = _factor(scales, sub_scales, outer_at, sub, padded, output) * (1 / DIVISOR)
                    step = factor * tl.load(steps + staged, live, 0.0)[None, :]
                    part = tl.fma(tl.dot(numbers, own, out_dtype=tl.int32).to(tl.float32), step, part)
                    if minima is not None:
                        summed = tl.load(sums + staged, live, 0.0)
                        if PIECES == 1:
                            summed += tl.load(sums + staged + 1, live, 0.0)
                        part += _factor(minima, sub_minima, outer_at, sub, padded, output) * summed[None, :]
            elif x.dtype.element_ty == tl.bfloat16:
                rest = tl.load(inputs + (groups + group) * GROUP, live[None, :], 0.0)
                part = product(numbers, met, product(numbers, rest, part))
            else:
                part = product(numbers.to(tl.float32), met, part)
        total += part

    inside = (output < outputs)[:, None] & live[None, :]
    if partials is not None:
        parts = tl.num_programs(2)
        if parts > 1:
            # The last program to arrive adds up all the parts, and clears the count for the next launch.
            held = partials + (place * parts * padded)[None, :] + output[:, None]
            tl.store(held + third * padded, total, inside)
            tl.debug_barrier()
            arrived = arrivals + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
            last = tl.atomic_add(arrived, 1, sem="acq_rel") == parts - 1
            tl.debug_barrier()
            tl.store(arrived, 0, last)
            inside = when(last, inside)
            total = tl.full([OUTPUTS, ROWS], 0.0, tl.float32)
            for each in tl.static_range(MOST_PARTS):
                total += tl.load(held + each * padded, when(each < parts, inside), 0.0, cache_modifier=".cg")
    if bias is not None:
        own_bias = bias if pairs is None else bias + third * outputs
        total += tl.load(own_bias + output, output < outputs, 0.0)[:, None]
    at = row[None, :] * outputs + output[:, None]
    if other is None:
        total = activated(how, total, 1.0, tl.full([OUTPUTS, ROWS], 1.0, tl.float32))
    else:
        total = finished(how, tl.load(other + at, when(how != 0, inside), 0.0), total)
    tl.store(out + at, total, inside)


@kernel("groups", "block", "lowest")
def embed(
    out: Value,
    tokens: Value,
    count: Value,
    scale: Value,
    codes: Value,
    highs: Value,
    signs: Value,
    levels: Value,
    scales: Value,
    sub_scales: Value,
    minima: Value,
    sub_minima: Value,
    padded: Value,
    groups: Value,
    block: Value,
    lowest: Value,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    ENTRY: tl.constexpr,
    PIECES: tl.constexpr,
    DIVISOR: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The grid is (rows, groups)."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = row < tl.load(count)
    token, group = tl.load(tokens + row, live, 0), tl.program_id(1).to(tl.int64)
    lane = tl.arange(0, GROUP)[None, :]
    numbers = widened(_numbers(codes, highs, signs, levels, group, padded, token, lowest, LOW, HIGH, ENTRY))
    values = numbers
    if scales is not None:
        for piece in tl.static_range(PIECES):
            outer_at, sub = group // block * padded + token, group * PIECES + piece
            own = numbers * (_factor(scales, sub_scales, outer_at, sub, padded, token) * (1 / DIVISOR))
            if minima is not None:
                own += _factor(minima, sub_minima, outer_at, sub, padded, token)
            values = tl.where(lane // (GROUP // PIECES) == piece, own, values)
    tl.store(out + (row[:, None].to(tl.int64) * groups + group) * GROUP + lane, values * scale, live[:, None])
