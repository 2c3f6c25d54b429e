"""Stream-k flash attention: a scan lists the work, workers share it evenly, and a fix-up folds the results.

A block is some rows of one sequence, and an output tile is a block's queries for one KV head. A piece is a
run of a block's live spans. Each span has an online softmax of its own, and spans fold in the text's order
by one function, within a piece and between pieces; so where the cuts fall changes no bit.

If a KV head has more query heads than a tile holds, it counts as several KV heads that read the same pages.
"""

import triton.language as tl
from triton.language import tensor as Value

from forerun.backends.cuda.kernels.cache import ENTRY, PLANE, read_tile, spoilt_latents
from forerun.backends.cuda.kernels.shared import PAGE, follow, kernel, lead, product, turned, when
from forerun.backends.cuda.kernels.staging import put_staged

BLOCK = tl.constexpr(9)  # numbers in a block's record: see paths.py
UNSEEN = tl.constexpr(-1e30)  # the peak of no scores. It is finite, so that folding nothing changes nothing
LOG2_E = tl.constexpr(1.4426950408889634)  # the softmax is in base 2
_MOST_FOLDED = tl.constexpr(4096)  # numbers at a time
_TO_BITS = tl.constexpr(2.0**-125)  # n * 2⁻²⁴ becomes the float whose bits are n, with no slow conversion


