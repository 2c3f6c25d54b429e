"""Gated DeltaNet, Mamba-2 and the short convolution, a token at a time.

A row's entry holds its convolved channels, its raw ones, and each value head's fade, rate and skip. A
trunk's entries serve one layer after another. A tree's are logged for every layer, so that `accept` can go
over them again with the same kernels. A run is one sequence: its state's address, whether that is empty, and
its walk's first step, count of steps and count of those that are the trunk's.
"""

import triton.language as tl
from triton.language import tensor as Value

from forerun.backends.cuda.kernels.shared import begin, kernel, when

RUN = tl.constexpr(5)
CONVOLUTION, DELTA_NET, MAMBA2 = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)  # the rules


@kernel()
def _entry(entries: Value, number: Value, layer: Value, logged: Value, ENTRY: tl.constexpr) -> Value:
    """A trunk's row counts from 0, and a node from -1 down. The log, `logged` a layer, lies below."""
    return entries + (number - tl.where(number < 0, layer * logged, 0)).to(tl.int64) * ENTRY


@kernel()
def _softplus(x: Value) -> Value:
    """Far below 0 it is a series, since adding 1 would lose the digits."""
    grown = tl.exp(x)
    return tl.where(x > 20, x, tl.where(x < -6, grown - 0.5 * grown * grown, tl.log(1 + grown)))


