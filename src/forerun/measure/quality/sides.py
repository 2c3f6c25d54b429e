"""The two configurations that are compared: a candidate, and its baseline."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from forerun.errors import ForerunError
from forerun.llm import LLM
from forerun.measure.quality.settings import NO_BASELINE, EvalSettings, baseline_changes
from forerun.models import open_checkpoint
from forerun.options import Options

CANDIDATE, BASELINE = "candidate", "baseline"
# The default baseline keeps these alone, so it leaves out every approximation, whatever its option.
_SHARED = ("context", "threads", "device", "memory", "prefill_chunk", "chat_template", "chat_template_kwargs")


@dataclass(frozen=True)
class Configuration:
    model: str
    weights: str  # the types that they are held in
    kv: str
    options: dict[str, Any]  # those that are not at their defaults

    @classmethod
    def of(cls, llm: LLM) -> "Configuration":
        defaults = vars(Options())
        changed = {k: v for k, v in vars(llm._options).items() if v != defaults[k] and k[0] != "_"}
        return cls(llm._checkpoint.name, llm._weights, llm._options.kv, changed)


def load_sides(model: str, options: Options, settings: EvalSettings) -> dict[str, LLM]:
    """The candidate, then the baseline if there is one."""
    wanted = {CANDIDATE: (model, options)}
    if not settings.baseline:
        wanted |= _default_baseline(model, options)
    elif list(settings.baseline) != [NO_BASELINE]:
        changes = baseline_changes(settings.baseline)
        other = changes.pop("model", model)
        if options.devices == "torchrun" or changes.get("attention_speculation", 0) is None:
            changes.setdefault("devices", None)  # rank 1 serves the candidate alone
        try:
            wanted[BASELINE] = other, Options.from_keywords(vars(options) | changes)
        except ForerunError as error:
            raise ForerunError(f"--baseline: {error}") from error
        _check_tokenizers(model, other)
    sides = {}
    for side, (name, own) in wanted.items():
        # A text that is only scored is never drafted, so no draft model need be fetched or held.
        sides[side] = LLM(name, **vars(own if settings.generates else replace(own, draft="off")))
    return sides


def _default_baseline(model: str, options: Options) -> Mapping[str, tuple[str, Options]]:
    weights = "auto" if open_checkpoint(model).format == "gguf" else "bf16"
    shared: dict[str, Any] = {name: getattr(options, name) for name in _SHARED}
    exact = Options(weights=weights, draft="off", **shared)
    return {} if exact == replace(options, draft="off") else {BASELINE: (model, exact)}


def _check_tokenizers(model: str, other: str) -> None:
    if model != other and len({open_checkpoint(name).tokenizer.fingerprint() for name in (model, other)}) > 1:
        raise ForerunError(
            f"{model} and {other} have different tokenizers, so their tokens do not compare; "
            f"evaluate each by itself, with --baseline {NO_BASELINE}"
        )
