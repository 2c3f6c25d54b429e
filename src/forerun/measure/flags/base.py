"""What the settings share: common flags, and the refusal of an option that would have no effect."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from forerun.errors import ForerunError
from forerun.measure.flags.parsers import listed
from forerun.options import Options, Spec, check_fields, option

ROUNDS = 5
BUILTIN = "builtin"

MODEL_OPTIONS = {item.name for item in fields(Options)} - {"disk_cache"}  # a request starts with no memory
UNDRAFTED = {name for name in MODEL_OPTIONS if not name.startswith(("draft", "verify", "chat_"))}
MESH = {"attention_speculation", "attention_window", "devices"}
LAYOUTS = {"kv_layout", "compute_layout"}

# The flags that several benchmarks share.
DECODE_TOKENS = option(64, int, "Tokens to time in decode, after the first.", low=1)
PREFILL_TOKENS = option(512, int, "Tokens in the prompt that prefill times.", low=1)
MAX_TOKENS = option(128, int, "Most tokens in an answer.", low=2)
DRAFTERS = option(None, list[str], "An arm to compare with off, such as auto or lookup+recycle.")
TRACE = option(None, str, "Write both devices' timeline of attention speculation, for Perfetto.")
PEER = option(
    None,
    list[str],
    "Compare with llama.cpp: the word llama.cpp for the llama_cpp package installed here, the path of a "
    "Python that has it, or the URL of a llama-server on this machine. For drafting, +lookup after the "
    "first two turns on the package's prompt lookup.",
)


def list_option(what: str, usual: str) -> Any:
    return option(None, list[str], f"{what}, separated by commas. Default: {usual}.")


def only_option(sections: Sequence[str]) -> Any:
    return list_option("The sections to run", ",".join(sections))


@dataclass(frozen=True, kw_only=True)
class BenchSettings:
    """What every benchmark takes."""

    OPTIONS: ClassVar[Collection[str]] = MODEL_OPTIONS  # those of the model that have an effect on it
    SECTIONS: ClassVar[tuple[str, ...]] = ()  # what its `only` may name

    rounds: int | None = option(
        None, int, f"Timed rounds. Default: {ROUNDS}, or 1 on prompts and in the gate.", low=1, high=1000
    )

    def __post_init__(self) -> None:
        check_fields(self)

    def check(self, options: Options) -> None:
        """Refuses what cannot be read, cannot work or would have no effect, before anything is loaded."""
        for section in listed(getattr(self, "only", None)):
            Spec(str, "", choices=self.SECTIONS).check("a section", section)

    def wants(self, *sections: str) -> bool:
        return any(x in (listed(getattr(self, "only", None)) or self.SECTIONS) for x in sections)


def given(*groups: Any, among: Collection[str] | None = None) -> list[str]:
    """The options of these groups that differ from their defaults: all of them, or those `among` some."""
    options = [(x, getattr(group, x.name)) for group in groups for x in fields(group) if "spec" in x.metadata]
    return [x.name for x, value in options if value != x.default and (among is None or x.name in among)]


def unused(options: Options, usable: Collection[str], *, undrafted: bool) -> list[str]:
    """The given options that are not usable. Asking for no draft is no mistake where there is none."""
    needless = "draft" if undrafted and options.draft in ("off", ["off"]) else None
    return [name for name in given(options) if name not in usable and name != needless]


def refuse(names: Iterable[str], mode: str) -> None:
    for name in names:
        raise ForerunError(f"--{name.replace('_', '-')} has no effect {mode}; leave it out")
