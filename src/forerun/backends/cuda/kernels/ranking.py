"""A row's top k and its log-sum-exp. The best k logits lie in the k chunks with the best peaks.

A key's rank is the count of greater keys, so no program waits for another, and nothing is sorted.
"""

import triton.language as tl
from triton.language import tensor as Value

from forerun.backends.cuda.kernels.shared import begin, kernel, ranked

CHUNK = tl.constexpr(64)
LEAST = tl.constexpr(-(1 << 63))


@kernel("chunks")
def summarize(
    keys: Value,
    peaks: Value,
    masses: Value,
    logits: Value,
    count: Value,
    width: Value,
    chunks: Value,
    TAKEN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes TAKEN chunks, of all the rows as one list."""
    begin(OVERLAP)
    item = tl.program_id(0) * TAKEN + tl.arange(0, TAKEN)
    live = item < tl.load(count) * chunks
    token = (item % chunks)[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    inside = live[:, None] & (token < width)
    values = tl.load(logits + (item // chunks).to(tl.int64)[:, None] * width + token, inside, float("-inf"))
    peak = tl.maximum(tl.max(values, 1), -3e38)
    tl.store(keys + item, tl.max(tl.where(inside, ranked(values, token), LEAST), 1), live)
    tl.store(peaks + item, peak, live)
    tl.store(masses + item, tl.sum(tl.exp(values - peak[:, None]), 1), live)


@kernel("chunks", "k")
def best_chunks(
    best: Value,
    log_sums: Value,
    keys: Value,
    peaks: Value,
    masses: Value,
    count: Value,
    chunks: Value,
    k: Value,
    MINE: tl.constexpr,
    OTHERS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The grid is (chunks, rows). A row's first program also adds up its masses."""
    begin(OVERLAP)
    mine, lane = tl.program_id(0) * MINE + tl.arange(0, MINE), tl.arange(0, OTHERS)
    for row in range(tl.program_id(1), tl.load(count), tl.num_programs(1)):
        own = tl.load(keys + row * chunks + mine, mine < chunks, 0)
        above = tl.full([MINE, OTHERS], 0, tl.int32)
        top = tl.full([OTHERS], -3e38, tl.float32)
        for start in range(0, chunks, OTHERS):
            at, inside = row * chunks + start + lane, start + lane < chunks
            above += (tl.load(keys + at, inside, LEAST)[None, :] > own[:, None]).to(tl.int32)
            top = tl.maximum(top, tl.load(peaks + at, inside, -3e38))
        rank = tl.sum(above, 1)
        tl.store(best + row * k + rank, mine, (mine < chunks) & (rank < k))
        if tl.program_id(0) == 0:
            peak, total = tl.max(top, 0), tl.full([OTHERS], 0.0, tl.float64)
            for start in range(0, chunks, OTHERS):
                at, inside = row * chunks + start + lane, start + lane < chunks
                share = tl.exp(tl.load(peaks + at, inside, -3e38) - peak)
                total += (tl.load(masses + at, inside, 0.0) * share).to(tl.float64)
            tl.store(log_sums + row, peak.to(tl.float64) + tl.log(tl.sum(total, 0)))


@kernel()
def _candidates(best: Value, logits: Value, place: Value, listed: Value, width: Value) -> tuple[Value, ...]:
    token = tl.load(best + place // CHUNK, place < listed, 0) * CHUNK + place % CHUNK
    inside = (place < listed) & (token < width)
    values = tl.load(logits + token, inside, 0.0)
    return token, values, tl.where(inside, ranked(values, token), LEAST)


@kernel("listed", "k")
def best_tokens(
    ids: Value,
    values: Value,
    best: Value,
    logits: Value,
    count: Value,
    width: Value,
    listed: Value,
    k: Value,
    MINE: tl.constexpr,
    OTHERS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The grid is (candidates, rows). The `listed` candidates are the tokens of the best chunks."""
    begin(OVERLAP)
    mine, lane = tl.program_id(0) * MINE + tl.arange(0, MINE), tl.arange(0, OTHERS)
    for row in range(tl.program_id(1), tl.load(count), tl.num_programs(1)):
        chosen, whole = best + row * k, logits + tl.cast(row, tl.int64) * width
        token, value, own = _candidates(chosen, whole, mine, listed, width)
        above = tl.full([MINE, OTHERS], 0, tl.int32)
        for start in range(0, listed, OTHERS):
            _, _, others = _candidates(chosen, whole, start + lane, listed, width)
            above += (others[None, :] > own[:, None]).to(tl.int32)
        rank = tl.sum(above, 1)
        tl.store(ids + row * k + rank, token, rank < k)
        tl.store(values + row * k + rank, value, rank < k)
