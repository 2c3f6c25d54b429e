"""The gate's stored format: what a build was asked, and all that it answered."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from forerun.errors import ForerunError
from forerun.load.text import read_json, write_atomically

_FORMAT, _VERSION = "forerun-gate", 1


@dataclass(frozen=True)
class ExamArm:
    drafters: list[str]  # none for plain decoding
    sequences: int  # questions at once


@dataclass(frozen=True)
class Exam:
    """All that decides the answers and the drafting, so that no later default or built-in text does."""

    model: str  # as it was named, for messages
    fingerprint: str
    options: dict[str, str | int | float | None]  # keywords of `LLM`
    costs: dict[str, Any]  # the content of a `draft_costs` file
    max_tokens: int
    arms: dict[str, ExamArm]
    prefix: list[int]
    questions: list[list[int]]  # each follows the prefix


@dataclass(frozen=True)
class Token:
    id: int
    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]


@dataclass(frozen=True)
class DraftTrace:
    """How one answer was drafted."""

    steps: int
    drafted: dict[str, int]  # by drafter
    guessed_by: list[str | None]  # for each token


@dataclass(frozen=True)
class Machine:
    cpu: str
    isa: str
    threads: int
    device: str


@dataclass(frozen=True)
class Speed:
    """Tokens a second."""

    prefill: float
    decode: float | None  # None if no answer had a second token


@dataclass(frozen=True)
class Record:
    machine: Machine
    speeds: dict[str, Speed]  # by arm
    exam: Exam
    drafting: dict[str, list[DraftTrace]]  # by arm, for each question
    answers: list[list[Token]]  # for each question; every arm gave these


def read_record(path: Path) -> Record:
    content = json.loads(json.dumps(read_json(path)), parse_float=_number)
    if content.get("format") != _FORMAT:
        raise ForerunError(f"{path} is not a record of the gate; `forerun bench gate --save` makes one")
    if isinstance(version := content.get("version"), int) and version != _VERSION:
        raise ForerunError(
            f"{path} has version {version!r:.20}, and this forerun reads version {_VERSION}; "
            "upgrade forerun, or save a new record"
        )
    damaged = ForerunError(f"{path} is damaged or was edited; restore it, or save a new record")
    # Without this, a changed digit would be blamed on the build.
    if content.pop("checksum", None) != _checksum(content):
        raise damaged
    try:
        return TypeAdapter(Record).validate_python(content)
    except ValidationError as error:
        raise damaged from error


def write_record(path: Path, record: Record) -> None:
    content = {"format": _FORMAT, "version": _VERSION, **asdict(record)}
    try:
        write_atomically(path, _laid_out(content | {"checksum": _checksum(content)}) + "\n")
    except OSError as error:
        raise ForerunError(f"cannot write {path}: {error.strerror}") from error


def _number(text: str) -> int | float:
    """A formatter may write 128 as 128.0, which an option would refuse."""
    value = float(text)
    return int(value) if value.is_integer() else value


def _checksum(content: dict[str, Any]) -> str:
    """Of the values alone: a formatter may respace the file, sort its keys, and write 0.0 as 0."""
    values = json.loads(json.dumps(content), parse_int=float)
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def _laid_out(value: Any, depth: int = 0) -> str:
    """A line for each token and each answer's drafting, so that a diff of two records can be read."""
    if isinstance(value, dict) and depth < 3:
        ends, parts = "{}", [f"{json.dumps(key)}: {_laid_out(x, depth + 1)}" for key, x in value.items()]
    elif isinstance(value, list) and any(isinstance(x, dict | list) for x in value):
        ends, parts = "[]", [_laid_out(x, depth + 1) for x in value]
    else:
        return json.dumps(value)
    margin = "\n" + " " * depth
    return ends[0] + ",".join(f"{margin} {part}" for part in parts) + margin + ends[1]
