"""llama-server's two limits on an answer's lines, by which editors keep a suggestion short."""

_BLANKS, _NEWLINE = b" \t", ord("\n")


class LineLimits:
    def __init__(self, least_indent: int, most_milliseconds: float) -> None:
        """Each is off at 0. The first line goes on from the prompt, so its indent does not count."""
        self.reached = False
        self._least_indent, self._most_seconds = least_indent, most_milliseconds / 1000
        self._indent: int | None = None  # of the last line, while it holds only blanks

    def take(self, data: bytes, seconds: float) -> bytes:
        """What the text keeps of a token that came `seconds` after the first."""
        if 0 < self._most_seconds < seconds and _NEWLINE in data:
            self.reached = True
        for at, byte in enumerate(data if self._least_indent else b""):
            if self._indent is not None and byte in _BLANKS:
                self._indent += 1
            elif self._indent is not None and self._indent < self._least_indent:
                self.reached = True
                return data[:at]
            else:
                self._indent = 0 if byte == _NEWLINE else None
        return data
