"""The parts of an answer, as they stream and as a whole."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class CallStart:
    index: int
    name: str


@dataclass(frozen=True)
class CallArguments:
    index: int
    text: str


@dataclass(frozen=True)
class CallEnd:
    index: int
    complete: bool  # if not, its arguments lack their closing brace, so no client can parse them


Delta = Text | Reasoning | CallStart | CallArguments | CallEnd


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True)
class Reply:
    text: str  # with the raw text of any call that is not complete
    reasoning: str
    calls: list[Call]  # only those that are complete
