"""What each benchmark, the tuner and the evaluation may be asked. A field is a flag; a docstring is help."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from forerun.errors import ForerunError
from forerun.options import Options, Spec, Switches, check_fields, option

ROUNDS = 5
SWITCHES = tuple(item.name.replace("_", "-") for item in fields(Switches))
BUILTIN = "builtin"
LIBRARY = "library"
TUNED_DEPTH, LEAST_TUNED_DEPTH = 4096, 128
# The options that a record of the gate fixes, and what else shapes a new record.
RECORDED = (
    *("weights", "kv", "recurrent_state", "prefill_chunk", "verify", "attention_window"),
    *("draft_weights", "draft_rows", "draft_depth", "draft_branches", "draft_split"),
)
ASKING = ("depth", "max_tokens", "drafters", "chat_template", "chat_template_kwargs")

_OPTIONS = {item.name for item in fields(Options)} - {"disk_cache"}  # a request starts with no memory
_UNDRAFTED = {name for name in _OPTIONS if not name.startswith(("draft", "verify", "chat_"))}
_MESH = {"attention_speculation", "attention_window", "devices"}
_LAYOUTS = {"kv_layout", "compute_layout"}
_WINDOWS_DEEP = 16

# The flags that several benchmarks share.
_DECODE_TOKENS = option(64, int, "Tokens to time in decode, after the first.", low=1)
_PREFILL_TOKENS = option(512, int, "Tokens in the prompt that prefill times.", low=1)
_MAX_TOKENS = option(128, int, "Most tokens in an answer.", low=2)
_TASK = option(None, list[str], "Take only these tasks, separated by commas.")
_PER_TASK = option(None, int, "Take only the first N prompts of each task.", low=1)
_DRAFTERS = option(None, list[str], "An arm to compare with off, such as auto or lookup+recycle.")
_AB = option(None, str, "The optimisation to compare on and off.", choices=SWITCHES)
_TRACE = option(None, str, "Write both devices' timeline of attention speculation, for Perfetto.")
_PEER = option(
    None,
    list[str],
    "Compare with llama.cpp: the word llama.cpp for the llama_cpp package installed here, the path of a "
    "Python that has it, or the URL of a llama-server on this machine. For drafting, +lookup after the "
    "first two turns on the package's prompt lookup.",
)


def _list(what: str, usual: str) -> Any:
    return option(None, list[str], f"{what}, separated by commas. Default: {usual}.")


def _only(sections: Sequence[str]) -> Any:
    return _list("The sections to run", ",".join(sections))


@dataclass(frozen=True)
class Heads:
    kv_heads: int
    head_size: int
    group: int  # query heads to a KV head

    def __str__(self) -> str:
        return f"{self.kv_heads}x{self.head_size}x{self.group}"


@dataclass(frozen=True, kw_only=True)
class BenchSettings:
    """What every benchmark takes."""

    OPTIONS: ClassVar[Collection[str]] = _OPTIONS  # those of the model that have an effect on it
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


@dataclass(frozen=True, kw_only=True)
class SpeedSettings(BenchSettings):
    """Speed and memory, beside the machine's limits and peers."""

    OPTIONS = _OPTIONS - {"attention_speculation"}  # its prompts are too short for a guess
    SECTIONS = ("startup", "memory", "decode", "prefill", "rows", "python")

    only: Sequence[str] | None = _only(SECTIONS)
    decode_tokens: int = _DECODE_TOKENS
    prefill_tokens: int = _PREFILL_TOKENS
    peer: Sequence[str] | None = _PEER


@dataclass(frozen=True, kw_only=True)
class DeepSettings(BenchSettings):
    """What the benchmarks of a model with a deep cache share."""

    OPTIONS = _UNDRAFTED
    SECTIONS = ("decode", "prefill")

    depth: Sequence[str] | None = option(None, list[str], "Tokens in the cache, such as 7000 or 16K.")
    only: Sequence[str] | None = _only(SECTIONS)
    decode_tokens: int = _DECODE_TOKENS
    prefill_tokens: int = _PREFILL_TOKENS


