"""What `eval` measures, and against which configuration."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from forerun.errors import ForerunError
from forerun.measure.settings import given
from forerun.options import Options, Spec, check_fields, option

BUILTIN = "builtin"
NO_BASELINE = "none"
_LENGTH = Spec(int, "", low=1)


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
            _LENGTH.check("retrieval", length)
        for names, used, needed in (
            (("tokens", "depth", "stepwise"), self.scored_text, f"--text FILE or --text {BUILTIN}"),
            (("max_tokens",), self.references, "--references FILE"),
            (("places",), self.retrieval, "--retrieval N"),
        ):
            for name in given(self):
                if name in names and used is None:
                    raise ForerunError(f"--{name.replace('_', '-')} has no effect without {needed}")

    @property
    def generates(self) -> bool:
        return self.references is not None or bool(self.retrieval)

    @property
    def scored_text(self) -> str | None:
        return BUILTIN if self.text is None and not self.generates else self.text


def baseline_changes(texts: Sequence[str]) -> dict[str, Any]:
    """The keywords of `LLM`, and perhaps `model`, that `--baseline` names."""
    specs: dict[str, Spec] = {x.name: x.metadata["spec"] for x in fields(Options) if "spec" in x.metadata}
    changes: dict[str, Any] = {}
    for pair in (pair for text in texts for pair in re.split(r",\s*(?=[\w-]+=)", text)):
        name, _, value = (part.strip() for part in pair.partition("="))
        name = name.replace("-", "_")
        if not value:
            raise ForerunError(
                f"--baseline takes pairs such as kv=f16,weights=bf16, or {NO_BASELINE} alone, not {pair!r}"
            )
        changes[name] = _typed(specs[name], value) if name in specs else value
    return changes


def _typed(spec: Spec, text: str) -> Any:
    """Text that cannot be read stays text, and the option's own check says what would do."""
    if spec.kind is str:
        return text
    if spec.kind == list[str]:
        return text.split("+")
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
