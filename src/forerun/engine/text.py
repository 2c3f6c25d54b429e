"""Text from tokens, as they come: whole characters only, and no part of a stop string."""

import codecs
from collections.abc import Sequence

_Decoder = codecs.getincrementaldecoder("utf-8")


class TextStream:
    def __init__(self, stops: Sequence[str]) -> None:
        self.stop: str | None = None  # the one that ended the text
        self._stops = stops
        self._decoder = _Decoder(errors="replace")
        self._held = ""  # the end of the text, while it could still grow into a stop string

    @property
    def stopped(self) -> bool:
        return self.stop is not None

    def push(self, data: bytes) -> str:
        """The text that these bytes make certain."""
        text = self._held + self._decoder.decode(data)
        if not self._stops:
            return text
        # The stop that ends first wins, so the result does not depend on how the text was cut into tokens.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.stop, self._held = text[start:end], ""
            return text[:start]
        cut = min(_opening(text, stop) for stop in self._stops)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        """What was held back. A character that the last token left unfinished is dropped."""
        held, self._held = self._held, ""
        return held


def _opening(text: str, stop: str) -> int:
    """Where the longest end of `text` that opens `stop` begins."""
    at = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
