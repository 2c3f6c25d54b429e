"""The settings of the benchmarks that time a model's steps, or its kernels alone."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields

from forerun.errors import ForerunError
from forerun.measure.flags.base import (
    DECODE_TOKENS,
    LAYOUTS,
    MESH,
    MODEL_OPTIONS,
    PEER,
    PREFILL_TOKENS,
    TRACE,
    UNDRAFTED,
    BenchSettings,
    given,
    list_option,
    only_option,
    refuse,
)
from forerun.measure.flags.parsers import Heads, listed, one_depth, parse_depths, parse_heads
from forerun.options import Options, Switches, option

SWITCHES = tuple(item.name.replace("_", "-") for item in fields(Switches))
_WINDOWS_DEEP = 16
_AB = option(None, str, "The optimisation to compare on and off.", choices=SWITCHES)


@dataclass(frozen=True, kw_only=True)
class SpeedSettings(BenchSettings):
    """Speed and memory, beside the machine's limits and peers."""

    OPTIONS = MODEL_OPTIONS - {"attention_speculation"}  # its prompts are too short for a guess
    SECTIONS = ("startup", "memory", "decode", "prefill", "rows", "python")

    only: Sequence[str] | None = only_option(SECTIONS)
    decode_tokens: int = DECODE_TOKENS
    prefill_tokens: int = PREFILL_TOKENS
    peer: Sequence[str] | None = PEER


@dataclass(frozen=True, kw_only=True)
class DeepSettings(BenchSettings):
    """What the benchmarks of a model with a deep cache share."""

    OPTIONS = UNDRAFTED
    SECTIONS = ("decode", "prefill")

    depth: Sequence[str] | None = option(None, list[str], "Tokens in the cache, such as 7000 or 16K.")
    only: Sequence[str] | None = only_option(SECTIONS)
    decode_tokens: int = DECODE_TOKENS
    prefill_tokens: int = PREFILL_TOKENS


@dataclass(frozen=True, kw_only=True)
class DepthSettings(DeepSettings):
    """Decode and prefill with a deep cache."""

    fill: bool = option(True, bool, "Run the whole prompt; or else make a cache of copies.")
    peer: Sequence[str] | None = PEER
    trace: str | None = TRACE

    def check(self, options: Options) -> None:
        super().check(options)
        guesses, exact = options.attention_speculation is not None, 2 * options.attention_window
        if self.trace and not guesses:
            raise ForerunError("--trace draws two devices; add --attention-speculation")
        if self.trace and options.devices in ("cpu", "cuda"):
            raise ForerunError(
                f"--trace draws two devices, and {options.devices} is one; leave out --devices"
            )
        if not self.depth and not (guesses and self.fill):
            raise ForerunError(
                "give --depth, such as 7000 or 16K" if self.fill else "--no-fill needs --depth"
            )
        if self.tokens(options) < exact and guesses:
            raise ForerunError(
                f"attention is exact below {exact} tokens; raise depth, or lower attention_window"
            )

    def tokens(self, options: Options) -> int:
        return one_depth(self.depth or [str(_WINDOWS_DEEP * options.attention_window)]) or 0


@dataclass(frozen=True, kw_only=True)
class SwitchSettings(DeepSettings):
    """An optimisation on and off, on a model."""

    ab: str | None = _AB

    def check(self, options: Options) -> None:
        super().check(options)
        one_depth(self.depth)
        if self.ab is None:
            raise ForerunError(f"give --ab one of {', '.join(SWITCHES)}")
        if options.attention_speculation is not None:
            raise ForerunError("--ab compares exact runs; leave out --attention-speculation")
        if self.ab != "prefilter" and options.device == "reference":
            raise ForerunError(f"the reference backend has no {self.ab}; leave out --device")


@dataclass(frozen=True, kw_only=True)
class AttentionSettings(BenchSettings):
    """The attention op alone, on a synthetic cache. No model."""

    OPTIONS = LAYOUTS | {"threads", "kv"}

    depth: Sequence[str] | None = list_option("Tokens in the cache", "16K,64K,128K,240K, or 16K with --ab")
    shape: Sequence[str] | None = list_option("KV heads x head size x group", "4x256x6,8x128x4,32x64")
    kv_types: Sequence[str] | None = list_option("The types to compare", "f16,q8,q4, or f16 and --kv")
    ab: str | None = _AB

    def check(self, options: Options) -> None:
        _ = self.depths, self.shapes
        if self.ab == "prefilter":
            raise ForerunError("the prefilter is no part of attention; compare it on a MODEL")
        if self.kv_types:
            refuse(given(options, among=["kv"]), "with --kv-types")

    @property
    def depths(self) -> list[int]:
        return parse_depths(self.depth or ["16K" if self.ab else "16K,64K,128K,240K"])

    @property
    def shapes(self) -> list[Heads]:
        return list(dict.fromkeys(map(parse_heads, listed(self.shape or ["4x256x6,8x128x4,32x64"]))))

    def types(self, options: Options) -> list[str]:
        usual = ["f16", "q8", "q4"] if options.kv == "f16" else ["f16", options.kv]
        return list(dict.fromkeys(Options(kv=kv).kv for kv in listed(self.kv_types) or usual))


@dataclass(frozen=True, kw_only=True)
class CoresSettings(BenchSettings):
    """A simulation of many cores, from the times of real steps' tasks."""

    OPTIONS = MODEL_OPTIONS - MESH - {"threads"}

    cores: Sequence[str] | None = list_option("The numbers of threads", "8,16,64")
    bandwidth: float = option(100.0, float, "GB/s that they can read together.", low=1, high=100_000)
    depth: Sequence[str] | None = option(None, list[str], "Tokens in the cache. Default: 256.")

    def check(self, options: Options) -> None:
        _ = self.counts, self.tokens

    @property
    def counts(self) -> list[int]:
        counts = listed(self.cores or ["8,16,64"])
        if not counts or not all(re.fullmatch("[0-9]{1,4}", x) and 1 <= int(x) <= 1024 for x in counts):
            raise ForerunError("--cores takes numbers from 1 to 1024, such as 8,16,64")
        return list(dict.fromkeys(map(int, counts)))

    @property
    def tokens(self) -> int:
        return one_depth(self.depth or ["256"]) or 0


@dataclass(frozen=True, kw_only=True)
class GpuSettings(BenchSettings):
    """Checks and times of the CUDA backend. No model."""

    OPTIONS = ()

    report: str | None = option(None, str, "Write the report to this file too.")

    def check(self, options: Options) -> None:
        from forerun.backends.cuda.choice import obstacle  # the layers below load only when they are needed

        if cause := obstacle():
            raise ForerunError(f"this benchmark needs a GPU, but {cause}")
