"""A second matcher, which follows guesses and comes back. If it fails, drafting only loses its hints."""

from typing import TYPE_CHECKING

from forerun.cache.prefix import shared_length

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Scout:
    def __init__(self, grammar: "LLMatcher", answer: list[int]) -> None:
        self._matcher = grammar.deep_copy()
        self._answer = answer  # the sequence's own list, which grows
        self._settled = 0  # tokens of it that the matcher has taken
        self._guesses: list[int] = []  # and those that it has taken after them

    def go(self, guesses: list[int]) -> bool:
        """To the end of the answer and these guesses. False if the grammar does not lead there."""
        wanted = self._answer[self._settled :] + guesses
        kept = shared_length(self._guesses, wanted)
        if kept < len(self._guesses):
            self._matcher.rollback(len(self._guesses) - kept)
        taken = kept + self._matcher.try_consume_tokens(wanted[kept:])
        settled = min(len(self._answer) - self._settled, taken)
        self._settled += settled
        self._guesses = wanted[settled:taken]
        return taken == len(wanted) and not self._matcher.is_error()

    def forced(self) -> list[int]:
        return [] if self._matcher.is_stopped() else self._matcher.compute_ff_tokens()

    def allows(self, token: int) -> bool:
        return not self._matcher.is_stopped() and bool(self._matcher.validate_tokens([token]))

    def may_end(self) -> bool:
        """A complete grammar ends the text with no end token."""
        return not self._matcher.is_stopped() and self._matcher.is_accepting()
