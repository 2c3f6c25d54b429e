"""Reads text that is still arriving.

Each method is a generator that yields when it needs more text. A parser written with them cannot tell where
one piece ended and the next began, and it looks at each character a bounded number of times.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

_T = TypeVar("_T")
Waiting = Generator[None, None, _T]
Sink = Callable[[str], None]

BLANKS = " \t\r\n"
_BLANKS = re.compile(f"[{BLANKS}]*")


class Cursor:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._closed = False
        self._record: list[str] | None = None

    def extend(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def close(self) -> None:
        self._closed = True

    def record(self) -> None:
        self._record = []

    def recorded(self) -> str:
        """All that was consumed since `record`."""
        pieces, self._record = self._record, None
        return "".join(pieces or ())

    def ended(self) -> Waiting[bool]:
        while self._at == len(self._text) and not self._closed:
            yield
        return self._at == len(self._text)

    def sees(self, literal: str) -> Waiting[bool]:
        while True:
            ahead = self._text[self._at : self._at + len(literal)]
            if ahead == literal or self._closed or not literal.startswith(ahead):
                return ahead == literal
            yield

    def take(self, literal: str) -> Waiting[bool]:
        if found := (yield from self.sees(literal)):
            self._consume(self._at + len(literal))
        return found

    def take_start_of(self, literal: str) -> Waiting[bool]:
        """All that is left, if the text ends before `literal` does."""
        yield from self.sees(literal)
        ahead = self._text[self._at : self._at + len(literal)]
        if found := len(ahead) < len(literal) and literal.startswith(ahead):
            self._consume(len(self._text))
        return found

    def take_spaced(self, *literals: str) -> Waiting[bool]:
        """Each literal in turn, with any blanks before it."""
        for literal in literals:
            yield from self.blanks()
            if not (yield from self.take(literal)):
                return False
        return True

    def character(self) -> Waiting[str]:
        """Empty at the end."""
        return "" if (yield from self.ended()) else self._consume(self._at + 1)

    def span(self, run: re.Pattern[str], sink: Sink) -> Waiting[None]:
        """The longest match of `run`, which is a class of characters and a star."""
        while not (yield from self.ended()):
            match = run.match(self._text, self._at)
            assert match is not None
            sink(self._consume(match.end()))
            if self._at < len(self._text):
                return

    def word(self, run: re.Pattern[str]) -> Waiting[str]:
        pieces: list[str] = []
        yield from self.span(run, pieces.append)
        return "".join(pieces)

    def blanks(self) -> Waiting[str]:
        return self.word(_BLANKS)

    def until(self, markers: tuple[str, ...], sink: Sink) -> Waiting[bool]:
        """Stops before the first marker, or at the end, and says which."""
        whole, started = _patterns(markers)
        longest = max(map(len, markers))
        while True:
            if found := whole.search(self._text, self._at):
                sink(self._consume(found.start()))
                return True
            if self._closed:
                sink(self._consume(len(self._text)))
                return False
            held = started.search(self._text, max(self._at, len(self._text) - longest))
            sink(self._consume(held.start() if held else len(self._text)))
            yield

    def rest(self, sink: Sink) -> Waiting[None]:
        while not (yield from self.ended()):
            sink(self._consume(len(self._text)))

    def _consume(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        if self._record is not None:
            self._record.append(text)
        return text


@cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """For a whole marker, and for the start of one at the text's end."""
    starts = sorted({marker[:n] for marker in markers for n in range(1, len(marker))})
    whole, started = ("|".join(map(re.escape, texts)) for texts in (markers, starts))
    return re.compile(whole), re.compile(f"(?:{started})\\Z")
