"""Splits a model's output into reasoning, text and calls as it arrives."""

from collections.abc import Sequence

from forerun.chat.conversation import Tool
from forerun.chat.cursor import Cursor, Waiting
from forerun.chat.deltas import Delta, Reply
from forerun.chat.dialects.dialect import Dialect
from forerun.chat.transcript import Transcript
from forerun.sampling.thinking import Thinking


class Reader:
    """The deltas add up to the same reply however the text is cut into pieces."""

    def __init__(self, dialect: Dialect, tools: Sequence[Tool], thinking: Thinking | None) -> None:
        self._cursor = Cursor()
        self._transcript = Transcript()
        self._parser = _read(self._cursor, self._transcript, dialect, tools, thinking)

    def feed(self, text: str) -> list[Delta]:
        self._cursor.extend(text)
        next(self._parser, None)
        return self._transcript.drain()

    def close(self, cut: bool = False) -> list[Delta]:
        """`cut` says that the output ran out of tokens."""
        self._transcript.cut = cut
        self._cursor.close()
        return self.feed("")

    def reply(self) -> Reply:
        return self._transcript.reply()


def _read(
    cursor: Cursor, out: Transcript, dialect: Dialect, tools: Sequence[Tool], thinking: Thinking | None
) -> Waiting[None]:
    if thinking is not None:
        blanks = yield from cursor.blanks()
        if (yield from cursor.take(thinking.open)) or thinking.inside:
            yield from cursor.until((thinking.close,), out.reasoning)
            yield from cursor.take(thinking.close)
            out.end_reasoning()
            yield from cursor.blanks()
        else:
            (out.text if tools else out.last_text)(blanks)
    if tools:
        yield from dialect.read(cursor, out, {tool.name: tool for tool in tools})
        out.end_text()
    else:
        yield from cursor.rest(out.last_text)
