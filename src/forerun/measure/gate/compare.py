"""Where an arm first departs from what was expected."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import zip_longest

from forerun.measure.gate.record import DraftTrace, Token


@dataclass(frozen=True)
class Difference:
    kind: str  # token, length, top ids, log-probability, or drafting
    question: int  # from 1
    token: int | None  # of the answer, from 1; None for the answer as a whole
    expected: str
    found: str

    def __str__(self) -> str:
        where = f"question {self.question}" + (f", token {self.token}" if self.token else "")
        return f"{where}: {self.kind}: {self.found}, expected {self.expected}"


@dataclass(frozen=True)
class Agreement:
    same_tokens: bool
    same_top_ids: bool  # these two are taken only where the text so far is the same
    largest_error: float  # of a log-probability
    first: Difference | None


def compare_answers(
    expected: list[list[Token]], found: list[list[Token]], bound: float, spell: Callable[[int], str]
) -> Agreement:
    differences, largest = [], 0.0
    for question, (theirs, ours) in enumerate(zip(expected, found, strict=True), 1):
        for place, (old, new) in enumerate(zip_longest(theirs, ours), 1):
            if old is None or new is None:
                lengths = f"{len(theirs)} tokens", f"{len(ours)} tokens"
                differences.append(Difference("length", question, place, *lengths))
                break
            if old.id != new.id:
                differences.append(Difference("token", question, place, spell(old.id), spell(new.id)))
                break
            error, was, now = _furthest(old, new)
            largest = max(largest, error)
            if old.top_ids != new.top_ids:
                differences.append(Difference("top ids", question, place, f"{old.top_ids}", f"{new.top_ids}"))
            elif error > bound:
                differences.append(Difference("log-probability", question, place, repr(was), repr(now)))
    kinds, first = {x.kind for x in differences}, next(iter(differences), None)
    return Agreement(kinds.isdisjoint(("length", "token")), "top ids" not in kinds, largest, first)


def compare_drafting(expected: list[DraftTrace], found: list[DraftTrace]) -> Difference | None:
    for question, (old, new) in enumerate(zip(expected, found, strict=True), 1):
        for place, (was, now) in enumerate(zip(old.guessed_by, new.guessed_by, strict=False), 1):
            if was != now:
                return Difference("drafting", question, place, _guesser(was), _guesser(now))
        if old != new:
            return Difference("drafting", question, None, _counts(old), _counts(new))
    return None


def _furthest(old: Token, new: Token) -> tuple[float, float, float]:
    """(distance, old value, new value) of the log-probability that moved most, among the ids both list."""
    listed = dict(zip(new.top_ids, new.top_logprobs, strict=True))
    pairs = [(x, listed[i]) for i, x in zip(old.top_ids, old.top_logprobs, strict=True) if i in listed]
    return max((abs(was - now), was, now) for was, now in [(old.logprob, new.logprob), *pairs])


def _guesser(name: str | None) -> str:
    return f"guessed by {name}" if name else "not guessed"


def _counts(drafting: DraftTrace) -> str:
    guesses = ", ".join(f"{count} by {name}" for name, count in sorted(drafting.drafted.items()))
    return f"{drafting.steps} steps (guesses: {guesses or 'none'})"
