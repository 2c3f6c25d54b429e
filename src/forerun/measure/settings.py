"""What `bench` measures, and for how long."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from forerun.errors import ForerunError
from forerun.options import Options, Spec, Switches, check_fields, option

SECTIONS = ("startup", "memory", "decode", "prefill", "rows", "python")
FIRST_TOKEN = "first-token"
ROUNDS = 5
SWITCHES = tuple(item.name.replace("_", "-") for item in fields(Switches))


class Heads(NamedTuple):
    kv_heads: int
    head_size: int
    group: int  # query heads to a KV head

    def __str__(self) -> str:
        return "x".join(map(str, self))


def given(group: Any) -> list[str]:
    """The options of a group that differ from their defaults."""
    return [x.name for x in fields(group) if "spec" in x.metadata and getattr(group, x.name) != x.default]


def unused_undrafted(options: Options) -> list[str]:
    """The given options that mean nothing to plain decoding of token ids."""
    names = [name for name in given(options) if name.startswith(("draft", "verify", "chat_"))]
    return [name for name in names if name != "draft" or options.draft not in ("off", ["off"])]


def refuse(names: Sequence[str], mode: str, but: Collection[str] = ()) -> None:
    for name in names:
        if name not in but:
            raise ForerunError(f"--{name.replace('_', '-')} has no effect {mode}; leave it out")


def parse_depth(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,8})([kK]?)", text.strip())
    depth = int(found[1]) * (1024 if found[2] else 1) if found else 0
    if not 8 <= depth <= 1 << 24:
        raise ForerunError(f"depth must be a count from 8 to 16384K, such as 7000 or 16K, not {text!r}")
    return depth


def _parse_heads(text: str) -> Heads:
    found = re.fullmatch(r"([1-9][0-9]{0,2})x([1-9][0-9]{1,2})(?:x([1-9][0-9]?))?", text)
    if not found or int(found[2]) % 16 or int(found[2]) > 512:
        raise ForerunError(
            "a shape is KV heads, head size (a multiple of 16, up to 512) and query heads to a KV head, "
            f"such as 8x128x4, not {text!r}"
        )
    return Heads(int(found[1]), int(found[2]), int(found[3] or 1))


def listed(values: Sequence[str] | None) -> list[str]:
    return [item.strip() for value in values or () for item in value.split(",")]


@dataclass(frozen=True, kw_only=True)
class BenchSettings:
    only: Sequence[str] | None = option(
        None,
        list[str],
        f"Run only these sections, separated by commas: {', '.join(SECTIONS)}. Or, by itself, {FIRST_TOKEN}.",
    )
    rounds: int | None = option(
        None, int, f"Timed rounds, after a warm-up. Default: {ROUNDS}, or 1 with --prompts.", low=1, high=1000
    )
    decode_tokens: int = option(64, int, "Tokens to time in decode, after the first.", low=1)
    prefill_tokens: int = option(512, int, "Tokens in the prompt that prefill times.", low=1)
    peer: str | Sequence[str] | None = option(
        None,
        list[str],
        "Compare with llama.cpp: the word llama.cpp for the llama_cpp package installed here, the path of a "
        "Python that has it, or the URL of a llama-server on this machine. With --prompts, +lookup after "
        "the first two turns on the package's prompt lookup.",
    )

    def __post_init__(self) -> None:
        check_fields(self)
        if self.only:
            section = Spec(str, "", choices=(*SECTIONS, FIRST_TOKEN))
            object.__setattr__(self, "only", tuple(section.check("only", x) for x in listed(self.only)))
            if FIRST_TOKEN in self.only and (self.wants(*SECTIONS) or self.peer):
                raise ForerunError(f"{FIRST_TOKEN} runs by itself; leave out other sections and peers")

    @property
    def peers(self) -> list[str]:
        return [self.peer] if isinstance(self.peer, str) else list(dict.fromkeys(self.peer or ()))

    def wants(self, *sections: str) -> bool:
        return any(section in (self.only or SECTIONS) for section in sections)


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The benchmark of drafting."""

    prompts: str | None = option(
        None, str, "Measure drafting on the prompts of a JSON Lines file, or on forerun's own: builtin."
    )
    task: Sequence[str] | None = option(None, list[str], "Take only these tasks, separated by commas.")
    per_task: int | None = option(None, int, "Take only the first N prompts of each task.", low=1)
    max_tokens: int = option(128, int, "Most tokens in an answer.", low=2)
    temperature: float | None = option(
        None, float, "Default: 0, or both 0.7 and 1 with --compare-verify.", low=0, high=1000
    )
    seed: int = option(0, int, "The first round's seed; each round adds one.", low=0, high=2**31)
    concurrency: int | None = option(
        None, int, "Prompts at once. Default: 1, or up to 8 with --compare-verify.", low=1, high=64
    )
    drafters: Sequence[str] | None = option(
        None, list[str], "An arm to compare with off, such as auto or lookup+recycle. Default: --draft."
    )
    compare_verify: bool = option(
        False, bool, "Compare coupled, specinfer and naive, with one drafter and one shape of tree."
    )

    def __post_init__(self) -> None:
        check_fields(self)

    def check_against(self, settings: BenchSettings) -> None:
        """Refuses a flag that would have no effect."""
        names = given(self)
        if settings.wants(FIRST_TOKEN):
            usable = ("prompts", "task", "per_task", "drafters") if self.prompts else ("drafters",)
            names, remedy = [x for x in names if x not in usable], f"has no effect on {FIRST_TOKEN} here"
        elif self.prompts is None:
            remedy = "needs prompts; add --prompts FILE or --prompts builtin"
        elif settings.only:
            raise ForerunError(f"with --prompts, --only takes {FIRST_TOKEN} alone; leave one of them out")
        elif settings.peer and (self.compare_verify or (self.concurrency or 1) > 1):
            raise ForerunError("a peer runs one prompt at a time; leave out --concurrency, --compare-verify")
        else:
            return
        if names:
            raise ForerunError(f"--{names[0].replace('_', '-')} {remedy}")


