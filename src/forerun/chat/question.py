"""A conversation as the engine is asked it, and the engine's results with their reasoning and calls."""

from collections import deque
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from typing import Any

from forerun.chat.conversation import tool_call
from forerun.chat.deltas import CallEnd, CallIds, Delta, Reasoning, Text
from forerun.chat.format import Turn
from forerun.chat.transcript import arguments_object
from forerun.engine.request import Extras
from forerun.engine.results import Output, Piece, ToolCall
from forerun.engine.text import TextStream
from forerun.load.tokenizer import Tokenizer
from forerun.sampling.params import SamplingParams


class Question:
    """Runs a turn as the server does. It reads one answer, as a whole or in pieces."""

    def __init__(self, turn: Turn, thinking_budget: int | None = None) -> None:
        self.request = turn.tokens, turn.params, turn.extras(Extras(), thinking_budget)
        self._reader = turn.reader()
        self._ids = CallIds(turn.params.seed, [turn.tokens])
        self._calls: list[ToolCall] = []
        self._streamed = 0  # characters of text

    def output(self, output: Output) -> Output:
        self._read(output.text, output.token_ids, output)
        return self._whole(output)

    def pieces(self, pieces: Generator[Piece, None, None]) -> Generator[Piece, None, None]:
        with closing(pieces):
            yield from map(self.piece, pieces)

    def piece(self, piece: Piece) -> Piece:
        known = len(self._calls)
        deltas = self._read(piece.text, piece.token_ids, piece.output)
        output = piece.output and self._whole(piece.output)
        # The end has more than the deltas if a call was cut short: that is text too.
        text = output.text[self._streamed :] if output else self._text(piece, deltas)
        self._streamed += len(text)
        reasoning = "".join(x.text for x in deltas if isinstance(x, Reasoning))
        return replace(piece, text=text, reasoning=reasoning, tool_calls=self._calls[known:], output=output)

    def _read(self, text: str, tokens: list[int], output: Output | None) -> list[Delta]:
        deltas = self._reader.read(text, output.finish_reason if output else None)
        for end in (x for x in deltas if isinstance(x, CallEnd) and x.complete):
            call = self._reader.reply().calls[len(self._calls)]
            arguments = arguments_object(call.arguments)
            self._calls.append(ToolCall(id=self._ids.of(0, end.index), name=call.name, arguments=arguments))
        return deltas

    def _text(self, piece: Piece, deltas: list[Delta]) -> str:
        return "".join(x.text for x in deltas if isinstance(x, Text))

    def _whole(self, output: Output) -> Output:
        reply = self._reader.reply()
        message: dict[str, Any] = {"role": "assistant", "content": reply.text}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.calls:
            calls = zip(self._calls, reply.calls, strict=True)
            message["tool_calls"] = [tool_call(x.id, x.name, written.arguments) for x, written in calls]
        return replace(
            output,
            text=reply.text,
            finish_reason=self._reader.finish_reason(output.finish_reason),
            reasoning=reply.reasoning,
            tool_calls=self._calls,
            message=message,
        )


class PlainQuestion(Question):
    """Runs a turn's prompt as any other ids, and leaves the text as the model wrote it.

    The engine drops control tokens from that text, and some models mark their reasoning with them. Asking it
    to keep them would change what a stop string matches, so they are put back here, for the reader alone.
    """

    def __init__(self, turn: Turn, params: SamplingParams, tokenizer: Tokenizer) -> None:
        forms = (params.schema, params.regex, params.grammar)
        if params.json_mode or any(form is not None for form in forms):
            turn = replace(turn, thinking=None)  # the form holds from the first token
        super().__init__(turn)
        self.request = turn.tokens, params, Extras()
        self._tokenizer = tokenizer
        self._tags = [
            *turn.keep_special,
            *((turn.thinking.open, turn.thinking.close) if turn.thinking else ()),
        ]
        self._decoded = TextStream(())
        self._written = self._heard = 0  # characters: in the tokens so far, and let out by the engine
        self._marks: deque[tuple[int, str]] = deque()  # each control token, after so many characters

    def _read(self, text: str, tokens: list[int], output: Output | None) -> list[Delta]:
        ended = output is not None and output.stopped_by is not None
        for token in tokens[:-1] if ended else tokens:
            spelling = self._tokenizer.token_bytes(token)
            if not self._tokenizer.is_control(token):
                self._written += len(self._decoded.push(spelling))
            elif any(spelling.decode() in tag for tag in self._tags):
                self._marks.append((self._written, spelling.decode()))
        parts, start = [], 0
        while self._marks and (at := self._marks[0][0] - self._heard) <= len(text):
            parts += [text[start:at], self._marks.popleft()[1]]
            start = at
        self._heard += len(text)
        return super()._read("".join(parts) + text[start:], tokens, output)

    def _text(self, piece: Piece, deltas: list[Delta]) -> str:
        return piece.text

    def _whole(self, output: Output) -> Output:
        return replace(super()._whole(output), text=output.text)
