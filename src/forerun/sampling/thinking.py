"""A block of thinking at the start of an answer: where it begins, where it ends, and its budget."""

import codecs
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from forerun.errors import ForerunError
from forerun.options import Spec
from forerun.sampling.lexicon import Lexicon

_BUDGET = Spec(int, "", low=0)
_GAP = 2  # newlines that may part the block from the answer
_CHARACTER = 3  # the most bytes that an unfinished character has, or lacks


@dataclass(frozen=True)
class Thinking:
    open: str = "<think>"
    close: str = "</think>"
    inside: bool = False  # the prompt has opened the block; otherwise the answer may begin by opening it
    budget: int | None = None  # tokens inside the block, after which `close` is forced
    calls: tuple[str, ...] = ()  # each opens a call, with which the text may end although the block is open

    def __post_init__(self) -> None:
        if not all(isinstance(tag, str) and tag.strip() for tag in (self.open, self.close)):
            raise ForerunError(f"thinking needs two tags of text, not {self.open!r} and {self.close!r}")
        if self.budget is not None:
            _BUDGET.check("the thinking budget", self.budget)


class Phase(Enum):
    START = auto()  # the text may yet open a block
    INSIDE = auto()
    GAP = auto()  # the block has closed, and only newlines have followed
    ANSWER = auto()


class Place(NamedTuple):
    phase: Phase
    tail: bytes = b""  # of the text, as far as a tag needs it
    spent: int = 0  # tokens inside the block, or bytes of the gap


ANSWER = Place(Phase.ANSWER)


class Tags:
    """Finds the tags in the text, however tokens cut them. It has no state, so drafters can look ahead."""

    def __init__(self, thinking: Thinking, lexicon: Lexicon) -> None:
        self.start = Place(Phase.INSIDE if thinking.inside else Phase.START)
        self.calls = [opener.encode() for opener in thinking.calls]
        self._lexicon, self._budget = lexicon, thinking.budget
        self._open, self._close = thinking.open.lstrip().encode(), thinking.close.encode()
        self._opening, self._closing = self._steps(self._open), self._steps(self._close)

    def spelling(self, token: int) -> bytes:
        return self._lexicon.tokenizer.token_bytes(token)

    def after(self, place: Place, token: int) -> Place:
        if place.phase is Phase.ANSWER:
            return place
        text = place.tail + self.spelling(token)
        if place.phase is Phase.START:
            text = text.lstrip()
            if text.startswith(self._open):
                return Place(Phase.INSIDE, text[len(self._open) :])
            return Place(Phase.START, text) if self._open.startswith(text) else ANSWER
        if place.phase is Phase.GAP:
            spent = place.spent + len(text)
            return ANSWER if text.strip(b"\n") or spent > _GAP else Place(Phase.GAP, b"", spent)
        _, closed, rest = text.partition(self._close)
        if closed:
            return Place(Phase.GAP, b"", len(rest))
        return Place(Phase.INSIDE, text[-max(len(self._close), _CHARACTER) :], place.spent + 1)

    def forced(self, place: Place) -> int | None:
        """The next token of the closing tag, once the budget is spent. A character may finish first."""
        if place.phase is not Phase.INSIDE or self._budget is None or place.spent < self._budget:
            return None
        begun = max((part for part in self._closing if place.tail.endswith(part)), key=len)
        if not begun and place.spent < self._budget + _CHARACTER and _unfinished(place.tail):
            return None
        return self._closing[begun]

    def besides(self, place: Place) -> list[int]:
        """Tokens that may come before the answer, whatever its grammar says."""
        if place.phase is Phase.START and place.tail in self._opening:
            return [self._opening[place.tail]]
        ids, room = self._lexicon.ids, _GAP - place.spent if place.phase is Phase.GAP else 0
        return [ids[b"\n" * n] for n in range(1, room + 1) if b"\n" * n in ids]

    def overruns(self, place: Place) -> list[int]:
        """Tokens that would close the block and begin the answer at once, out of its grammar's sight."""
        return next(tokens for begun, tokens in self._overruns.items() if place.tail.endswith(begun))

    @cached_property
    def _overruns(self) -> dict[bytes, list[int]]:
        """By how much of the closing tag has been written, the most first."""
        close, last = self._close, self._close[-1]
        near = [(i, data) for i, data in enumerate(self._lexicon.spellings) if last in data]
        return {
            close[:n]: [i for i, data in near if (close[:n] + data).partition(close)[2].strip(b"\n")]
            for n in reversed(range(len(close)))
        }

    def _steps(self, tag: bytes) -> dict[bytes, int]:
        """A tag's tokens, each by the bytes that come before it."""
        steps, written = {}, b""
        for token in self._lexicon.spell(tag.decode(), controls=True):
            steps[written] = token
            written += self._lexicon.tokenizer.token_bytes(token)
        if written != tag:
            raise ForerunError(f"this model's tokens cannot spell the thinking tag {tag.decode()!r}")
        return steps


def _unfinished(text: bytes) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    decoder.decode(text)
    return bool(decoder.getstate()[0])
