"""The two configurations that are compared: a candidate, and its baseline."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from forerun.engine import Engine
from forerun.errors import ForerunError
from forerun.measure.arm import undrafted
from forerun.measure.rounds import Finding
from forerun.measure.settings import EvalSettings, given
from forerun.models import open_checkpoint
from forerun.options import Options, Spec

NO_BASELINE = "none"
CANDIDATE, BASELINE = "candidate", "baseline"
# The default baseline keeps these alone, so it leaves out every approximation, whatever its option.
_SHARED = ("context", "threads", "device", "memory", "prefill_chunk", "chat_template", "chat_template_kwargs")


def configuration(engine: Engine) -> Finding:
    """With the options that are not at their defaults."""
    changed = {name: getattr(engine.options, name) for name in given(engine.options)}
    return Finding(model=engine.name, weights=engine.weights, kv=engine.options.kv, options=changed)


def load_sides(model: str, options: Options, settings: EvalSettings) -> dict[str, Engine]:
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
    # A text that is only scored is never drafted, so no draft model need be fetched or held.
    load = Engine if settings.generates else undrafted
    return {side: load(name, own) for side, (name, own) in wanted.items()}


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
