"""Splits a model's output into reasoning, text and calls as it arrives."""

from collections.abc import Mapping, Sequence

from forerun.chat.conversation import Tool
from forerun.chat.cursor import Cursor, Waiting
from forerun.chat.deltas import Delta, Reply
from forerun.chat.dialects.calls import CallReader
from forerun.chat.dialects.dialect import CallForm, Dialect
from forerun.chat.dialects.markers import NEVER, Marker, either, exact
from forerun.chat.transcript import Transcript
from forerun.sampling.thinking import Thinking


class Reader:
    """The deltas add up to the same reply however the text is cut into pieces."""

    def __init__(self, dialect: Dialect, tools: Sequence[Tool], thinking: Thinking | None) -> None:
        self._dialect, self._tools = dialect, {tool.name: tool for tool in tools}
        self._cursor = Cursor()
        self._out = Transcript()
        self._parser = self._read(thinking)

    def feed(self, text: str) -> list[Delta]:
        self._cursor.extend(text)
        next(self._parser, None)
        return self._out.drain()

    def close(self, cut: bool = False) -> list[Delta]:
        """`cut` says that the output ran out of tokens."""
        self._out.cut = cut
        self._cursor.close()
        return self.feed("")

    def read(self, text: str, ended: str | None) -> list[Delta]:
        """Feeds the text, and closes if it is the last: `ended` is then the engine's finish reason."""
        deltas = self.feed(text)
        return deltas if ended is None else deltas + self.close(cut=ended == "length")

    def reply(self) -> Reply:
        return self._out.reply()

    def finish_reason(self, ended: str) -> str:
        """The engine's, or "tool_calls" if the answer waits for results."""
        # A stream has carried the start of a call that a stop string cut, and no client should run that.
        return "tool_calls" if ended == "stop" and self._out.calls_whole else ended

    def _read(self, thinking: Thinking | None) -> Waiting[None]:
        cursor, out, dialect = self._cursor, self._out, self._dialect
        blanks = (yield from cursor.blanks()) if thinking or self._tools or dialect.text_open else ""
        text_open, breaks = dialect.text_open, dialect.breaks
        if thinking is not None:
            opener, inside = exact(thinking.open), thinking.inside
            while (yield from cursor.skip(opener)) or inside:
                yield from self._reasoning(thinking.close)
                yield from cursor.blanks()
                blanks, inside = "", False
                if dialect.reasoning and dialect.reasoning.answer:
                    text_open, breaks = map(exact, dialect.reasoning.answer)
        if (yield from cursor.skip(text_open)):
            blanks = ""
        if self._tools:
            out.text(blanks)
            yield from self._text_and_calls(breaks)
            out.end_text()
        else:
            out.last_text(blanks)
            while (yield from cursor.until(breaks, out.last_text)):
                yield from cursor.skip(breaks)

    def _text_and_calls(self, breaks: Marker) -> Waiting[None]:
        cursor, out, form = self._cursor, self._out, self._dialect.calls
        calls, stops = CallReader(form, self._tools, cursor, out), either(form.anywhere, breaks)
        first = yield from cursor.sees(form.first)
        while first or (yield from cursor.until(stops, out.text)):
            if not first and (yield from cursor.skip(breaks)):
                continue
            first = yield from calls.section()
            if first:
                out.text((yield from cursor.blanks()))
                first = yield from cursor.sees(form.first)

    def _reasoning(self, close: str) -> Waiting[None]:
        """The block ends at the first closing tag, even inside a quoted call, as it does for the sampler."""
        block, closer = Cursor(), exact(close)
        thoughts = _Thoughts(block, self._out, self._dialect.calls, self._tools)
        parser = thoughts.read()

        def hear(text: str) -> None:
            block.extend(text)
            next(parser, None)

        closed = yield from self._cursor.until(closer, hear)
        thoughts.last = not closed and not self._out.cut
        block.close()
        hear("")
        yield from self._cursor.skip(closer)


class _Thoughts:
    """Reads reasoning. Calls in it are held back, and are made only if the model stops right after them."""

    def __init__(self, cursor: Cursor, out: Transcript, form: CallForm, tools: Mapping[str, Tool]) -> None:
        self.last = False  # the model stopped by itself, and never closed the block
        self._cursor, self._out, self._form, self._tools = cursor, out, form, tools

    def read(self) -> Waiting[None]:
        cursor, out = self._cursor, self._out
        trigger = self._form.anywhere if self._tools else NEVER
        while (yield from cursor.until(trigger, out.reasoning)):
            trial = Transcript()
            calls = CallReader(self._form, self._tools, cursor, trial)
            cursor.record()
            while made := (yield from calls.section()):
                yield from cursor.blanks()
                if not (yield from cursor.sees(trigger)):
                    break
            raw = cursor.recorded()
            if made and (yield from cursor.ended()) and self.last and not trial.reply().text:
                out.end_reasoning()
                for call in trial.reply().calls:
                    out.add_call(call)
            else:
                out.reasoning(raw)
        out.end_reasoning()