@dataclass(frozen=True, kw_only=True)
class DepthSettings(DeepSettings):
    """Decode and prefill with a deep cache."""

    fill: bool = option(True, bool, "Run the whole prompt; or else make a cache of copies.")
    peer: Sequence[str] | None = _PEER
    trace: str | None = _TRACE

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

    OPTIONS = _LAYOUTS | {"threads", "kv"}

    depth: Sequence[str] | None = _list("Tokens in the cache", "16K,64K,128K,240K, or 16K with --ab")
    shape: Sequence[str] | None = _list("KV heads x head size x group", "4x256x6,8x128x4,32x64")
    kv_types: Sequence[str] | None = _list("The types to compare", "f16,q8,q4, or f16 and --kv")
    ab: str | None = _AB

    def check(self, options: Options) -> None:
        _ = self.depths, self.shapes
        if self.ab == "prefilter":
            raise ForerunError("the prefilter is no part of attention; compare it on a MODEL")
        if self.kv_types:
            refuse(given(options, among=["kv"]), "with --kv-types")

    @property
    def depths(self) -> list[int]:
        return _depths(self.depth or ["16K" if self.ab else "16K,64K,128K,240K"])

    @property
    def shapes(self) -> list[Heads]:
        return list(dict.fromkeys(map(_heads, listed(self.shape or ["4x256x6,8x128x4,32x64"]))))

    def types(self, options: Options) -> list[str]:
        usual = ["f16", "q8", "q4"] if options.kv == "f16" else ["f16", options.kv]
        return list(dict.fromkeys(Options(kv=kv).kv for kv in listed(self.kv_types) or usual))


@dataclass(frozen=True, kw_only=True)
class DraftingSettings(BenchSettings):
    """Decoding with each drafter and peer, on the same prompts."""

    prompts: str = option(BUILTIN, str, f"A JSON Lines file of prompts, or forerun's own: {BUILTIN}.")
    task: Sequence[str] | None = _TASK
    per_task: int | None = _PER_TASK
    max_tokens: int = _MAX_TOKENS
    temperature: float | None = option(
        None, float, "Default: 0, or both 0.7 and 1 with --compare-verify.", low=0, high=1000
    )
    seed: int = option(0, int, "The first round's seed; each round adds one.", low=0, high=2**31)
    concurrency: int | None = option(
        None, int, "Prompts at once. Default: 1, or up to 8 with --compare-verify.", low=1, high=64
    )
    drafters: Sequence[str] | None = _DRAFTERS
    compare_verify: bool = option(
        False, bool, "Compare coupled, specinfer and naive, with one drafter and one shape of tree."
    )
    peer: Sequence[str] | None = _PEER

    def check(self, options: Options) -> None:
        if self.peer and (self.compare_verify or (self.concurrency or 1) > 1):
            raise ForerunError("a peer runs one prompt at a time; leave out --concurrency, --compare-verify")


@dataclass(frozen=True, kw_only=True)
class FirstTokenSettings(BenchSettings):
    """Whether drafting delays the first token."""

    prompts: str | None = option(
        None, str, f"A JSON Lines file of prompts, or {BUILTIN}. Default: a passage."
    )
    task: Sequence[str] | None = _TASK
    per_task: int | None = _PER_TASK
    prefill_tokens: int = _PREFILL_TOKENS
    drafters: Sequence[str] | None = _DRAFTERS

    def check(self, options: Options) -> None:
        if not self.prompts:
            refuse(given(self, among=["task", "per_task"]), "without --prompts")


