"""Tokenizing takes hundreds of bytes for each character, so a very long text is never taken whole."""

from bisect import bisect_left
from collections.abc import Callable

import tokenizers

from forerun.errors import context_overflow

Encode = Callable[[str], tokenizers.Encoding]

_LEAST_PREFIX = 1 << 15  # characters
_CUT = 1024  # tokens; a cut changes only those beside it, which are far fewer
_WINDOW, _OVERLAP = 1 << 16, 1 << 11  # characters


def refuse_if_far_over(encode: Encode, text: str, limit: int) -> None:
    """Raises if the text's start alone has more than `limit` tokens. A near miss is left to be counted."""
    end = max(_LEAST_PREFIX, limit)
    while 2 * end < len(text):
        count = len(encode(text[:end]))
        if count > limit + _CUT:
            raise context_overflow(count * len(text) // end, limit, estimated=True)
        end = int(end * min(1.25 * (limit + _CUT) / max(count, 1), 4))


def encode_in_windows(encode: Encode, text: str) -> list[int]:
    """Windows overlap, and are joined only where both have the same tokens. One grows until it can be."""
    ids: list[int] = []
    window, taken = _TextWindow(encode, text, 0, _WINDOW), 0
    while window.end < len(text):
        start = window.boundary(window.end - _OVERLAP)
        following = _TextWindow(encode, text, start, start + _WINDOW)
        middle = window.end - _OVERLAP * 3 // 4, window.end - _OVERLAP // 4
        shared = window.between(*middle)
        if shared and shared == following.between(*middle):
            ids += (token for _, token in window.between(taken, middle[0]))
            window, taken = following, middle[0]
        else:
            window = _TextWindow(encode, text, window.start, 2 * window.end - window.start)
    return ids + [token for _, token in window.between(taken, len(text) + 1)]


class _TextWindow:
    """The tokens of `text[start:end]`, each with the place in the whole text where it begins."""

    def __init__(self, encode: Encode, text: str, start: int, end: int) -> None:
        self.start, self.end = start, end
        encoding = encode(text[start:end])
        self._ids: list[int] = encoding.ids
        self._places: list[int] = [start + offset for offset, _ in encoding.offsets]

    def boundary(self, place: int) -> int:
        """Where the first token from this place on begins."""
        index = bisect_left(self._places, place)
        return self._places[index] if index < len(self._places) else place

    def between(self, start: int, end: int) -> list[tuple[int, int]]:
        span = slice(bisect_left(self._places, start), bisect_left(self._places, end))
        return list(zip(self._places[span], self._ids[span], strict=True))
