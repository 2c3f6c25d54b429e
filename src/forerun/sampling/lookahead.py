"""A second matcher, which follows guesses and comes back. If it fails, drafting only loses its hints."""

from typing import TYPE_CHECKING

from forerun.cache.table import shared_length

if TYPE_CHECKING:
    from llguidance import LLMatcher


class GrammarLookahead:
    def __init__(self, parser: "LLMatcher", vocabulary: int) -> None:
        self._matcher = parser.deep_copy()
        self._vocabulary = vocabulary  # a draft model may be padded further
        self._behind: list[int] = []  # tokens of the answer that the matcher has yet to take for good
        self._guesses: list[int] = []  # those that it has taken, and may have to give back

    def go(self, news: list[int], guesses: list[int]) -> bool:
        """Past the answer's new tokens and these guesses. False if the grammar does not lead there."""
        self._behind += news
        wanted = self._behind + guesses
        kept = shared_length(self._guesses, wanted)
        if kept < len(self._guesses):
            self._matcher.rollback(len(self._guesses) - kept)
        taken = kept + self._matcher.try_consume_tokens(wanted[kept:])
        settled = min(len(self._behind), taken)
        del self._behind[:settled]
        self._guesses = wanted[settled:taken]
        return taken == len(wanted) and not self._matcher.is_error()

    def forced(self) -> list[int]:
        return [] if self._matcher.is_stopped() else self._matcher.compute_ff_tokens()

    def allows(self, tokens: list[int | None]) -> list[bool]:
        """None stands for the end. A complete grammar takes nothing: it ends the text with no end token."""
        matcher, vocabulary = self._matcher, self._vocabulary
        if matcher.is_stopped():
            return [False] * len(tokens)
        return [
            matcher.is_accepting() if x is None else x < vocabulary and bool(matcher.validate_tokens([x]))
            for x in tokens
        ]
