"""Which tokens one sequence may draw next, under its grammar and its block of thinking.

A sequence follows a copy of the compiled parser, and its guesses a second copy. All copies share one lexer.
When that meets a limit, the request that was using it replays its tokens on a lexer of its own, with no
guesses, and the others on a new shared one. So neither a guess nor a neighbour decides whether a request
fails.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forerun.errors import GrammarError
from forerun.sampling.matcher import Matcher, Session
from forerun.sampling.open_call import OpenCall
from forerun.sampling.thinking import ANSWER, Phase, Place, Tags


@dataclass(frozen=True)
class Rules:
    """What a request's choices share."""

    grammar: Session | None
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
        self._matcher: Matcher | None = None
        self._restart()
        self._open_call = (
            OpenCall(rules.grammar, rules.tags) if rules.grammar and rules.tags and rules.tags.calls else None
        )

    def open(self) -> bool:
        """Comes before the first token. It is asked again until it is true."""
        return self._rules.grammar is None or self._rules.grammar.join(self)

    def close(self) -> None:
        if self._rules.grammar:
            self._rules.grammar.leave(self)

    def mask(self) -> NDArray[np.bool_] | None:
        """None allows every token."""
        if self._mask is None:
            self._mask = self._compute()
        return self._mask

    def surely_allows(self, token: int) -> bool:
        """Whether the mask holds it, where that shows without making the mask."""
        tags, place = self._tags, self._place
        if tags and tags.forced(place) is not None:
            return False
        if self._rules.grammar is None:
            return True
        if tags and place.phase is Phase.INSIDE:
            return token not in self._ends and token not in tags.overruns(place)
        bits = self._matcher.state.bits if self._matcher else b""
        return bool(bits and bits[token >> 3] >> (token & 7) & 1)

    def observe(self, token: int) -> None:
        before = self._place
        self._place, self._mask = self._after(before, token), None
        self._observed += 1
        if Phase.INSIDE in (before.phase, self._place.phase):
            self.thinking_tokens = self._observed
            if before.phase is Phase.START:
                self._restart()  # the opening tag's first tokens may have passed for an answer
            elif self._open_call and self._place.phase is Phase.INSIDE and token not in self._ends:
                self._open_call.observe(int(token))
        elif self._matcher and self._place.phase is not Phase.GAP and token not in self._ends:
            tentative = self._place.phase is Phase.START
            if not self._matcher.advance(int(token), tentative):
                self._matcher = None  # it can only be the opening tag

    @property
    def complete(self) -> bool:
        """Whether the grammar is satisfied, and can take no more."""
        if self._place.phase is Phase.INSIDE or not (self._matcher and self._matcher.state.accepting):
            return False
        if self._matcher.state.stopped:
            return True
        if len(self._ends) < 8 and self._matcher.state.bits.find(0xFF, 0, self._rules.vocabulary // 8) >= 0:
            return False  # it allows eight tokens in a row, as free text does
        mask = self.mask()
        assert mask is not None
        return bool(np.count_nonzero(mask) == np.count_nonzero(mask[self._ends]))

    def forced(self, guesses: Sequence[int]) -> list[int]:
        """Tokens that must come after these guesses."""
        place, answer = self._look(guesses)
        if self._tags and (token := self._tags.forced(place)) is not None:
            return [token]
        return self._matcher.forced(answer) if self._matcher and answer is not None else []

    def permitted(self, guesses: Sequence[int], tokens: list[int]) -> list[bool] | None:
        """Whether each token may come after these guesses; None if that is not cheap to see."""
        place, answer = self._look(guesses)
        if self._tags and (forced := self._tags.forced(place)) is not None:
            return [token == forced for token in tokens]
        if self._matcher is None or answer is None:
            return None
        return self._matcher.permitted(answer, [None if x in self._ends else int(x) for x in tokens])

    def _restart(self) -> None:
        self._matcher = Matcher(self._rules.grammar) if self._rules.grammar else None

    def _after(self, place: Place, token: int) -> Place:
        return self._tags.after(place, token) if self._tags else place

    def _look(self, guesses: Sequence[int]) -> tuple[Place, list[int] | None]:
        """Where the guesses lead; and those that are answer, if the grammar alone rules in that place."""
        place = self._place
        answer: list[int] = []
        for token in guesses:
            place = self._after(place, token)
            if place.phase in (Phase.START, Phase.ANSWER):
                answer.append(int(token))
        shared = place.phase is Phase.INSIDE or (self._matcher and self._tags and self._tags.besides(place))
        return place, None if shared else answer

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
            mask[tags.overruns(place)] = False
            mask[self._ends] = self._open_call is not None and self._open_call.may_end
            return mask
        mask = self._allowed(self._matcher) if self._matcher else np.zeros(size, np.bool_)
        if tags:
            mask[tags.besides(place)] = True
        return mask

    def _allowed(self, matcher: Matcher) -> NDArray[np.bool_]:
        """A failure shows only here, so it never spoils an answer that needs no further token."""
        state = matcher.state
        if state.error:
            raise GrammarError(f"the grammar failed after {self._observed} tokens: {state.error}")
        bits = np.frombuffer(state.bits, np.uint8)
        mask = np.unpackbits(bits, count=self._rules.vocabulary, bitorder="little").view(np.bool_)
        if state.accepting:
            mask[self._ends] = True
        return mask