@dataclass(frozen=True, kw_only=True)
class GrammarSettings(BenchSettings):
    """Decoding under a schema or tools, against the same tokens with no grammar."""

    OPTIONS = _UNDRAFTED - _MESH | {"chat_template", "chat_template_kwargs"}
    SECTIONS = ("schema", "tools", "call")

    only: Sequence[str] | None = _only(SECTIONS)
    max_tokens: int = _MAX_TOKENS
    temperature: float = option(0.0, float, "Sampling is from the whole distribution.", low=0, high=1000)


@dataclass(frozen=True, kw_only=True)
class RestartSettings(BenchSettings):
    """The first token of a new process, with and without its prompt in the disk cache."""

    prefill_tokens: int = option(8000, int, "Tokens in the prompt.", low=2)


@dataclass(frozen=True, kw_only=True)
class CoresSettings(BenchSettings):
    """A simulation of many cores, from the times of real steps' tasks."""

    OPTIONS = _OPTIONS - _MESH - {"threads"}

    cores: Sequence[str] | None = _list("The numbers of threads", "8,16,64")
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
class LibrarySettings(BenchSettings):
    """What the benchmarks share whose peers are given texts or pictures, and not tokens."""

    LIBRARY: ClassVar[str]  # the peer that is not llama.cpp

    peer: Sequence[str] | None = option(
        None,
        list[str],
        "Compare with a package that is installed here, by its name, or with the llama_cpp of the Python at "
        "this path.",
    )
    peer_file: Sequence[str] | None = option(None, list[str], "A GGUF file of the model, for llama.cpp.")

    def check(self, options: Options) -> None:
        super().check(options)
        if self.peer_file and {*(self.peer or ())} <= {self.LIBRARY}:
            raise ForerunError("--peer-file is for llama.cpp; add --peer llama.cpp")


@dataclass(frozen=True, kw_only=True)
class PictureSettings(LibrarySettings):
    """The time to the first token after a picture, beside transformers and llama.cpp."""

    LIBRARY = "transformers"
    OPTIONS = _OPTIONS - _MESH

    image: str | None = option(None, str, "A picture's file. Default: a drawing of 1024 by 768 pixels.")


@dataclass(frozen=True, kw_only=True)
class EmbedSettings(LibrarySettings):
    """Texts embedded a second, beside sentence-transformers and llama.cpp."""

    LIBRARY = "sentence-transformers"
    OPTIONS = ("weights", "threads", "device", "memory", "context")
    SECTIONS = ("batch", "passages", "single")

    only: Sequence[str] | None = _only(SECTIONS)
    texts: str | None = option(None, str, "A file with a text on each line. Default: some that ship.")
    count: int = option(128, int, "Texts in the batch. The other sections take a quarter as many.", low=1)

    def check(self, options: Options) -> None:
        super().check(options)
        if self.texts is not None and "passages" in listed(self.only):
            raise ForerunError("the passages are the shipped ones; with --texts, ask for batch or single")


@dataclass(frozen=True, kw_only=True)
class MeshSettings(BenchSettings):
    """The quality and speed of attention speculation."""

    OPTIONS = _UNDRAFTED - _MESH
    SECTIONS = ("quality", "speed")

    text: str | None = option(None, str, "A file of real text, longer than the greatest depth.")
    only: Sequence[str] | None = _only(SECTIONS)
    depth: Sequence[str] | None = _list("Tokens in the cache", "2K,7K")
    tolerances: Sequence[str] | None = _list("Values of --attention-speculation", "0.05,0.1,0.2,0.3")
    windows: Sequence[str] | None = _list("Values of --attention-window", "128,256,512")
    scored_tokens: int = option(192, int, "Tokens to score at each depth.", low=1)
    facts: int = option(4, int, "Facts to plant for each depth, and ask for.", low=0)
    plot: str | None = option(None, str, "Draw the quality to a .png, .svg or .pdf file.")
    decode_tokens: int = _DECODE_TOKENS
    trace: str | None = _TRACE

    def check(self, options: Options) -> None:
        super().check(options)
        _ = self.depths, self.tolerance_values, self.window_values
        own = {"quality": ("scored_tokens", "facts", "plot"), "speed": ("rounds", "decode_tokens", "trace")}
        for section, names in own.items():
            if not self.wants(section):
                refuse(given(self, among=names), f"unless {section} is measured")
        if self.text is None:
            raise ForerunError("hit rates depend on the text; give a file of real text with --text")

    @property
    def depths(self) -> list[int]:
        return _depths(self.depth or ["2K,7K"])

    @property
    def tolerance_values(self) -> list[float]:
        return _numbers("tolerances", self.tolerances or ["0.05,0.1,0.2,0.3"], Spec(float, "", low=0))

    @property
    def window_values(self) -> list[int]:
        return _numbers("windows", self.windows or ["128,256,512"], Spec(int, "", low=1, high=1 << 24))


