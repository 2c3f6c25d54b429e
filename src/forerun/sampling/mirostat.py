"""Mirostat (Basu et al., 2021): truncates so that the text's surprise stays near a target."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.sampling.candidates import Candidates, total
from forerun.sampling.params import SamplingParams
from forerun.sampling.truncation import top_k, within

_LN2 = _native.log(2)
_FITTED = 100  # the best tokens, to which version 1 fits Zipf's law


class Mirostat:
    """Only a committed token moves its limit, so no guess can."""

    def __init__(self, params: SamplingParams, vocabulary: int) -> None:
        self._params, self._vocabulary = params, vocabulary
        self._limit = 2 * params.mirostat_tau  # the paper's mu, in bits

    def observe(self, logprob: float) -> None:
        """Of the committed token, among those that were kept."""
        self._limit -= self._params.mirostat_eta * (-logprob / _LN2 - self._params.mirostat_tau)

    def truncate(self, candidates: Candidates) -> None:
        if self._params.mirostat == 2:
            next(candidates.heads())
            least_surprise = _native.log(candidates.mass())
            within(candidates, (self._limit * _LN2 - least_surprise) / candidates.scale)
        elif (k := self._zipf_count(candidates)) < self._vocabulary:
            top_k(candidates, max(int(k), 1))

    def _zipf_count(self, candidates: Candidates) -> float:
        """How many tokens give that surprise, if their probabilities fall as those of the best do."""
        next(candidates.heads(_FITTED))
        best = candidates.values[:_FITTED].astype(np.float64)
        best = best[best > -np.inf]
        if len(best) < 2:
            return 1
        steps = _rank_steps()[: len(best) - 1]
        slope = total(steps * (best[:-1] - best[1:])) * candidates.scale / total(steps * steps)
        if not slope:
            return self._vocabulary
        log_size = _native.log(self._vocabulary)
        share = 1 - _native.exp((1 - slope) * log_size)
        ratio = (slope - 1) / share if share else 1 / log_size
        return _native.exp((_native.log(ratio) + self._limit * _LN2) / slope)


@cache
def _rank_steps() -> NDArray[np.float64]:
    return np.array([_native.log((rank + 1) / rank) for rank in range(1, _FITTED)])
