"""The one sampler: grammar, bias, penalties, temperature, top-k, top-p, min-p, then the keyed draw."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.errors import ForerunError, GrammarError
from forerun.plan.batch import Logits
from forerun.sampling.constraint import Constraint
from forerun.sampling.noise import first_key, next_key
from forerun.sampling.params import SamplingParams
from forerun.sampling.penalties import Penalties

_COLDEST = 1e-6  # a lower temperature is greedy


@dataclass(frozen=True)
class TokenLogprob:
    """A generated token's log-probability, and those of the likeliest tokens in its place."""

    token_id: int
    logprob: float
    top: dict[int, float]  # by token id, likeliest first


class Survivors(NamedTuple):
    """The tokens that may be drawn, with their logits after bias and penalties."""

    ids: NDArray[np.int32] | None  # best first; None is the whole vocabulary in order
    values: NDArray[np.float32]


class Sampler:
    """One sequence's sampling state. `params` has been through `complete`."""

    def __init__(
        self,
        params: SamplingParams,
        prompt: list[int],
        vocabulary: int,
        prefilter: bool = True,
        choice: int = 0,
        constraint: Constraint | None = None,
    ) -> None:
        temperature, top_k = params.temperature or 0.0, params.top_k or 0
        self.params = params
        self.constraint = constraint
        self.key = first_key(params.seed or 0, prompt, choice)
        self.greedy = temperature < _COLDEST
        self.scale = 1.0 if self.greedy else 1 / temperature
        self._top_k = 1 if self.greedy else top_k if 0 < top_k < vocabulary else 0
        self._top_p = 1.0 if self.greedy or params.top_p is None else params.top_p
        self._min_p = 0.0 if self.greedy else params.min_p or 0.0
        self._penalties = Penalties(params, prompt, vocabulary) if Penalties.needed(params) else None
        self._prefilter = prefilter
        self._listed = min(params.logprobs or 0, vocabulary)

    def observe(self, token: int) -> None:
        self.key = next_key(self.key, token)
        if self._penalties:
            self._penalties.observe(token)
        if self.constraint:
            self.constraint.observe(token)

    def draw(self, logits: Logits, row: int) -> int:
        check_finite(logits, row)
        token = self._unmasked(logits, row) if self._prefilter else None
        if token is not None and (self.constraint is None or self.constraint.surely_allows(token)):
            return token
        ids, values = self.survivors(logits, row)
        return _native.gumbel_argmax(values, ids, self.scale, self.key)

    def survivors(self, logits: Logits, row: int) -> Survivors:
        if not self._top_k and self._top_p == 1 and not self._min_p:
            return Survivors(None, self._whole(logits, row))
        log_mass = None
        if not self._top_k and self._top_p < 1:
            log_mass = _native.log_sum_exp(self._whole(logits, row), self.scale)
        for ids, values in self._rankings(logits, row):
            if len(ids) >= max(self._top_k, 1):
                count = self._cut(values[: self._top_k or None], log_mass)
                if self._top_k or count < len(ids):
                    break
        return Survivors(ids[:count], values[:count])

    def shortlist(
        self, ids: NDArray[np.int32], values: NDArray[np.float32]
    ) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """A drafter's best few as this sampler would leave them now, were they the whole row."""
        if self._penalties:
            values = self._penalties.apply(values, ids)
            order = np.lexsort((ids, -values))
            ids, values = ids[order], values[order]
        if self.greedy or not (self._top_k or self._top_p < 1 or self._min_p):
            return ids, values  # a greedy drafter's second choice may be the target's first
        count = max(self._cut(values[: self._top_k or None], None), 1)
        return ids[:count], values[:count]

    def logprob(self, logits: Logits, row: int, token: int) -> TokenLogprob:
        """For the token just drawn from this row, before it is observed."""
        if not self.params.post_sampling_probs:
            return self.raw_logprob(logits, row, token, self._listed)
        ids, values = self.survivors(logits, row)
        log_sum = _native.log_sum_exp(values, self.scale)
        value = values.item(token if ids is None else int(np.argmax(ids == token)))
        if ids is None:
            ids, values = _native.top_k(values, self._listed)
        top = _top(ids[: self._listed], values[: self._listed], self.scale, log_sum)
        return TokenLogprob(token, value * self.scale - log_sum, top)

    def raw_logprob(self, logits: Logits, row: int, token: int, count: int) -> TokenLogprob:
        """Under the model's whole row, with its `count` likeliest tokens."""
        check_finite(logits, row)
        ids, values = logits.top_ids[row], logits.top_values[row]
        if count > len(ids) or not self._prefilter:
            ids, values = _native.top_k(logits.whole[row], count)
        log_sum, listed = logits.log_sums.item(row), ids.tolist()
        value = values.item(listed.index(token)) if token in listed else logits.whole.item(row, token)
        return TokenLogprob(token, value - log_sum, _top(ids[:count], values[:count], 1.0, log_sum))

    def _unmasked(self, logits: Logits, row: int) -> int | None:
        """The draw with no mask, if it is the best of scores that no mask changes. Allowed, it stands."""
        if self.greedy:
            return None if self._penalties else int(logits.top_ids.item(row, 0))
        if self._top_k or self._top_p < 1 or self._min_p:
            return None
        return _native.gumbel_argmax(self._penalized(logits, row), None, self.scale, self.key)

    def _penalized(self, logits: Logits, row: int) -> NDArray[np.float32]:
        values: NDArray[np.float32] = logits.whole[row]
        return self._penalties.apply(values, slice(None)) if self._penalties else values

    def _mask(self) -> NDArray[np.bool_] | None:
        return self.constraint.mask() if self.constraint else None

    def _whole(self, logits: Logits, row: int) -> NDArray[np.float32]:
        values = self._penalized(logits, row)
        if (mask := self._mask()) is not None:
            values = np.where(mask, values, np.float32(-np.inf))
            if values.max() == -np.inf:
                raise GrammarError(
                    "the grammar allows no token here that the model has and logit_bias leaves; loosen one"
                )
        return values

    def _rankings(self, logits: Logits, row: int) -> Iterator[tuple[NDArray[np.int32], NDArray[np.float32]]]:
        """Ever longer heads of the processed row, best first. The last is the whole row."""
        ids, values = logits.top_ids[row], logits.top_values[row]
        last = values[-1]
        if (mask := self._mask()) is not None:
            ids, values = ids[mask[ids]], values[mask[ids]]
        if self._prefilter and not self._penalties:
            yield ids, values
        elif self._prefilter and self._penalties and self._penalties.only_lower:
            lowered = self._penalties.apply(values, ids)
            # A candidate that sank to the last one's level may have been passed by a token from outside.
            proven = np.lexsort((ids, -lowered))[: np.count_nonzero(lowered > last)]
            yield ids[proven], lowered[proven]
        whole = self._whole(logits, row)
        count = self._top_k or 256
        while count < len(whole):
            yield _native.top_k(whole, count)
            count *= 8
        yield _native.top_k(whole, len(whole))

    def _cut(self, values: NDArray[np.float32], log_mass: float | None) -> int:
        """How many of these pass top-p and min-p. Without `log_mass`, they hold all the probability."""
        count = len(values)
        if self._top_p == 1 and not self._min_p:
            return count
        odds = _native.odds(values, self.scale)  # against the best
        if self._top_p < 1:
            running = odds.cumsum()  # strictly in order, unlike sum
            mass = running[-1] if log_mass is None else _native.exp(log_mass - values.item(0) * self.scale)
            count = min(count, int(running.searchsorted(self._top_p * mass)) + 1)
        return min(count, int(np.count_nonzero(odds >= self._min_p))) if self._min_p else count


def _top(
    ids: NDArray[np.int32], values: NDArray[np.float32], scale: float, log_sum: float
) -> dict[int, float]:
    best = zip(ids.tolist(), values.tolist(), strict=True)
    return {i: logit * scale - log_sum for i, logit in best if logit > -math.inf}


def check_finite(logits: Logits, row: int) -> None:
    if not math.isfinite(logits.log_sums.item(row)):
        raise ForerunError(
            "the model gave logits that are not finite; its weights are damaged or overflow f16"
        )
