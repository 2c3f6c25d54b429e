"""Which tokens one sequence may draw next, under its grammar and its block of thinking."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from time import thread_time
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from forerun.errors import GrammarError
from forerun.sampling.grammar import explain
from forerun.sampling.scout import Scout
from forerun.sampling.thinking import ANSWER, Phase, Place, Tags

if TYPE_CHECKING:
    from llguidance import LLMatcher

_SLOWEST = 0.5  # seconds of CPU for one mask. llguidance's own limits come far sooner, wherever they apply


@dataclass(frozen=True)
class Rules:
    """What a request's choices share."""

    grammar: "LLMatcher | None"  # at its start, and never moved
    tags: Tags | None
    ends: Collection[int]  # special tokens that end the text, and so must wait until the grammar can
    vocabulary: int


class Constraint:
    """Only committed tokens move its matcher, so no guess can change a mask, or whether a limit is met."""

    def __init__(self, rules: Rules) -> None:
        self.thinking_tokens = 0
        self._rules, self._tags, self._ends = rules, rules.tags, list(rules.ends)
        self._place = rules.tags.start if rules.tags else ANSWER
        self._mask: NDArray[np.bool_] | None = None
        self._observed = 0
        self._matcher: LLMatcher | None = None
        self._restart()

    def mask(self) -> NDArray[np.bool_] | None:
        """None allows every token."""
        if self._mask is None:
            self._mask = self._compute()
        return self._mask

    def observe(self, token: int) -> None:
        before = self._place
        self._place, self._mask = self._after(before, token), None
        self._observed += 1
        if Phase.INSIDE in (before.phase, self._place.phase):
            self.thinking_tokens = self._observed
            if before.phase is Phase.START:
                self._restart()  # the opening tag's first tokens may have passed for an answer
        elif self._matcher and self._place.phase is not Phase.GAP and token not in self._ends:
            if self._place.phase is Phase.START and not self._matcher.validate_tokens([token]):
                self._matcher = None  # it can only be the opening tag
                return
            self._matcher.consume_token(token)
            self._check(self._matcher)
            self._answer.append(token)

    @property
    def complete(self) -> bool:
        """Whether the grammar is satisfied, and can take no more."""
        if self._place.phase is Phase.INSIDE or not (self._matcher and self._matcher.is_accepting()):
            return False
        if self._matcher.is_stopped():
            return True
        mask = self.mask()
        assert mask is not None
        return bool(np.count_nonzero(mask) == np.count_nonzero(mask[self._ends]))

    def forced(self, guesses: Sequence[int]) -> list[int]:
        """Tokens that must come after these guesses."""
        place, scout = self._look(guesses)
        if self._tags and (token := self._tags.forced(place)) is not None:
            return [token]
        return scout.forced() if scout else []

    def permitted(self, guesses: Sequence[int], tokens: list[int]) -> list[bool] | None:
        """Whether each token may come after these guesses; None if that is not cheap to see."""
        place, scout = self._look(guesses)
        if self._tags and (forced := self._tags.forced(place)) is not None:
            return [token == forced for token in tokens]
        if scout is None:
            return None
        size = self._rules.vocabulary  # a draft model may be padded further
        return [scout.may_end() if x in self._ends else x < size and scout.allows(x) for x in tokens]

    def _restart(self) -> None:
        grammar = self._rules.grammar
        self._matcher = grammar.deep_copy() if grammar else None
        self._answer: list[int] = []  # the tokens that the matcher has taken
        self._scout = Scout(grammar, self._answer) if grammar else None

    def _after(self, place: Place, token: int) -> Place:
        return self._tags.after(place, token) if self._tags else place

    def _look(self, guesses: Sequence[int]) -> tuple[Place, Scout | None]:
        """Where the guesses lead; and the scout, moved there, if the grammar alone rules in that place."""
        place = self._place
        answer: list[int] = []
        for token in guesses:
            place = self._after(place, token)
            if place.phase in (Phase.START, Phase.ANSWER):
                answer.append(token)
        ruled = self._scout and place.phase is not Phase.INSIDE
        if not ruled or (self._tags and self._tags.besides(place)):
            return place, None
        return place, self._scout if self._scout and self._scout.go(answer) else None

    def _compute(self) -> NDArray[np.bool_] | None:
        tags, place, size = self._tags, self._place, self._rules.vocabulary
        if tags and (forced := tags.forced(place)) is not None:
            mask = np.zeros(size, np.bool_)
            mask[forced] = True
            return mask
        if self._rules.grammar is None:
            return None
        if tags and place.phase is Phase.INSIDE:
            mask = np.ones(size, np.bool_)
            mask[self._ends + tags.overruns(place)] = False
            return mask
        mask = self._allowed(self._matcher) if self._matcher else np.zeros(size, np.bool_)
        if tags:
            mask[tags.besides(place)] = True
        return mask

    def _allowed(self, matcher: "LLMatcher") -> NDArray[np.bool_]:
        started = thread_time()
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        self._check(matcher)
        if thread_time() - started > _SLOWEST:
            raise GrammarError(f"the grammar took over {_SLOWEST} s to check one token; simplify it")
        mask = np.unpackbits(bits, count=self._rules.vocabulary, bitorder="little").view(np.bool_)
        if matcher.is_accepting():
            mask[self._ends] = True
        return mask

    def _check(self, matcher: "LLMatcher") -> None:
        if matcher.is_error():
            raise GrammarError(f"the grammar failed after {self._observed} tokens: {explain(matcher)}")