@kernel()
def _reach(block: Value, live: Value, prefix: Value, SPAN: tl.constexpr) -> tuple[Value, ...]:
    """Live tiles are the prefix's and, after a gap, the window's. Gives the counts of tiles, then spans."""
    first = tl.load(block + 2, live, 0) // PAGE
    end = tl.load(block + 3, live, -PAGE) // PAGE + 1
    early = tl.minimum((prefix + PAGE - 1) // PAGE, first)
    early_spans = (early + SPAN - 1) // SPAN
    span_gap = tl.maximum(first // SPAN - early_spans, 0)
    return early, first - early, early_spans, span_gap, (end + SPAN - 1) // SPAN - span_gap


@kernel("prefix", "room")
def scan(
    pieces: Value,
    extents: Value,
    total: Value,
    room: Value,
    blocks: Value,
    count: Value,
    prefix: Value,
    SPAN: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """A piece for each live span. If `room` is too small, a block's opening piece takes several.

    So the opening pieces are listed first, where they fall to different workers whatever their count. A
    block's extent is its other pieces, and one place before them that stands for its opening.
    """
    every, live = tl.arange(0, BLOCKS), tl.load(count)
    _, _, _, _, spans = _reach(blocks + every * BLOCK, every < live, prefix, SPAN)
    cut = tl.where(tl.sum(spans, 0) <= room, spans, tl.minimum(spans, room // tl.maximum(live, 1)))
    tl.store(total, tl.sum(cut, 0), tl.program_id(0) == 0)
    for block in range(tl.program_id(0), live, tl.num_programs(0)):
        first = live - 1 + tl.sum(tl.where(every < block, cut - 1, 0), 0)
        own = tl.sum(tl.where(every == block, cut, 0), 0)
        extra = tl.sum(tl.where(every == block, spans - cut, 0), 0)
        tl.store(extents + 2 * block, first)
        tl.store(extents + 2 * block + 1, first + own)
        for start in range(0, own, BLOCKS):
            piece = start + every
            record = pieces + 3 * tl.where(piece == 0, block, first + piece)
            tl.store(record, block, piece < own)
            tl.store(record + 1, tl.where(piece == 0, 0, piece + extra), piece < own)
            tl.store(record + 2, piece + extra + 1, piece < own)


@kernel()
def _rescaled(peak: Value, mass: Value, next_peak: Value, next_mass: Value) -> tuple[Value, ...]:
    """The peak and the mass of two results together, and the factor of each one's value."""
    top = tl.maximum(peak, next_peak)
    old, new = tl.exp2(peak - top), tl.exp2(next_peak - top)
    return top, mass * old + next_mass * new, old, new


@kernel()
def _fold(
    peak: Value, mass: Value, value: Value, next_peak: Value, next_mass: Value, next_value: Value
) -> tuple[Value, Value, Value]:
    peak, mass, old, new = _rescaled(peak, mass, next_peak, next_mass)
    return peak, mass, value * old[:, None] + next_value * new[:, None]


@kernel()
def _fold_stored(
    rows: Value,
    later: Value,
    live: Value,
    old: Value,
    new: Value,
    value: Value,
    FIRST: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """Folds `value` into these rows from dimension FIRST on. A large tile goes by halves, for registers."""
    WIDE: tl.constexpr = value.shape[1]
    if value.numel > _MOST_FOLDED:
        early, late = tl.split(tl.permute(tl.reshape(value, [value.shape[0], 2, WIDE // 2]), 0, 2, 1))
        _fold_stored(rows, later, live, old, new, early, FIRST, SIZE)
        _fold_stored(rows, later, live, old, new, late, FIRST + WIDE // 2, SIZE)
    else:
        lane = FIRST + tl.arange(0, WIDE)[None, :]
        so_far = tl.load(rows[:, None] + lane, later[:, None] & (lane < SIZE), 0.0)
        folded = so_far * old[:, None] + value * new[:, None]
        tl.debug_barrier()  # several threads may read a number, and one writes it
        tl.store(rows[:, None] + lane, folded, live[:, None] & (lane < SIZE))


@kernel()
def _place(block: Value, head: Value, query: Value, kv_heads: Value, group: Value) -> Value:
    """Which of the heads of q, or of the result, each is."""
    row = (tl.load(block + 8) + query // group).to(tl.int64)
    return (row * kv_heads + head) * group + query % group


@kernel()
def _queries(span: Value, QUERIES: tl.constexpr) -> Value:
    """0 to QUERIES. They seem to depend on `span`, or all that follows from them would wait in registers."""
    return tl.arange(0, QUERIES) + tl.minimum(span, 0)


@kernel()
def narrowed(first_part: Value, inside: Value, PARTS: tl.constexpr) -> tuple[list[Value], Value]:
    """The queries' parts in f16, and each query's size. It is divided by that, so that any query fits."""
    WIDE: tl.constexpr = inside.shape[1]
    size = tl.full([inside.shape[0], 1], 1e-30, tl.float32)
    for i in tl.static_range(PARTS):
        size = tl.maximum(size, tl.max(tl.abs(tl.load(first_part + i * WIDE, inside, 0.0)), 1)[:, None])
    parts = []
    for i in tl.static_range(PARTS):
        parts += [(tl.load(first_part + i * WIDE, inside, 0.0) / size).to(tl.float16)]
    return parts, size


@kernel("layer", "prefix", "kv_heads", "group", "repeats", "heads_outermost")
def attend(
    peaks: Value,
    masses: Value,
    values: Value,
    q: Value,
    pages: Value,
    visits: Value,
    blocks: Value,
    firsts: Value,
    ends: Value,
    shared_ends: Value,
    pieces: Value,
    total: Value,
    count: Value,
    layer: Value,
    scale: Value,
    prefix: Value,
    kv_heads: Value,
    group: Value,
    repeats: Value,
    heads_outermost: Value,
    QUERIES: tl.constexpr,
    SPAN: tl.constexpr,
    DENSE: tl.constexpr,
    KEY_BITS: tl.constexpr,
    VALUE_BITS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Leaves a partial result for each piece and KV head. Scores are in powers of two.

    A head is taken in parts of WIDE dimensions, so that a wide one fits registers and shared memory.
    """
    lead(OVERLAP)
    PARTS: tl.constexpr = (SIZE + WIDE - 1) // WIDE
    listed = tl.where(tl.load(count) > 0, tl.load(total), 0)
    lane, offset = tl.arange(0, WIDE)[None, :], tl.arange(0, PAGE)[None, :]
    for item in range(tl.program_id(0), listed * kv_heads, tl.num_programs(0)):
        piece = tl.where(heads_outermost != 0, item % listed, item // kv_heads)
        head = tl.where(heads_outermost != 0, item // listed, item % kv_heads)
        block = blocks + tl.load(pieces + 3 * piece) * BLOCK
        first_span = tl.load(pieces + 3 * piece + 1)
        early, gap, early_spans, span_gap, _ = _reach(block, True, prefix, SPAN)
        query = _queries(first_span, QUERIES)
        row, live = tl.load(block) + query // group, query < tl.load(block + 1) * group
        first_seen, end = tl.load(firsts + row, live, 0), tl.load(ends + row, live, 0)
        shared_end = tl.load(shared_ends + row, live, 0)

        inside = live[:, None] & (lane < SIZE)
        queries = q + _place(block, head, query, kv_heads, group)[:, None] * SIZE + lane
        follow(OVERLAP)
        narrow, size = narrowed(queries, inside, PARTS)
        factor, stored = size * scale, head // repeats

        for listed_span in range(first_span, tl.load(pieces + 3 * piece + 2)):
            start = (listed_span + tl.where(listed_span < early_spans, 0, span_gap)) * SPAN
            stop = tl.minimum(start + SPAN, tl.load(block + 3) // PAGE + 1)
            first_live = start - tl.minimum(tl.maximum(start - early, 0), gap)
            shared = stop - tl.minimum(tl.maximum(stop - early, 0), gap) - first_live
            private = tl.where(stop > tl.load(block + 7), tl.load(block + 6), 0)
            first_shared, first_private = tl.load(block + 4), tl.load(block + 5)
            peak = tl.full([QUERIES], UNSEEN, tl.float32)
            mass = tl.full([QUERIES], 0.0, tl.float32)
            value = [tl.full([QUERIES, WIDE], 0.0, tl.float32)] * PARTS
            for step in range(shared + private):
                common = first_shared + first_live + step + tl.where(first_live + step < early, 0, gap)
                visit = visits + 3 * tl.where(step < shared, common, first_private + step - shared)
                page, tile, owner = pages + tl.load(visit) * ENTRY, tl.load(visit + 1), tl.load(visit + 2)
                scores = tl.full([QUERIES, PAGE], 0.0, tl.float32)
                for i in tl.static_range(PARTS):
                    keys = read_tile(page, layer, stored, i * WIDE, KEY_BITS, SIZE, WIDE, DENSE)
                    scores = product(narrow[i], tl.trans(keys), scores)
                scores *= factor
                if VALUE_BITS == 0:
                    scores = tl.where(spoilt_latents(page, layer, stored), float("nan"), scores)

                own = (row == owner) & (tile >= start) & (tile < stop)
                bound = tl.where(owner < 0, shared_end, tl.where(own, end, 0))
                # With a prefix, a window starts at a tile. So a row sees one run of any tile's positions.
                before = when(prefix > 0, tile * PAGE < first_seen)
                low, high = (
                    tl.where(before, 0, first_seen),
                    tl.where(before, tl.minimum(bound, prefix), bound),
                )
                length = tl.maximum(high - low, 0).to(tl.uint32)[:, None]
                seen = ((tile * PAGE - low)[:, None] + offset).to(tl.uint32) < length
                scores = tl.where(seen, scores, float("-inf"))
                top = tl.maximum(peak, tl.max(scores, 1))
                shares = tl.exp2(scores - top[:, None]).to(tl.float16)
                # An f16 of at most 1 is a whole number of 2⁻²⁴, so this sum is exact in any order.
                whole = tl.sum((shares.to(tl.float32) * _TO_BITS).to(tl.int32, bitcast=True), 1)
                kept = tl.exp2(peak - top)
                mass = mass * kept + whole.to(tl.float32) * (1 / 16777216.0)
                added = []
                for i in tl.static_range(PARTS):
                    if VALUE_BITS == 0:
                        held = read_tile(page, layer, stored, i * WIDE, KEY_BITS, SIZE, WIDE, DENSE)
                    else:
                        held = read_tile(page + PLANE, layer, stored, i * WIDE, VALUE_BITS, SIZE, WIDE, DENSE)
                    added += [product(shares, held, value[i] * kept[:, None])]
                value, peak = added, top

            query = _queries(listed_span, QUERIES)
            slot, live = (piece * kv_heads + head) * QUERIES + query, query < tl.load(block + 1) * group
            later = when(listed_span > first_span, live)
            old_peak, old_mass = tl.load(peaks + slot, later, UNSEEN), tl.load(masses + slot, later, 0.0)
            new_peak, new_mass, old, new = _rescaled(old_peak, old_mass, peak, mass)
            for i in tl.static_range(PARTS):
                _fold_stored(values + slot * SIZE, later, live, old, new, value[i], i * WIDE, SIZE)
            tl.store(peaks + slot, new_peak, live)
            tl.store(masses + slot, new_mass, live)
            tl.debug_barrier()
    if tl.program_id(0) == 0:  # idle workers leave at once, but the kernel must not end before the last
        follow(OVERLAP)


@kernel("kv_heads", "group")
def fix_up(
    out: Value,
    staged: Value,
    sinks: Value,
    peaks: Value,
    masses: Value,
    values: Value,
    blocks: Value,
    extents: Value,
    count: Value,
    kv_heads: Value,
    group: Value,
    QUERIES: tl.constexpr,
    TAKEN: tl.constexpr,
    SIZE: tl.constexpr,
    WIDE: tl.constexpr,
    LEVELS: tl.constexpr,
    STAGED_SPAN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The grid is (blocks, queries): a program takes TAKEN of the queries of all a block's output tiles.

    `sinks` may be None. They fold in last, since a piece that starts the text may hold any count of spans.
    The result is also `staged` for a matmul, unless that is None.
    """
    lead(OVERLAP)
    item, lane = tl.program_id(1) * TAKEN + tl.arange(0, TAKEN), tl.arange(0, WIDE)[None, :]
    head, query = item // QUERIES, item % QUERIES
    for block in range(tl.program_id(0), tl.load(count), tl.num_programs(0)):
        live = (head < kv_heads) & (query // group < tl.load(blocks + block * BLOCK + 1))
        inside = live[:, None] & (lane < SIZE)
        peak = tl.full([TAKEN], UNSEEN, tl.float32)
        mass = tl.full([TAKEN], 0.0, tl.float32)
        value = tl.full([TAKEN, WIDE], 0.0, tl.float32)
        first, end = tl.load(extents + 2 * block), tl.load(extents + 2 * block + 1)
        at = _place(blocks + block * BLOCK, head, query, kv_heads, group)[:, None] * SIZE + lane
        follow(OVERLAP)
        for piece in tl.range(first, end, num_stages=8):
            slot = tl.where(piece == first, block, piece) * kv_heads * QUERIES + item
            more = tl.load(values + slot[:, None] * SIZE + lane, inside, 0.0)
            peak, mass, value = _fold(
                peak,
                mass,
                value,
                tl.load(peaks + slot, live, UNSEEN),
                tl.load(masses + slot, live, 1.0),
                more,
            )
        if sinks is not None:
            sink = tl.load(sinks + head * group + query % group, live, 0.0) * LOG2_E
            peak, mass, value = _fold(peak, mass, value, sink, 1.0, tl.full([TAKEN, WIDE], 0.0, tl.float32))
        result = turned(value / mass[:, None], LEVELS)
        tl.store(out + at, result, inside)
        if staged is not None:
            JOINED: tl.constexpr = max(STAGED_SPAN // SIZE, 1)  # neighbouring heads that share a step
            leader = tl.program_id(1) * TAKEN + tl.arange(0, TAKEN // JOINED)[:, None] * JOINED
            row = leader % QUERIES // group
            column = (leader // QUERIES * group + leader % QUERIES % group) * SIZE
            held = (leader // QUERIES < kv_heads) & (row < tl.load(blocks + block * BLOCK + 1))
            lines = tl.reshape(result, [TAKEN // JOINED, JOINED * WIDE])
            row, width = row + tl.load(blocks + block * BLOCK + 8), kv_heads * group * SIZE
            put_staged(staged, lines, row, column, tl.where(held, JOINED * SIZE, 0), width, STAGED_SPAN)
    follow(OVERLAP)
