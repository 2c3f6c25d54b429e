"""Multi-step speculative sampling (Miao et al., "SpecInfer", 2023, Algorithm 2).

It keeps the target's distribution, not its text. That holds only if every guess is a true sample from the
distribution that it is tested against, and stays in the tree whatever its value.
"""

from bisect import bisect
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.plan.batch import Logits
from forerun.sampling.noise import Stream, uniforms
from forerun.sampling.sampler import Sampler, check_finite
from forerun.speculate.tree import Proposal, SampledGuess


def sample_trials(proposal: Proposal, key: int, count: int) -> list[SampledGuess]:
    """Independent samples, with replacement: two that agree share a row, but each is tested."""
    running = list(accumulate(proposal.chances))
    chances = {token: chance / running[-1] for token, chance in zip(*proposal, strict=True)}
    luck = uniforms(key, Stream.DRAFT)
    picks = (bisect(running, next(luck) * running[-1], hi=len(running) - 1) for _ in range(count))
    return [SampledGuess(proposal.tokens[pick], chances) for pick in picks]


def draw_by_trials(sampler: Sampler, logits: Logits, row: int, trials: list[SampledGuess]) -> int:
    check_finite(logits, row)
    ids, values = sampler.survivors(logits, row)
    target = np.zeros(logits.whole.shape[1])
    target[slice(None) if ids is None else ids] = _native.odds(values, sampler.scale)
    luck = uniforms(sampler.key, Stream.TEST)
    for token, chances in sorted(trials, key=lambda _: next(luck)):
        target /= target.cumsum()[-1]
        if next(luck) * chances[token] < target[token]:
            return token
        target = _residual(target, chances)
    running = target.cumsum()
    return int(running.searchsorted(next(luck) * running[-1]))


def _residual(target: NDArray[np.float64], draft: dict[int, float]) -> NDArray[np.float64]:
    """What the target has left once the draft has had its share."""
    left = target.copy()
    left[list(draft)] = np.maximum(target[list(draft)] - list(draft.values()), 0)
    return left if left.any() else target  # nothing is left only if rounding alone made the rejection
