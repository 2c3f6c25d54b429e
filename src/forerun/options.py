"""Options are defined once, as dataclass fields; the API checks them and the command line reads them."""

import math
import numbers
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from itertools import permutations
from typing import Any, NamedTuple, cast

from forerun.errors import ForerunError

MAX_GUESSES = 128  # rows in one step, for all its sequences together
QUEUE = 256  # answers that a server lets wait or run
COMPUTE_LAYOUTS = ("0123", "0213")
CACHE_LAYOUTS = ("tiled", *map("".join, permutations("0123")))


@dataclass(frozen=True)
class Spec:
    """What an option accepts. A `kind` of list or dict is checked further by the class that owns it."""

    kind: type
    help: str
    choices: tuple[str, ...] = ()
    paired: tuple[str, ...] = ()  # choices of which two may also be joined by a hyphen
    low: float = -math.inf
    high: float = math.inf

    def check(self, name: str, value: Any) -> Any:
        """The value as a plain Python one, or an error that says what would do."""
        if self.choices and value not in self.choices and not self._is_pair(value):
            also = f", or two joined by a hyphen, as in {'-'.join(self.paired[1:3])}" if self.paired else ""
            raise ForerunError(f"{name} must be one of {', '.join(self.choices)}{also}, not {value!r}")
        if self.kind is bool and not isinstance(value, bool):
            raise ForerunError(f"{name} must be True or False, not {value!r}")
        if self.kind not in (int, float):
            return value
        wanted = numbers.Integral if self.kind is int else numbers.Real
        if isinstance(value, bool) or not isinstance(value, wanted) or not self._holds(value):
            noun = "an integer" if self.kind is int else "a number"
            span = f"of {self.low} or more" if self.high == math.inf else f"from {self.low} to {self.high}"
            raise ForerunError(f"{name} must be {noun} {span}, not {value!r}")
        return cast(Any, self.kind)(value)

    def _is_pair(self, value: Any) -> bool:
        return isinstance(value, str) and all(part in self.paired for part in pair(value))

    def _holds(self, value: Any) -> bool:
        return bool(self.low <= value <= self.high)


def pair(text: str) -> tuple[str, str]:
    """The two sides of a hyphen, or the one value twice."""
    first, hyphen, second = text.partition("-")
    return first, second if hyphen else first


def option(default: Any, kind: type, help: str, **limits: Any) -> Any:
    return field(default=default, metadata={"spec": Spec(kind, help, **limits)})


def check_fields(options: Any) -> None:
    """Checks a frozen dataclass of options in place. None is allowed where it is the default."""
    for item in fields(options):
        value = getattr(options, item.name)
        if "spec" in item.metadata and not (value is None and item.default is None):
            object.__setattr__(options, item.name, item.metadata["spec"].check(item.name, value))


@dataclass(frozen=True)
class Switches:
    """Optimisations that can be turned off, to measure them or to show that they change no result."""

    prefilter: bool = True  # sample from the backend's top candidates where they prove the answer
    scan_once: bool = True  # list the cache's live tiles once a step, and not for each layer
    alignment: bool = True  # cut attention's work at output tiles; read heads that share lines together


class Budgets(NamedTuple):
    """Bytes of the host's memory and of the GPU's."""

    host: int
    card: int


