"""Banned strings. A token that would complete one is never drawn, so no text is ever taken back.

Only the answer is searched, so a string that starts in the prompt does not count. A token that ends the
answer is never banned, and a marker that is a single token, such as `</think>`, only by a string that holds
all of it. If a grammar can go on only with banned text, the request fails.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Sequence
from functools import cache, lru_cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

# The ends of a text that a banned string starts with. Each may end in the first bytes of any character.
Openings = tuple[bytes, ...]

_UNFINISHED = re.compile(rb"(?:[\xc2-\xdf]|[\xe0-\xef][\x80-\xbf]?|[\xf0-\xf4][\x80-\xbf]{0,2})?\Z")


class SpellingIndex:
    """A vocabulary in lower case, to search for a text in."""

    def __init__(self, spellings: Sequence[bytes]) -> None:
        self.spellings = [_folded(data) for data in spellings]
        order = sorted(range(len(spellings)), key=self.spellings.__getitem__)
        self._ids = np.array(order, np.int32)
        self._sorted = [self.spellings[token] for token in order]
        self._joined = b"\xff".join(self._sorted)  # no UTF-8 text has this byte, so no match spans two tokens
        self._ends = list(accumulate(len(data) + 1 for data in self._sorted))
        self._continuing = self._sorted[
            bisect_left(self._sorted, b"\x80") : bisect_left(self._sorted, b"\xc0")
        ]

    def finishing(self, start: bytes) -> set[bytes]:
        """The last bytes of a character that starts so, with which some token begins."""
        missing = 2 + (start[0] >= 0xE0) + (start[0] >= 0xF0) - len(start)
        return {data[:missing] for data in self._continuing}

    def starting(self, text: bytes) -> NDArray[np.int32]:
        return self._ids[_starting(self._sorted, text)]

    def holding(self, text: bytes) -> NDArray[np.int32]:
        places, start = [], 0
        while (at := self._joined.find(text, start)) >= 0:
            places.append(bisect_right(self._ends, at))
            start = self._ends[places[-1]]
        return self._ids[places]


class BannedStrings:
    """What requests with the same strings share. It has no state: a sampler holds its text's openings.

    `silent` tokens add no text. `markers` part a text, as a thinking tag does, and are banned only whole.
    """

    def __init__(
        self, index: SpellingIndex, texts: Iterable[str], silent: Collection[int], markers: Collection[int]
    ) -> None:
        self._index, self._silent = index, silent
        self._banned = sorted({_folded(text.encode()) for text in texts})
        self._allowed = np.ones(len(index.spellings), np.bool_)
        for text in self._banned:
            self._allowed[index.holding(text)] = False
        whole = {x for x in markers if any(index.spellings[x] in text for text in self._banned)}
        self._exempt = [*silent, *(x for x in markers if x not in whole)]
        self._markers = set(markers) - whole
        self._completing = lru_cache(1024)(self._find_completing)

    def after(self, openings: Openings, token: int) -> Openings:
        if token in self._silent:
            return openings
        if token in self._markers:
            return ()
        data = self._index.spellings[token]
        ends = (*(_folded(text + data) for text in openings), *(data[at:] for at in range(len(data))))
        return tuple(filter(self._opens, ends))

    def mask(self, openings: Openings) -> NDArray[np.bool_]:
        """The tokens that may follow."""
        mask = self._allowed.copy()
        for text in openings:
            for tokens in self._completing(text):
                mask[tokens] = False
        mask[self._exempt] = True
        return mask

    def _opens(self, text: bytes) -> bool:
        text, _ = _split(text)
        at = bisect_left(self._banned, text)
        return at < len(self._banned) and self._banned[at].startswith(text)

    def _find_completing(self, opening: bytes) -> list[NDArray[np.int32]]:
        """The case of a character that is split over tokens shows only once it is whole."""
        _, unfinished = _split(opening)
        rests = []
        for last in self._index.finishing(unfinished) if unfinished else [b""]:
            if not _split(start := _folded(opening + last))[1]:
                rests += [last + text[len(start) :] for text in self._banned[_starting(self._banned, start)]]
        return [tokens for rest in rests if rest and len(tokens := self._index.starting(rest))]


def _folded(data: bytes) -> bytes:
    """In one case. Bytes that are no whole character stay as they are."""
    if data.isascii():
        return data.lower()
    return "".join(map(_folded_letter, data.decode(errors="surrogateescape"))).encode(
        errors="surrogateescape"
    )


@cache
def _folded_letter(letter: str) -> str:
    """Never several letters, or "Maße" would ban "Masse"."""
    return next(x for x in (letter.casefold(), letter.lower(), letter) if len(x) == 1)


def _split(data: bytes) -> tuple[bytes, bytes]:
    """Into the rest, and the first bytes of a character with which it ends."""
    found = _UNFINISHED.search(data, max(len(data) - 3, 0))
    assert found
    return data[: found.start()], found[0]


def _starting(ordered: list[bytes], start: bytes) -> slice:
    """Those that start so."""
    end = bisect_right(ordered, start, key=lambda data: data[: len(start)])
    return slice(bisect_left(ordered, start, hi=end), end)
