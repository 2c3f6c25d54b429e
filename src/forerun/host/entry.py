"""A model on this machine's list, with all that is stated for it."""

import hashlib
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from forerun.errors import ForerunError

GO_TEMPLATE_ONLY = (
    "has a chat template only in Go syntax, and one that forerun cannot follow; give it a Jinja one with "
    "--chat-template or in models.toml, or pull the same model from the Hugging Face hub"
)

_UNITS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"(?:[0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})"
_PART = re.compile(f"({_NUMBER})({'|'.join(_UNITS)})")
_DURATION = re.compile(f"([-+]?)(?:({_NUMBER})|(?:{_PART.pattern}){{1,8}})")
_CENTURY = 3.2e9  # seconds; longer is for ever, and no date could spell it


class UnknownModelError(ForerunError):
    """A name that is not on the list."""


class ReadOnlyModelError(ForerunError):
    """A model or a list that forerun does not change."""


@dataclass(frozen=True)
class ModelEntry:
    name: str  # as it is listed
    source: str  # what an engine is given
    origin: Literal["hub", "ollama", "config", "argument"] = "argument"
    size: int = 0  # bytes of weights on disk
    modified: float = 0.0  # seconds since the epoch
    digest: str = ""  # 64 hexadecimal digits, which change with the weights
    settings: Mapping[str, Any] = field(default_factory=dict)  # by the names of `Options`
    system: str | None = None  # for a conversation that has none of its own
    messages: tuple[Mapping[str, str], ...] = ()  # turns that come before a conversation's own
    sampling: Mapping[str, Any] = field(default_factory=dict)  # by the names of `SamplingParams`
    keep_alive: float | None = None  # seconds
    notes: tuple[str, ...] = ()  # what its user should be told when it is loaded
    as_generator: bool = False  # a reranker that answers yes or no, loaded as the language model that it is


@dataclass(frozen=True)
class Overrides:
    """What one place states, such as a file or the command line, to go over what an entry has."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    sampling: Mapping[str, Any] = field(default_factory=dict)
    keep_alive: float | None = None

    def over(self, entry: ModelEntry) -> ModelEntry:
        has_template = "chat_template" in self.settings
        return replace(
            entry,
            settings={**entry.settings, **self.settings},
            sampling={**entry.sampling, **self.sampling},
            keep_alive=entry.keep_alive if self.keep_alive is None else self.keep_alive,
            notes=tuple(x for x in entry.notes if not (has_template and x.endswith(GO_TEMPLATE_ONLY))),
        )


def with_files(entry: ModelEntry, files: Iterable[Path]) -> ModelEntry:
    """The entry with the size, time and digest of these files, none of which is read."""
    found = [(os.path.realpath(file), file.stat()) for file in sorted(files)]
    identity = [(path, stat.st_size, stat.st_mtime_ns) for path, stat in found] or entry.source
    return replace(
        entry,
        size=sum(stat.st_size for _, stat in found),
        modified=max((stat.st_mtime for _, stat in found), default=0.0),
        digest=hashlib.sha256(ascii(identity).encode()).hexdigest(),
    )


def parse_keep_alive(value: Any) -> float:
    """Seconds, from a number of them or a duration such as 5m or 1h30m. A negative one is for ever."""
    if isinstance(value, str) and (found := _DURATION.fullmatch(value.strip())):
        parts = _PART.findall(value) or [(found[2], "s")]
        seconds = sum(float(number) * _UNITS[unit] for number, unit in parts) * (-1 if found[1] == "-" else 1)
    elif isinstance(value, int | float) and not isinstance(value, bool) and value == value:
        seconds = value
    else:
        raise ForerunError(
            "keep_alive must be seconds or a duration such as 5m or 1h30m, or negative for ever, "
            f"not {value!r:.80}"
        )
    return float(abs(seconds)) if 0 <= seconds < _CENTURY else math.inf
