"""The settings of what judges a model's results: attention speculation, the gate and `forerun eval`."""

from collections.abc import Sequence
from dataclasses import dataclass

from forerun.errors import ForerunError
from forerun.measure.flags.base import (
    BUILTIN,
    DECODE_TOKENS,
    DRAFTERS,
    LAYOUTS,
    MAX_TOKENS,
    MESH,
    TRACE,
    UNDRAFTED,
    BenchSettings,
    given,
    list_option,
    only_option,
    refuse,
)
from forerun.measure.flags.parsers import one_depth, parse_depths, parse_numbers
from forerun.options import Options, Spec, check_fields, option

# The options that a record of the gate fixes, and what else shapes a new record.
RECORDED = (
    *("weights", "kv", "recurrent_state", "prefill_chunk", "verify", "attention_window"),
    *("draft_weights", "draft_rows", "draft_depth", "draft_branches", "draft_split"),
)
ASKING = ("depth", "max_tokens", "drafters", "chat_template", "chat_template_kwargs")


@dataclass(frozen=True, kw_only=True)
class MeshSettings(BenchSettings):
    """The quality and speed of attention speculation."""

    OPTIONS = UNDRAFTED - MESH
    SECTIONS = ("quality", "speed")

    text: str | None = option(None, str, "A file of real text, longer than the greatest depth.")
    only: Sequence[str] | None = only_option(SECTIONS)
    depth: Sequence[str] | None = list_option("Tokens in the cache", "2K,7K")
    tolerances: Sequence[str] | None = list_option("Values of --attention-speculation", "0.05,0.1,0.2,0.3")
    windows: Sequence[str] | None = list_option("Values of --attention-window", "128,256,512")
    scored_tokens: int = option(192, int, "Tokens to score at each depth.", low=1)
    facts: int = option(4, int, "Facts to plant for each depth, and ask for.", low=0)
    plot: str | None = option(None, str, "Draw the quality to a .png, .svg or .pdf file.")
    decode_tokens: int = DECODE_TOKENS
    trace: str | None = TRACE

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
        return parse_depths(self.depth or ["2K,7K"])

    @property
    def tolerance_values(self) -> list[float]:
        return parse_numbers("tolerances", self.tolerances or ["0.05,0.1,0.2,0.3"], Spec(float, "", low=0))

    @property
    def window_values(self) -> list[int]:
        return parse_numbers("windows", self.windows or ["128,256,512"], Spec(int, "", low=1, high=1 << 24))


@dataclass(frozen=True, kw_only=True)
class GateSettings(BenchSettings):
    """Whether this build answers and drafts as an earlier one did."""

    OPTIONS = LAYOUTS | {*RECORDED, *ASKING, "threads", "device", "memory"}

    baseline: str | None = option(None, str, "Hold this build to the record in this file.")
    save: str | None = option(None, str, "Save a record. With a baseline, only if the results held.")
    bound: float | None = option(
        None, float, "How far a log-probability may move. Default: 0, the same bits.", low=0, high=100
    )
    depth: Sequence[str] | None = option(None, list[str], "Tokens before each question. Default: 1100.")
    max_tokens: int = MAX_TOKENS
    drafters: Sequence[str] | None = DRAFTERS

    def check(self, options: Options) -> None:
        one_depth(self.depth)
        if self.baseline is not None:
            refuse(given(self, options, among=ASKING), "with a record, which holds the questions")
        elif self.bound is not None:
            raise ForerunError("--bound needs a record to compare with")
        elif self.save is None:
            raise ForerunError("give a record with --baseline FILE, or make one with --save FILE")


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