@dataclass(frozen=True)
class Options:
    """How a model is loaded and run: the keyword arguments of `LLM`."""

    weights: str = option(
        "auto",
        str,
        "Weight type. auto keeps a GGUF file's types and takes q8 for a full-precision checkpoint.",
        choices=("auto", "bf16", "q8", "q4"),
    )
    kv: str = option(
        "f16",
        str,
        "Type of the cached keys and values, or one for each, as in q8-q4.",
        choices=("f16", "q8", "q4"),
        paired=("f16", "q8", "q4"),
    )
    kv_layout: str = option(
        "auto",
        str,
        "The cache's order in memory: tiled or an order of axes, or one for prompt pages and one for decode "
        "pages, as in 0213-0132. auto takes what `forerun tune` chose, or tiled.",
        choices=("auto", *CACHE_LAYOUTS),
        paired=CACHE_LAYOUTS,
    )
    compute_layout: str = option(
        "auto",
        str,
        "Attention walks positions outermost (0123) or heads (0213). auto takes the tuned one, or 0123.",
        choices=("auto", *COMPUTE_LAYOUTS),
    )
    recurrent_state: str = option(
        "f32", str, "Type of a hybrid model's recurrent state.", choices=("f32", "f16")
    )
    context: int | None = option(
        None,
        int,
        "Most tokens in a prompt and its answer. Default: the model's, or what memory holds.",
        low=1,
    )
    threads: int | None = option(
        None, int, "CPU threads. Default: the physical performance cores that it may use.", low=1, high=1024
    )
    device: str = option(
        "auto",
        str,
        "Where to run. auto puts as much as fits on a usable NVIDIA GPU, and the rest on the CPU. "
        "reference is slow NumPy.",
        choices=("auto", "cpu", "cuda", "reference"),
    )
    memory: int | str | None = option(
        None, str, "Budget for weights and cache together, such as 4GB. Default: most of what is free."
    )
    prefill_chunk: int = option(128, int, "Prompt tokens to run in one step.", low=1, high=4096)
    chat_template: str | None = option(
        None, str, "A Jinja chat template, a file that holds one, or chatml, in place of the model's."
    )
    chat_template_kwargs: Mapping[str, Any] | None = option(
        None, dict, "Extra variables for the chat template."
    )
    draft: Any = option(
        "auto",
        list[str],
        "Who guesses tokens: auto (the default), off, lookup, suffix, recycle, grammar, mtp, window, self, "
        "any smaller model, or a head that was trained for this one.",
    )
    verify: str = option(
        "coupled",
        str,
        "How guesses are checked. specinfer keeps the distribution, and the others the very text.",
        choices=("coupled", "specinfer", "naive"),
    )
    draft_weights: str = option(
        "auto",
        str,
        "Weight type of a draft model. auto is q5 if it is far smaller than the target, and else q4.",
        choices=("auto", "q4", "q5", "q8"),
    )
    draft_rows: int | None = option(
        None,
        int,
        "Guess this many tokens a step, whatever they cost. Default: as many as pay.",
        low=0,
        high=64,
    )
    draft_depth: int | None = option(None, int, "Most tokens to guess ahead.", low=1, high=64)
    draft_branches: int | None = option(None, int, "Most rival guesses for one token.", low=1, high=64)
    draft_split: float = option(
        0.0, float, "Add a second guess for one place only if it is this likely.", low=0, high=1
    )
    draft_costs: str | os.PathLike[str] | None = option(
        None,
        str,
        "A file that pins the cost curve, so that drafting repeats. A missing one is measured and written.",
    )
    attention_speculation: float | None = option(
        None,
        float,
        "Lossy: run on from a guess of attention when its relative error is at most this, such as 0.1. "
        "Default: off.",
        low=0,
    )
    attention_window: int = option(
        128,
        int,
        "A guess of attention, and the window drafter, read this many first and last positions.",
        low=1,
        high=1 << 24,
    )
    devices: str | None = option(
        None,
        str,
        "Where attention speculation runs: cpu,cpu (the default on a CPU) splits the threads in two, "
        "cuda,cuda takes two streams of a GPU, torchrun one process a device, and cpu or cuda gives the "
        "same text on one device.",
        choices=("cpu,cpu", "cuda,cuda", "torchrun", "cpu", "cuda"),
    )
    device_timeout: float = option(
        60.0,
        float,
        "Seconds that one of two devices waits for the other before it fails.",
        low=0.1,
        high=86400,
    )
    lora: str | os.PathLike[str] | None = option(
        None, str, "A LoRA adapter to merge into the weights: a PEFT folder, a GGUF file or a hub name."
    )
    disk_cache: int | str | None = option(
        None,
        str,
        "Keep up to this much of the cache on disk, such as 10GB, so that it outlives a restart. "
        "It holds the text of prompts and answers. Default: off.",
    )
    mmproj: str | os.PathLike[str] | None = option(
        None, str, "The GGUF file that holds the model's vision tower. Default: the one beside the model."
    )
    gpu_layers: int | None = option(
        None,
        int,
        "Keep only the last so many layers on the GPU, and the others on the CPU. Default: as many as fit.",
        low=0,
    )
    cpu_experts: int | None = option(
        None,
        int,
        "Beside a GPU, keep the experts of the first so many layers on the CPU. Default: as few as fit.",
        low=0,
    )
    _switches: Switches = Switches()
    _budgets: Budgets | None = None  # in place of what is free; `memory` still bounds their sum

    def __post_init__(self) -> None:
        check_fields(self)
        if self.memory is not None:
            parse_size(self.memory)
        if self.disk_cache is not None:
            parse_size(self.disk_cache, "disk_cache")
        if not isinstance(self.lora, str | os.PathLike | None):
            raise ForerunError(f"lora must be a path or a hub name, not {self.lora!r}")
        if not isinstance(self.mmproj, str | os.PathLike | None):
            raise ForerunError(f"mmproj must be the path of a file, not {self.mmproj!r}")
        if not isinstance(self.draft_costs, str | os.PathLike | None):
            raise ForerunError(f"draft_costs must be the path of a file, not {self.draft_costs!r}")
        if "\0" in str(self.draft_costs):
            raise ValueError("draft_costs holds a null character")
        if not isinstance(self.chat_template, str | None):
            raise ForerunError(f"chat_template must be a string, not {self.chat_template!r}")
        if not isinstance(self.chat_template_kwargs, Mapping | None):
            raise ForerunError(f"chat_template_kwargs must be a mapping, not {self.chat_template_kwargs!r}")

    @property
    def switches(self) -> Switches:
        """The field's own name is private, since it is no option of the public API."""
        return self._switches

    @property
    def budgets(self) -> Budgets | None:
        return self._budgets

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "Options":
        names = [item.name for item in fields(cls)]
        for name in keywords.keys() - names:
            close = get_close_matches(name, names, n=1)
            raise ForerunError(
                f"there is no option {name!r}" + (f"; did you mean {close[0]!r}?" if close else "")
            )
        return cls(**keywords)


def parse_size(size: int | str, name: str = "memory") -> int:
    """Bytes, from a count or from text such as 512MB (powers of 1000) or 4GiB and 4G (powers of 1024)."""
    found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])(ib|b)?|b)?", str(size).strip().lower())
    if not found:
        raise ForerunError(f"{name} must be a size such as 4GB or 512MiB, not {size!r}")
    number, prefix, suffix = found.groups()
    base: int = 1000 if suffix == "b" else 1024
    return int(float(number) * base ** " kmgt".index(prefix or " "))


def format_size(size: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6)):
        if size >= scale:
            return f"{size / scale:.3g} {unit}" if size < 999 * scale else f"{size / scale:.0f} {unit}"
    return f"{size / 1e3:.0f} kB"
