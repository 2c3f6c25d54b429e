"""Writing, reading and copying the cache.

A page is four planes of 16-bit words: keys, values, and the scales of each. Its entry in the table of pages
gives, for each plane, an address, the strides of layers, positions, heads and words, and a head's words.
A latent is its own value, so its values have 0 bits.
"""

import triton.language as tl
from triton.language import tensor as Value
from triton.language import tuple as Values

from forerun.backends.cuda.kernels.shared import (
    GROUP,
    PAGE,
    begin,
    inverse_rms,
    kernel,
    magnitude,
    nearest,
    quantized,
    turned,
    when,
)

PLANE, ENTRY = tl.constexpr(8), tl.constexpr(32)  # numbers in the table
_SPOILT = tl.constexpr(65504.0)  # fills a latent that is not finite or is too large


@kernel()
def _words(plane: Value, layer: Value, offset: Value, head: Value, word: Value) -> Value:
    start = tl.load(plane).to(tl.pointer_type(tl.int16)) + layer * tl.load(plane + 1)
    return start + offset * tl.load(plane + 2) + head * tl.load(plane + 3) + word * tl.load(plane + 4)


@kernel()
def read_tile(
    plane: Value,
    layer: Value,
    head: Value,
    FIRST: tl.constexpr,
    BITS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDE: tl.constexpr,
    DENSE: tl.constexpr,
) -> Value:
    """One head of a page from dimension FIRST on, as f16 [PAGE, WIDE].

    DENSE says that every page has a head's words side by side.
    """
    offset, word = tl.arange(0, PAGE)[:, None], FIRST * BITS // 16 + tl.arange(0, WIDE * BITS // 16)[None, :]
    if DENSE:
        address = tl.load(plane) + 2 * (layer * tl.load(plane + 1) + head * tl.load(plane + 3))
        start = tl.multiple_of(address.to(tl.pointer_type(tl.int16)), 16)
        at = start + (offset * ((tl.load(plane + 2) // 8).to(tl.int32) * 8) + word)
    else:
        at = _words(plane, layer, offset, head, word)
    words = tl.load(at) if SIZE % WIDE == 0 else tl.load(at, word < SIZE * BITS // 16, 0)
    return _decoded(words, plane, layer, offset, head, FIRST, BITS, SIZE)


@kernel()
def read_slots(
    planes: Value,
    layer: Value,
    offsets: Value,
    head: Value,
    BITS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDE: tl.constexpr,
    DENSE: tl.constexpr,
) -> Value:
    """As `read_tile`, of positions that each have a page of their own."""
    word = tl.arange(0, WIDE * BITS // 16)[None, :]
    if DENSE:
        at = tl.multiple_of(_words(planes, layer, offsets, head, 0), 16)[:, None] + word
    else:
        at = _words(planes[:, None], layer, offsets[:, None], head, word)
    words = tl.load(at) if SIZE % WIDE == 0 else tl.load(at, word < SIZE * BITS // 16, 0)
    return _decoded(words, planes[:, None], layer, offsets[:, None], head, 0, BITS, SIZE)


@kernel()
def _decoded(
    words: Value,
    plane: Value,
    layer: Value,
    offset: Value,
    head: Value,
    FIRST: tl.constexpr,
    BITS: tl.constexpr,
    SIZE: tl.constexpr,
) -> Value:
    ROWS: tl.constexpr = words.shape[0]
    WIDE: tl.constexpr = words.shape[1] * 16 // BITS
    if BITS == 16:
        tile = words.to(tl.float16, bitcast=True)
    else:
        shifts = (tl.arange(0, 16 // BITS) * BITS).to(tl.int16)
        codes = (words[:, :, None] >> shifts[None, None, :]) & ((1 << BITS) - 1)
        # In f16, 1024 plus a code is those bits beside a fixed exponent.
        integers = (codes | 0x6400).to(tl.float16, bitcast=True) - (1024.0 + (1 << (BITS - 1)))
        group = FIRST // GROUP + tl.arange(0, WIDE // GROUP)[None, :]
        scales = tl.load(_words(plane + 2 * PLANE, layer, offset, head, group), group < SIZE // GROUP, 0)
        groups = tl.reshape(integers, [ROWS, WIDE // GROUP, GROUP])
        tile = tl.reshape(groups * scales.to(tl.float16, bitcast=True)[:, :, None], [ROWS, WIDE])
    return tile


@kernel()
def spoilt_latents(plane: Value, layer: Value, head: Value) -> Value:
    """[1, PAGE]: the positions whose scores must be NaN."""
    first = tl.load(_words(plane, layer, tl.arange(0, PAGE)[None, :], head, 0))
    return first.to(tl.float16, bitcast=True) == _SPOILT


@kernel()
def _nibbles(groups: Value) -> tuple[Value, Value]:
    """The reference's search. Its sums are of whole numbers, and so exact in any order."""
    size = magnitude(groups)
    usable = (size > 1e-30) & (size < float("inf"))
    peak = tl.where(tl.max(groups, 2) == size, -size, size)
    fine = tl.where(usable[:, :, None], nearest(groups * tl.div_rn(512.0, peak)[:, :, None]), 0.0)
    best = tl.full(groups.shape, 0.0, tl.float32)
    best_fit = tl.full(size.shape, 0.0, tl.float32)
    best_dot = best_fit + 1
    for attempt in range(5):
        halves = (0x12110F0E10 >> tl.cast(8 * attempt, tl.int64)) & 255  # reaches of 8, 7, 7.5, 8.5 and 9
        tried = tl.minimum(tl.maximum(nearest(fine * (halves.to(tl.float32) * (1 / 1024))), -8.0), 7.0)
        dot = tl.sum(tried * fine, 2)
        fit = tl.div_rn(dot * dot, tl.sum(tried * tried, 2))
        better = fit > best_fit
        best = tl.where(better[:, :, None], tried, best)
        best_fit, best_dot = tl.where(better, fit, best_fit), tl.where(better, dot, best_dot)
    return best, tl.where(usable, peak * (1 / 512) * tl.div_rn(tl.sum(fine * fine, 2), best_dot), size)


@kernel()
def _write(
    x: Value,
    plane: Value,
    layer: Value,
    offset: Value,
    head: Value,
    live: Value,
    BITS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = x.shape[0]
    WIDE: tl.constexpr = x.shape[1]
    if BITS == 16:
        words = x.to(tl.float16).to(tl.int16, bitcast=True)
    else:
        groups = tl.reshape(x, [ROWS, WIDE // GROUP, GROUP])
        if BITS == 8:
            integers, scales = quantized(groups)
        else:
            integers, scales = _nibbles(groups)
        codes = tl.reshape(integers.to(tl.int32) + (1 << (BITS - 1)), [ROWS, WIDE * BITS // 16, 16 // BITS])
        words = tl.sum(codes << (tl.arange(0, 16 // BITS) * BITS)[None, None, :], 2).to(tl.int16)
        group = tl.arange(0, WIDE // GROUP)[None, :]
        halves = scales.to(tl.float16).to(tl.int16, bitcast=True)
        tl.store(
            _words(plane + 2 * PLANE, layer, offset, head, group), halves, live & (group < SIZE // GROUP)
        )
    word = tl.arange(0, WIDE * BITS // 16)[None, :]
    tl.store(_words(plane, layer, offset, head, word), words, live & (word < SIZE * BITS // 16))


@kernel()
def _within(heads: Value, bound: Value) -> Value:
    return tl.min((tl.abs(heads) <= bound).to(tl.int32), 1)[:, None] != 0


@kernel("layer", "heads", "kv_heads", "half", "query_programs")
def rope_cache(
    out: Value,
    q: Value,
    k: Value,
    v: Value,
    gains: Values,
    turns: Value,
    sources: Value,
    pages: Value,
    slots: Value,
    count: Value,
    layer: Value,
    heads: Value,
    kv_heads: Value,
    half: Value,
    query_programs: Value,
    size: Value,
    eps: Value,
    ROWS: tl.constexpr,
    KEY_BITS: tl.constexpr,
    VALUE_BITS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDE: tl.constexpr,
    LEVELS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes ROWS heads: of the queries at first, and then of the keys and values.

    A row of `turns`, which may be None, is cosines, sines and a factor for queries. If there are `sources`,
    they list the rows of the batch that q holds. Heads are normed first, if q and k have `gains`.
    """
    begin(OVERLAP)
    asks = tl.program_id(0) < query_programs
    each, rows = tl.where(asks, heads, kv_heads), tl.load(count)
    first = (tl.program_id(0) - tl.where(asks, 0, query_programs)) * ROWS
    if first >= rows * each:
        return
    item, lane = first + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDE)[None, :]
    row, live = item // each, item < rows * each
    at, inside, turning = item.to(tl.int64) * SIZE + lane, live & (lane < SIZE), live & (lane < 2 * half)
    source = q if asks else k
    x = tl.load(source + at, inside, 0.0)
    if len(gains):
        gain, factor = gains[0] if asks else gains[1], inverse_rms(x * x, size, eps)
        x = tl.where(inside, x * factor * tl.load(gain + lane, lane < SIZE, 0.0), 0.0)
    if turns is not None:
        across = tl.where(lane < half, half, -half)
        partner = tl.load(source + at + across, turning, 0.0)
        if len(gains):
            partner = tl.where(
                turning, partner * factor * tl.load(gain + lane + across, lane < 2 * half, 0.0), 0.0
            )
        own = turns + (row if sources is None else tl.load(sources + row, live, 0)) * (2 * half + 1)
        angle = own + tl.where(lane < half, lane, lane - half)
        sine = tl.load(angle + half, turning, 0.0)
        x = x * tl.load(angle, turning, 1.0) + partner * tl.where(lane < half, -sine, sine)
        x *= tl.load(own + 2 * half, when(asks, live), 1.0)
    if KEY_BITS < 16:
        x = turned(x, LEVELS)
    if asks:
        if KEY_BITS < 16:
            integers, scales = quantized(tl.reshape(x, [ROWS, WIDE // GROUP, GROUP]))
            x = tl.reshape(integers * scales[:, :, None], [ROWS, WIDE])
        tl.store(out + at, x, inside)
    else:
        slot = tl.load(slots + row, live, 0)
        page, offset, head = pages + slot // PAGE * ENTRY, slot % PAGE, item % each
        # A tensor core multiplies unseen values by zero, so they must be finite. The key takes the fault.
        if VALUE_BITS == 0:
            x = tl.where(_within(x, _SPOILT - 32), x, _SPOILT)
        else:
            value = tl.load(v + at, inside, 0.0)
            if VALUE_BITS < 16:
                value = turned(value, LEVELS)
            sound = _within(value, 65504.0 if VALUE_BITS == 16 else 32768.0)
            _write(tl.where(sound, value, 0.0), page + PLANE, layer, offset, head, live, VALUE_BITS, SIZE)
            x = tl.where(sound, x, float("nan"))
        _write(x, page, layer, offset, head, live, KEY_BITS, SIZE)


@kernel("first_layer", "kv_heads")
def copy_slots(
    targets: Value,
    sources: Value,
    moves: Value,
    count: Value,
    first_layer: Value,
    kv_heads: Value,
    HEADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A move is PAGE source slots and as many targets, or -1. All are read before any is written.

    The grid is (moves, heads, layers); `targets` and `sources` are tables of pages.
    """
    begin(OVERLAP)
    layer = first_layer + tl.program_id(2)
    item, lane = tl.arange(0, HEADS * PAGE)[:, None], tl.arange(0, 16)[None, :]
    head = tl.program_id(1) * HEADS + item // PAGE
    for move in range(tl.program_id(0), tl.load(count), tl.num_programs(0)):
        source = tl.load(moves + move * 2 * PAGE + item % PAGE)
        target = tl.load(moves + (move * 2 + 1) * PAGE + item % PAGE)
        live = (target >= 0) & (head < kv_heads)
        read = sources + tl.maximum(source, 0) // PAGE * ENTRY
        written = targets + tl.maximum(target, 0) // PAGE * ENTRY
        for plane in range(0, ENTRY, PLANE):
            width = tl.load(targets + plane + 5).to(tl.int32)
            for start in range(0, width, 16):
                word = start + lane
                words = tl.load(_words(read + plane, layer, source % PAGE, head, word), live & (word < width))
                tl.debug_barrier()
                tl.store(
                    _words(written + plane, layer, target % PAGE, head, word), words, live & (word < width)
                )