@dataclass(frozen=True, kw_only=True)
class LongContext:
    """The benchmarks of attention, of a deep cache, and of the switches."""

    attention: bool = option(False, bool, "Measure the attention op alone on a synthetic cache. No MODEL.")
    depth: Sequence[str] | None = option(
        None,
        list[str],
        "Measure with this many tokens in the cache, such as 7000 or 16K. --attention and --mesh take "
        "several, separated by commas.",
    )
    fill: bool = option(True, bool, "With --depth, run the whole prompt; or else make a cache of copies.")
    shape: Sequence[str] | None = option(
        None, list[str], "For --attention: KV heads, head size and query heads to a KV head, as in 8x128x4."
    )
    kv_types: Sequence[str] | None = option(
        None, list[str], "For --attention: the types to compare. Default: f16,q8,q4, or f16 and --kv."
    )
    ab: str | None = option(None, str, "Compare an optimisation on and off.", choices=SWITCHES)
    mesh: str | None = option(
        None,
        str,
        "Measure attention speculation on --text, at each --depth (2K,7K).",
        choices=("all", "quality", "speed"),
    )
    trace: str | None = option(
        None, str, "With --mesh or --attention-speculation, write both devices' timeline for Perfetto."
    )

    def __post_init__(self) -> None:
        check_fields(self)
        depths, shapes = self.depths, self.shapes
        if not (self.attention or self.mesh) and len(depths) > 1:
            raise ForerunError("a model is measured at one depth; give one, or add --attention")
        if not self.attention and (shapes or self.kv_types):
            raise ForerunError("--shape and --kv-types need --attention")
        if not self.fill and (self.attention or self.ab or not depths):
            raise ForerunError("--no-fill needs --depth, with neither --attention nor --ab")
        if self.attention and self.ab == "prefilter":
            raise ForerunError("the prefilter is no part of attention; give a MODEL in place of --attention")

    @property
    def depths(self) -> list[int]:
        return sorted({parse_depth(text) for text in listed(self.depth)})

    @property
    def shapes(self) -> list[Heads]:
        return list(dict.fromkeys(map(_parse_heads, listed(self.shape))))

    def types(self, options: Options) -> list[str]:
        usual = ["f16", "q8", "q4"] if options.kv == "f16" else ["f16", options.kv]
        return list(dict.fromkeys(Options(kv=kv).kv for kv in listed(self.kv_types) or usual))

    def check_against(self, settings: BenchSettings, workload: Workload, options: Options) -> None:
        """Refuses a flag that would have no effect."""
        guesses = options.attention_speculation is not None
        if self.trace and not guesses:
            raise ForerunError("--trace draws two devices; add --attention-speculation, or --mesh")
        if self.trace and options.devices in ("cpu", "cuda"):
            raise ForerunError(
                f"--trace draws two devices, and {options.devices} is one; leave out --devices"
            )
        if self.trace and not self.depth:
            refuse(["trace"], "with --prompts" if workload.prompts else f"with --only {FIRST_TOKEN}")
        if self.attention:
            usable = ("rounds", "threads", "kv_layout", "compute_layout", "" if self.kv_types else "kv")
            refuse([*given(settings), *given(workload), *given(options)], "with --attention", but=usable)
            return
        mode = "with --ab" if self.ab else "with --attention-speculation" if guesses else "with --depth"
        if self.ab and guesses:
            raise ForerunError("--ab compares exact runs; leave out --attention-speculation")
        if guesses and self.depths[0] < 2 * options.attention_window:
            raise ForerunError(
                f"attention is exact below {2 * options.attention_window} tokens; "
                "raise depth, or lower attention_window"
            )
        refuse([*given(workload), *unused_undrafted(options)], mode)
        if self.ab and settings.peer:
            refuse(["peer"], mode)
        if self.ab not in (None, "prefilter") and options.device == "reference":
            raise ForerunError(f"the reference backend has no {self.ab}; leave out --device")
        if not {*(settings.only or ())} <= {"decode", "prefill"}:
            raise ForerunError(f"{mode}, --only takes decode or prefill")