@dataclass(frozen=True, kw_only=True)
class ServingSettings(BenchSettings):
    """Servers, as their clients see them."""

    SECTIONS = ("one", "many", "turn", "pause")

    url: Sequence[str] | None = option(
        None,
        list[str],
        f"An OpenAI-compatible server on this machine; the word {LIBRARY} stands for MODEL loaded here. "
        "After either, +off turns speculation off and +logprobs asks for five log-probabilities.",
    )
    only: Sequence[str] | None = _only(SECTIONS)
    decode_tokens: int = _DECODE_TOKENS
    clients: int = option(8, int, "How many clients ask at once.", low=2, high=256)
    long_prompt: int = option(1024, int, "Tokens in the prompt that interrupts a stream.", low=16)

    def check(self, options: Options) -> None:
        super().check(options)
        if not self.url:
            raise ForerunError(f"give a server's --url, or --url {LIBRARY}")


@dataclass(frozen=True, kw_only=True)
class GateSettings(BenchSettings):
    """Whether this build answers and drafts as an earlier one did."""

    OPTIONS = _LAYOUTS | {*RECORDED, *ASKING, "threads", "device", "memory"}

    baseline: str | None = option(None, str, "Hold this build to the record in this file.")
    save: str | None = option(None, str, "Save a record. With a baseline, only if the results held.")
    bound: float | None = option(
        None, float, "How far a log-probability may move. Default: 0, the same bits.", low=0, high=100
    )
    depth: Sequence[str] | None = option(None, list[str], "Tokens before each question. Default: 1100.")
    max_tokens: int = _MAX_TOKENS
    drafters: Sequence[str] | None = _DRAFTERS

    def check(self, options: Options) -> None:
        one_depth(self.depth)
        if self.baseline is not None:
            refuse(given(self, options, among=ASKING), "with a record, which holds the questions")
        elif self.bound is not None:
            raise ForerunError("--bound needs a record to compare with")
        elif self.save is None:
            raise ForerunError("give a record with --baseline FILE, or make one with --save FILE")


@dataclass(frozen=True, kw_only=True)
class GpuSettings(BenchSettings):
    """Checks and times of the CUDA backend. No model."""

    OPTIONS = ()

    report: str | None = option(None, str, "Write the report to this file too.")

    def check(self, options: Options) -> None:
        from forerun.backends.cuda.choice import obstacle  # the layers below load only when they are needed

        if cause := obstacle():
            raise ForerunError(f"this benchmark needs a GPU, but {cause}")


@dataclass(frozen=True, kw_only=True)
class TuneSettings:
    seconds: float = option(60, float, "Start no further layout of the sweep after this long.", low=0)
    depth: int | None = option(
        None, int, f"Tokens in the cache. Default: {TUNED_DEPTH}, or what fits.", low=LEAST_TUNED_DEPTH
    )
    finalists: int = option(3, int, "Layouts to confirm end to end, beside the default.", low=1, high=16)
    rounds: int = option(ROUNDS, int, "Rounds of the confirmation.", low=3, high=1000)
    save: bool = option(True, bool, "Save the winner, for the layout auto to find.")
    plot: str | None = option(None, str, "Draw the results to a .png, .svg or .pdf file.")

    def __post_init__(self) -> None:
        check_fields(self)

    def check(self, options: Options) -> None:
        if options.device in ("reference", "cuda"):
            raise ForerunError(f"the {options.device} backend has no layouts to tune; leave out --device")
        refuse(unused(options, _UNDRAFTED - _MESH - _LAYOUTS - {"device_timeout"}, undrafted=True), "on tune")


