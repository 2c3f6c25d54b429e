"""The one sampler: the masks of a grammar and of banned strings, the chain, then the keyed draw."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.errors import ForerunError, GrammarError
from forerun.plan.batch import Logits
from forerun.sampling.bans import BannedStrings, Openings
from forerun.sampling.candidates import Candidates, Ids, Values
from forerun.sampling.chain import SamplerChain
from forerun.sampling.constraint import Constraint
from forerun.sampling.dry import Guesses
from forerun.sampling.noise import first_key, next_key
from forerun.sampling.params import SamplingParams
from forerun.sampling.truncation import top_k

_HOPELESS = 12.0  # a token from which DRY takes this much is seldom drawn, however sure the model is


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
        bans: BannedStrings | None = None,
        spell: Callable[[int], bytes] = lambda token: b"",
    ) -> None:
        self.params = params
        self.constraint = constraint
        self.key = first_key(params.seed or 0, prompt, choice)
        self._chain = SamplerChain(params, prompt, vocabulary, spell)
        self.greedy, self.scale = self._chain.greedy, self._chain.scale
        self._bans = bans
        self._openings: Openings = ()
        self._drawn_from: Survivors | None = None  # for Mirostat, until the token is observed
        self._prefilter = prefilter
        self._listed = min(params.logprobs or 0, vocabulary)

    def observe(self, token: int) -> None:
        self.key = next_key(self.key, token)
        self._chain.observe(token)
        if self._chain.mirostat and self._drawn_from:
            self._chain.mirostat.observe(self._kept_logprob(self._drawn_from, token, 0).logprob)
            self._drawn_from = None
        if self._bans:
            self._openings = self._bans.after(self._openings, token)
        if self.constraint:
            self.constraint.observe(token)

    def draw(self, logits: Logits, row: int) -> int:
        check_finite(logits, row)
        chain, candidates = self._chain, None
        if self._prefilter and not chain.cuts:
            # With no cut, a mask changes no token's score. So the draw without it stands, if it is allowed.
            if self.greedy and not chain.edits:
                token = int(logits.top_ids.item(row, 0))
            else:
                candidates = self._edited(logits, row)
                token = self._best(candidates)
            if self._surely_allows(token):
                return token
        ids, values = self._survivors(candidates or self._edited(logits, row))
        return _native.gumbel_argmax(values, ids, self.scale, self.key)

    def survivors(self, logits: Logits, row: int) -> Survivors:
        return self._survivors(self._edited(logits, row))

    def shortlist(self, ids: Ids, values: Values, guesses: Guesses = ()) -> tuple[Ids, Values]:
        """A drafter's best few as this sampler would leave them after the guesses, were they the whole row.

        A greedy sampler leaves more than one, since a drafter's second choice may be the target's first.
        """
        if (mask := self._unbanned(guesses)) is not None:
            ids, values = ids[mask[ids]], values[mask[ids]]
        candidates = Candidates(ids, values)
        for stage in (*self._chain.edits, *self._chain.cuts):
            if len(candidates.ids):
                stage(candidates, self.key, guesses)
        return candidates.ids, candidates.values

    def plausible(self, guesses: Guesses, tokens: list[int]) -> list[bool] | None:
        """Whether each token is worth guessing after these guesses; None if nothing speaks against any."""
        kept = self.constraint.permitted(guesses, tokens) if self.constraint else None
        mask = self._unbanned(guesses)
        penalties = self._chain.dry.penalties(guesses) if self._chain.dry else {}
        if mask is None and not penalties:
            return kept
        return [
            allowed and (mask is None or bool(mask[token])) and penalties.get(token, 0) < _HOPELESS
            for token, allowed in zip(tokens, kept or [True] * len(tokens), strict=True)
        ]

    def logprob(self, logits: Logits, row: int, token: int) -> TokenLogprob:
        """For the token just drawn from this row, before it is observed."""
        if not self.params.post_sampling_probs:
            return self.raw_logprob(logits, row, token, self._listed)
        return self._kept_logprob(self.survivors(logits, row), token, self._listed)

    def raw_logprob(self, logits: Logits, row: int, token: int, count: int) -> TokenLogprob:
        """Under the model's whole row, with its `count` likeliest tokens."""
        check_finite(logits, row)
        ids, values = logits.top_ids[row], logits.top_values[row]
        if count > len(ids) or not self._prefilter:
            ids, values = _native.top_k(logits.whole[row], count)
        log_sum, listed = logits.log_sums.item(row), ids.tolist()
        value = values.item(listed.index(token)) if token in listed else logits.whole.item(row, token)
        return TokenLogprob(token, value - log_sum, _top(ids[:count], values[:count], 1.0, log_sum))

    def _kept_logprob(self, survivors: Survivors, token: int, count: int) -> TokenLogprob:
        ids, values = survivors
        log_sum = _native.log_sum_exp(values, self.scale)
        value = values.item(token if ids is None else int(np.argmax(ids == token)))
        if ids is None:
            ids, values = _native.top_k(values, count)
        top = _top(ids[:count], values[:count], self.scale, log_sum)
        return TokenLogprob(token, value * self.scale - log_sum, top)

    def _edited(self, logits: Logits, row: int) -> Candidates:
        candidates = Candidates.of_row(logits, row, self._prefilter)
        for stage in self._chain.edits:
            stage(candidates, self.key, None)
        return candidates

    def _best(self, candidates: Candidates) -> int:
        if not self.greedy:
            return _native.gumbel_argmax(candidates.all_values(), None, self.scale, self.key)
        next(candidates.heads(1))
        return int(candidates.ids[0])

    def _survivors(self, candidates: Candidates) -> Survivors:
        """From the candidates that the chain's leading edits left."""
        if (mask := self._mask()) is not None:
            candidates.remove(lambda row: self._masked(row, mask), mask[candidates.ids])
        for stage in self._chain.cuts:
            stage(candidates, self.key, None)
        if self.greedy:
            top_k(candidates, 1)
        survivors = Survivors(None if candidates.whole else candidates.ids, candidates.all_values())
        self._drawn_from = survivors if self._chain.mirostat else None
        return survivors

    def _unbanned(self, guesses: Guesses = ()) -> NDArray[np.bool_] | None:
        return self._bans.mask(reduce(self._bans.after, guesses, self._openings)) if self._bans else None

    def _surely_allows(self, token: int) -> bool:
        if (mask := self._unbanned()) is not None and not mask[token]:
            return False
        return self.constraint is None or self.constraint.surely_allows(token)

    def _mask(self) -> NDArray[np.bool_] | None:
        grammar, unbanned = self.constraint.mask() if self.constraint else None, self._unbanned()
        return unbanned if grammar is None else grammar if unbanned is None else grammar & unbanned

    def _masked(self, row: Values, mask: NDArray[np.bool_]) -> Values:
        row = np.where(mask, row, np.float32(-np.inf))
        if row.max() > -np.inf:
            return row
        if self._bans:
            raise GrammarError(
                "banned_strings bans every token that the grammar and logit_bias allow here; loosen one"
            )
        raise GrammarError(
            "the grammar allows no token here that the model has and logit_bias leaves; loosen one"
        )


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
