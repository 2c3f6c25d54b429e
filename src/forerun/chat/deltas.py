"""The parts of an answer, as they stream and as a whole."""

import hashlib
from collections.abc import Sequence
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


class CallIds:
    """Names a request's calls: alike for the same seed and prompts, and so anew in each turn of a chat."""

    def __init__(self, seed: int | None, prompts: Sequence[list[int]]) -> None:
        self._digest = hashlib.sha256(repr((seed, list(prompts))).encode()).digest()

    def of(self, answer: int, call: int) -> str:
        return "call_" + hashlib.sha256(b"%b %d %d" % (self._digest, answer, call)).hexdigest()[:24]
