"""Turns what a parser finds into deltas, and keeps the whole reply."""

import json
import sys
from typing import Any, NoReturn

from forerun.chat.cursor import BLANKS
from forerun.chat.deltas import Call, CallArguments, CallEnd, CallStart, Delta, Reasoning, Reply, Text


class Transcript:
    """Blanks that only set reasoning or a call apart are dropped, since the template writes them again."""

    def __init__(self) -> None:
        self.cut = False  # the output ended because it ran out of tokens
        self._deltas: list[Delta] = []
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[Call] = []
        self._blanks: list[str] = []  # held until it is known what follows
        self._started = 0
        self._name: str | None = None  # of the open call
        self._arguments: list[str] = []
        self._after_call = False

    @property
    def calls_whole(self) -> bool:
        """There are calls, and each that was begun is complete."""
        return 0 < len(self._calls) == self._started

    def drain(self) -> list[Delta]:
        deltas, self._deltas = self._deltas, []
        return deltas

    def reply(self) -> Reply:
        return Reply("".join(self._text), "".join(self._reasoning), list(self._calls))

    def reasoning(self, text: str) -> None:
        if text := self._hold_blanks(text if self._reasoning else text.lstrip(BLANKS)):
            self._reasoning.append(text)
            self._deltas.append(Reasoning(text))

    def end_reasoning(self) -> None:
        self._blanks.clear()

    def text(self, text: str) -> None:
        """Text that a call may follow."""
        self.last_text(self._hold_blanks(text))

    def last_text(self, text: str) -> None:
        if text:
            self._after_call = False
            self._text.append(text)
            self._deltas.append(Text(text))

    def end_text(self) -> None:
        if not self._after_call:
            self.last_text("".join(self._blanks))
        self._blanks.clear()

    def start_call(self, name: str) -> None:
        self._name, self._arguments = name, []
        self._deltas.append(CallStart(self._started, name))

    def arguments(self, text: str) -> None:
        """All of the object but its closing brace, which `end_call` adds."""
        if text:
            self._arguments.append(text)
            self._deltas.append(CallArguments(self._started, text))

    def end_call(self, raw: str, finished: bool) -> bool:
        """Says whether the call is whole and valid. If not, `raw`, all that was read as the call, is text."""
        name, self._name = self._name, None
        if name is None:
            self.text(raw)
            return False
        arguments = "".join(self._arguments) + "}"
        complete = finished and isinstance(json_value(arguments), dict)
        if complete:
            self.arguments("}")
            self._calls.append(Call(name, arguments))
            self._blanks.clear()
            self._after_call = True
        self._deltas.append(CallEnd(self._started, complete))
        self._started += 1
        if complete:
            return True
        if self.cut and not finished:  # a stream has had this text as arguments, and will hear "length"
            self._text += [*self._blanks, raw]
            self._blanks.clear()
        else:
            self.text(raw)
        return False

    def add_call(self, call: Call) -> None:
        self.start_call(call.name)
        self.arguments(call.arguments[:-1])
        self.end_call("", True)

    def _hold_blanks(self, text: str) -> str:
        solid = text.rstrip(BLANKS)
        if not solid:
            self._blanks.append(text)
            return ""
        held, self._blanks = self._blanks, [text[len(solid) :]]
        return "".join(held) + solid


def json_text(value: Any) -> str:
    """As templates write JSON: what is not ASCII stays as it is."""
    return json.dumps(value, ensure_ascii=False)


def json_value(text: str) -> Any:
    """Good for its type alone: an integer of any length reads as 0. Ellipsis if the text is not JSON."""
    try:
        return json.loads(text, parse_constant=_refuse, parse_int=lambda digits: 0)
    except (ValueError, RecursionError):
        return ...


def arguments_object(text: str) -> Any:
    """A complete call's, fit to be written as JSON again: a number too large for that becomes the largest."""

    def bounded(number: str) -> float:
        return max(-sys.float_info.max, min(float(number), sys.float_info.max))

    def integer(digits: str) -> float:
        return int(digits) if len(digits) <= sys.float_info.max_10_exp else bounded(digits)

    return json.loads(text, parse_float=bounded, parse_int=integer)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)
