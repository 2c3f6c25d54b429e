"""Reads text that is still arriving.

Each method is a generator that yields when it needs more text. A parser written with them cannot tell where
one piece ended and the next began, and it looks at each character a bounded number of times.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

from forerun.chat.dialects.markers import Marker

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
        self._records: list[list[str]] = []

    def extend(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def close(self) -> None:
        self._closed = True

    def record(self) -> None:
        self._records.append([])

    def recorded(self) -> str:
        """All that was consumed since the matching `record`."""
        return "".join(self._records.pop())

    @property
    def exhausted(self) -> bool:
        """Whether all that has arrived is consumed."""
        return self._at == len(self._text)

    def ended(self) -> Waiting[bool]:
        while self.exhausted and not self._closed:
            yield
        return self.exhausted

    def sees(self, marker: Marker) -> Waiting[bool]:
        while not (found := marker.whole.match(self._text, self._at)) and self._undecided(marker):
            yield
        return found is not None

    def take(self, marker: Marker) -> Waiting[str | None]:
        """The marker as it was written, if it comes next."""
        while self._undecided(marker):
            yield
        found = marker.whole.match(self._text, self._at)
        return self._consume(found.end()) if found else None

    def skip(self, marker: Marker) -> Waiting[bool]:
        return (yield from self.take(marker)) is not None

    def skip_start_of(self, marker: Marker) -> Waiting[bool]:
        """All that is left, if the text ends before the marker does."""
        while self._undecided(marker):
            yield
        if found := marker.begun.match(self._text, self._at) is not None:
            self._consume(len(self._text))
        return found

    def word_before(self, word: Marker, after: Marker) -> Waiting[tuple[str, str] | None]:
        """Both as they were written, if they come next."""
        both, parts = _pair(word, after)
        found = parts.match((yield from self.take(both)) or "")
        return (found[1], found[2]) if found else None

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

    def until(self, marker: Marker, sink: Sink) -> Waiting[bool]:
        """Stops before the marker, or at the end, and says which."""
        while True:
            text = self._text
            begun = (
                None if self._closed else marker.begun.search(text, max(self._at, len(text) - marker.longest))
            )
            held = begun.start() if begun else len(text)
            found = marker.whole.search(text, self._at)
            if found and found.start() <= held:
                sink(self._consume(found.start()))
                return True
            sink(self._consume(held))
            if self._closed:
                return False
            yield

    def _undecided(self, marker: Marker) -> bool:
        return not self._closed and marker.begun.match(self._text, self._at) is not None

    def _consume(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        for record in self._records:
            record.append(text)
        return text


@lru_cache(maxsize=64)
def _pair(word: Marker, after: Marker) -> tuple[Marker, re.Pattern[str]]:
    return word + after, re.compile(f"({word.regex})({after.regex})")
