"""The samplers that leave tokens out. Each keeps what llama.cpp's sampler of that name keeps.

The exception is the very edge of `top_p` and `typ_p`, where llama.cpp's 32-bit sums may end sooner or later.
"""

import math

import numpy as np

from forerun import _native
from forerun.sampling.candidates import Candidates, Values, total

_LONGEST_LIST = 2048  # more tokens than this are cheaper to leave in their row than to sort


def top_k(candidates: Candidates, k: int) -> None:
    next(candidates.heads(k))
    candidates.cut(slice(k))


def top_p(candidates: Candidates, p: float, min_p: float = 0) -> None:
    """Then min-p, if there is one: the two together are often proved by a head too short for top-p."""
    mass = None
    for last in candidates.heads():
        odds = candidates.odds()
        count = int(np.count_nonzero(odds >= min_p)) if min_p else len(odds)
        if p < 1:
            running = odds.cumsum()
            mass = mass or (candidates.mass() if candidates.whole else running[-1])
            count = min(count, int(running.searchsorted(p * mass)) + 1)
        if last or count < len(odds):
            break
    candidates.cut(slice(count))


def typical(candidates: Candidates, p: float) -> None:
    """Meister et al., "Locally Typical Sampling", 2022.

    A token's surprise is as far from the entropy as its logit is from the mean logit, so no log is needed.
    """
    values = _finite(candidates.all_values())
    odds = _native.odds(values, candidates.scale)
    mass = total(odds)
    mean = total(odds * values) / mass
    for last in candidates.heads():
        distances = candidates.values.astype(np.float64) - mean
        order = np.abs(distances).argsort(kind="stable")
        count = int(candidates.odds()[order].cumsum().searchsorted(p * mass, side="right")) + 1
        kept = np.sort(order[:count])
        if last or (distances[-1] <= 0 and kept[-1] < len(order) - 1):  # all outside the head are further
            break
    candidates.cut(kept)


def deviation(candidates: Candidates) -> float:
    """The logits' standard deviation, for top-n-sigma (Tang et al., 2024)."""
    values = _finite(candidates.all_values()).astype(np.float64)
    values -= total(values) / len(values)
    return math.sqrt(total(values * values) / len(values))  # IEEE 754 fixes a square root's every bit


def within(candidates: Candidates, gap: float) -> None:
    """Keeps the logits that are at most this far under the best."""
    values = candidates.all_values()
    least = np.float32(max(float(values.max()) - max(gap, 0), float(np.finfo(np.float32).min)))
    kept = values >= least
    if (count := int(np.count_nonzero(kept))) <= _LONGEST_LIST:
        top_k(candidates, count)
    else:
        candidates.remove(lambda row: np.where(kept, row, np.float32(-np.inf)), candidates.values >= least)


def exclude_top_choices(candidates: Candidates, threshold: float) -> None:
    """XTC: of the tokens that are at least this likely, only the least likely stays."""
    for last in candidates.heads():
        odds = candidates.odds()
        count = int(np.count_nonzero((odds >= threshold * candidates.mass()) & (candidates.values > -np.inf)))
        if last or count < len(odds):
            break
    if count > 1:
        gone = candidates.ids[: count - 1]

        def without(row: Values) -> Values:
            row = row.copy()
            row[gone] = -np.inf
            return row

        candidates.remove(without, slice(count - 1, None))


def _finite(values: Values) -> Values:
    return values[values > -np.inf] if values.min() == -np.inf else values