@kernel("layer", "logged")
def convolve(
    out: Value,
    entries: Value,
    mixed: Value,
    a: Value,
    b: Value,
    taps: Value,
    rates: Value,
    bias: Value,
    shift: Value,
    skips: Value,
    runs: Value,
    lineage: Value,
    count: Value,
    layer: Value,
    logged: Value,
    RULE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    ENTRY: tl.constexpr,
    LAYER_BYTES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes ROWS heads, of q, k or v. What the rule does not read is None.

    A row's lineage is its run, its entry, and the row that each tap meets; -1 is the last before the step.
    """
    begin(OVERLAP)
    item, lane = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDE)[None, :]
    row, head = item // (2 * KEY_HEADS + HEADS), item % (2 * KEY_HEADS + HEADS)
    live, keyed, own = row < tl.load(count), head < 2 * KEY_HEADS, head - 2 * KEY_HEADS
    channel = tl.where(keyed, head * KEY_SIZE, 2 * KEY_HEADS * KEY_SIZE + own * SIZE) + lane
    inside = live & (lane < tl.where(keyed, KEY_SIZE, SIZE))
    record = lineage + row * (TAPS + 2)
    run = runs + tl.load(record, live, 0) * RUN
    past = (tl.load(run) + layer.to(tl.int64) * LAYER_BYTES).to(tl.pointer_type(tl.float32))
    remembered = inside & (tl.load(run + 1) == 0)

    total = tl.full([ROWS, WIDE], 0.0, tl.float32)
    for tap in tl.static_range(TAPS):
        source = tl.load(record + 2 + tap, live, 0).to(tl.int64)
        new = tl.load(mixed + source * CHANNELS + channel, inside & (source >= 0), 0.0)
        old = tl.load(past + (TAPS - 1 + source) * CHANNELS + channel, remembered & (source < 0), 0.0)
        x = tl.where(source < 0, old, new)
        total = tl.fma(x, tl.load(taps + channel * TAPS + tap, inside, 0.0), total)
    entry = _entry(entries, tl.load(record + 1, live, 0), layer, logged, ENTRY)
    tl.store(entry + CHANNELS + channel, x, inside)
    if RULE == CONVOLUTION:
        tl.store(out + row.to(tl.int64) * CHANNELS + channel, total, inside)
    else:
        if RULE == MAMBA2:
            total += tl.load(shift + channel, inside, 0.0)
        y = total / (1 + tl.exp(-total))
        valued, scalars = live & (own >= 0), entry + 2 * CHANNELS + own
        pace = _softplus(tl.load(a + row * HEADS + own, valued, 0.0) + tl.load(bias + own, valued, 0.0))
        tl.store(scalars, tl.exp(tl.load(rates + own, valued, 0.0) * pace), valued)
        if RULE == MAMBA2:
            tl.store(scalars + HEADS, pace, valued)
            tl.store(scalars + 2 * HEADS, tl.load(skips + own, valued, 0.0), valued)
        else:
            tl.store(scalars + HEADS, 1 / (1 + tl.exp(-tl.load(b + row * HEADS + own, valued, 0.0))), valued)
            unit = tl.where(head < KEY_HEADS, KEY_SIZE**-0.5, 1.0) / tl.sqrt(tl.sum(y * y, 1)[:, None] + 1e-6)
            y = tl.where(keyed, y * unit, y)
        tl.store(entry + channel, y, inside)


@kernel("first_layer", "logged")
def recur(
    out: Value,
    entries: Value,
    runs: Value,
    walk: Value,
    count: Value,
    first_layer: Value,
    logged: Value,
    COLUMNS: tl.constexpr,
    KEYS: tl.constexpr,
    RULE: tl.constexpr,
    HALF: tl.constexpr,
    CYCLIC: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    ENTRY: tl.constexpr,
    LAYER_BYTES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The grid is (columns, runs, layers). A program keeps COLUMNS value dimensions of a state in registers.

    A step of the walk is an entry, a row of `out` or -1, and whether it starts again from the trunk's end.
    """
    begin(OVERLAP)
    layer = first_layer + tl.program_id(2)
    column, key = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, KEYS)[:, None]
    live, head = column < HEADS * SIZE, column // SIZE
    inside = live[None, :] & (key < KEY_SIZE)
    asked = (head % KEY_HEADS if CYCLIC else head // (HEADS // KEY_HEADS))[None, :] * KEY_SIZE + key
    for each in range(tl.program_id(1), tl.load(count), tl.num_programs(1)):
        run = runs + each * RUN
        address = tl.load(run) + layer.to(tl.int64) * LAYER_BYTES + 4 * (TAPS - 1) * CHANNELS
        memory = address.to(tl.pointer_type(tl.float16 if HALF else tl.float32))
        at = memory + key * (HEADS * SIZE) + column[None, :]
        trunk = tl.load(at, when(tl.load(run + 1) == 0, inside), 0.0).to(tl.float32)
        state, first, kept = trunk, tl.load(run + 2).to(tl.int32), tl.load(run + 4).to(tl.int32)
        for step in range(tl.load(run + 3).to(tl.int32)):
            record = walk + 3 * (first + step)
            entry, row = _entry(entries, tl.load(record), layer, logged, ENTRY), tl.load(record + 1)
            k = tl.load(entry + KEY_HEADS * KEY_SIZE + asked, inside, 0.0)
            fade = tl.load(entry + 2 * CHANNELS + head, live, 0.0)
            faded = tl.where(tl.load(record + 2) != 0, trunk, state) * fade[None, :]
            v = tl.load(entry + 2 * KEY_HEADS * KEY_SIZE + column, live, 0.0)
            surprise = v - tl.sum(faded * k, 0) if RULE == DELTA_NET else v
            change = surprise * tl.load(entry + 2 * CHANNELS + HEADS + head, live, 0.0)
            state = faded + k * change[None, :]
            if HALF:
                state = state.to(tl.float16).to(tl.float32)
            trunk = tl.where(step < kept, state, trunk)
            result = tl.sum(state * tl.load(entry + asked, inside, 0.0), 0)
            if RULE == MAMBA2:
                result += v * tl.load(entry + 2 * CHANNELS + 2 * HEADS + head, live, 0.0)
            tl.store(out + row.to(tl.int64) * (HEADS * SIZE) + column, result, when(row >= 0, live))
        tl.store(at, trunk, when(kept > 0, inside))


@kernel("first_layer", "logged")
def remember(
    entries: Value,
    runs: Value,
    walk: Value,
    count: Value,
    first_layer: Value,
    logged: Value,
    WIDE: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    ENTRY: tl.constexpr,
    LAYER_BYTES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Moves the convolution's past on to the end of the trunk. The grid is (channels, runs, layers)."""
    begin(OVERLAP)
    layer = first_layer + tl.program_id(2)
    channel = tl.program_id(0) * WIDE + tl.arange(0, WIDE)[None, :]
    back = tl.arange(0, 8 if TAPS <= 9 else 16)[:, None]
    for each in range(tl.program_id(1), tl.load(count), tl.num_programs(1)):
        run = runs + each * RUN
        past = (tl.load(run) + layer.to(tl.int64) * LAYER_BYTES).to(tl.pointer_type(tl.float32))
        kept = tl.load(run + 4)
        step, inside = kept - (TAPS - 1) + back, when(kept > 0, (back < TAPS - 1) & (channel < CHANNELS))
        number = tl.load(walk + 3 * (tl.load(run + 2) + step), (step >= 0) & (step < kept), 0)
        raw = _entry(entries, number, layer, logged, ENTRY) + CHANNELS + channel
        new = tl.load(raw, inside & (step >= 0), 0.0)
        old = tl.load(
            past + (back + kept) * CHANNELS + channel, when(tl.load(run + 1) == 0, inside & (step < 0)), 0.0
        )
        tl.debug_barrier()
        tl.store(past + back * CHANNELS + channel, tl.where(step < 0, old, new), inside)