@dataclass(frozen=True, kw_only=True)
class EvalSettings:
    baseline: Sequence[str] | None = option(
        None,
        list[str],
        "How the baseline differs, such as kv=f16,weights=bf16 or model=other.gguf; or none. "
        "Default: the same model with bf16 weights or a GGUF file's own, and an f16 cache.",
    )
    text: str | None = option(
        None, str, f"A text file to score, or {BUILTIN}, which is the default if nothing else is asked for."
    )
    tokens: int | None = option(None, int, "Take only the first N tokens of the text.", low=2)
    depth: int = option(
        1, int, "Tokens at the start of each context that are prefilled and not scored.", low=1
    )
    stepwise: bool = option(False, bool, "Score one token a step, as decoding runs, and not in chunks.")
    references: str | None = option(
        None, str, "Measure ROUGE on a JSON Lines file with a prompt and a reference on each line."
    )
    max_tokens: int = option(128, int, "Most tokens in an answer to a prompt.", low=1)
    retrieval: Sequence[int] | None = option(
        None, list[int], "Plant a fact in a prompt of this many tokens, and ask for it."
    )
    places: int = option(5, int, "Places to plant it at, evenly from start to end.", low=1, high=1000)

    def __post_init__(self) -> None:
        check_fields(self)
        for length in self.retrieval or ():
            Spec(int, "", low=1).check("retrieval", length)
        for names, used, needed in (
            (("tokens", "depth", "stepwise"), self.scored_text, f"--text FILE or --text {BUILTIN}"),
            (("max_tokens",), self.references, "--references FILE"),
            (("places",), self.retrieval, "--retrieval N"),
        ):
            if used is None:
                refuse(given(self, among=names), f"without {needed}")

    @property
    def generates(self) -> bool:
        return self.references is not None or bool(self.retrieval)

    @property
    def scored_text(self) -> str | None:
        return BUILTIN if self.text is None and not self.generates else self.text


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


def listed(values: Sequence[str] | None) -> list[str]:
    return [item.strip() for value in values or () for item in value.split(",")]


def one_depth(texts: Sequence[str] | None) -> int | None:
    if len(depths := _depths(texts)) > 1:
        raise ForerunError("a model is measured at one depth; give one")
    return depths[0] if depths else None


def _depths(texts: Sequence[str] | None) -> list[int]:
    return sorted(set(map(_depth, listed(texts))))


def _depth(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,8})([kK]?)", text)
    depth = int(found[1]) * (1024 if found[2] else 1) if found else 0
    if not 8 <= depth <= 1 << 24:
        raise ForerunError(f"depth must be a count from 8 to 16384K, such as 7000 or 16K, not {text!r}")
    return depth


def _heads(text: str) -> Heads:
    found = re.fullmatch(r"([1-9][0-9]{0,2})x([1-9][0-9]{1,2})(?:x([1-9][0-9]?))?", text)
    if not found or int(found[2]) % 16 or int(found[2]) > 512:
        raise ForerunError(
            "a shape is KV heads, head size (a multiple of 16, up to 512) and query heads to a KV head, "
            f"such as 8x128x4, not {text!r}"
        )
    return Heads(int(found[1]), int(found[2]), int(found[3] or 1))


def _numbers(name: str, texts: Sequence[str], spec: Spec) -> list[Any]:
    try:
        return sorted({spec.check(name, spec.kind(text)) for text in listed(texts)})
    except ValueError:
        raise ForerunError(f"--{name} takes numbers separated by commas, not {','.join(texts)!r}") from None
