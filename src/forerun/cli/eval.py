"""`forerun eval`: measures quality beside a baseline, and lays out the result."""

from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from forerun.cli.figures import hit_rates, write_section
from forerun.cli.flags import Json, Model
from forerun.cli.ranks import follow_if_second
from forerun.cli.terminal import progress_line, write_columns, write_json
from forerun.measure.quality.settings import EvalSettings
from forerun.options import Options

if TYPE_CHECKING:
    from forerun.measure.quality.evaluate import Evaluation, ScoredText
    from forerun.measure.quality.likelihood import Mean
    from forerun.measure.quality.retrieval import Retrieval
    from forerun.measure.quality.rouge import Rouge
    from forerun.measure.quality.sides import Configuration

_Rows = list[tuple[str, ...]]


def eval(model: Model, *, as_json: Json = False, settings: EvalSettings, options: Options) -> None:
    """Measure quality beside a baseline: perplexity, KL, ROUGE and retrieval."""
    from forerun.measure.quality.evaluate import evaluate

    follow_if_second(model, options if settings.generates else replace(options, draft="off"))
    with progress_line() as progress:
        result = evaluate(model, options, settings, progress)
    if as_json:
        write_json(asdict(result))
    else:
        _write_result(result)


def _write_result(result: "Evaluation") -> None:
    sides = [x for x in (result.candidate, result.baseline) if x]
    names = ("candidate", "baseline")[: len(sides)]
    heading: _Rows = [(name, _described(own, sides)) for name, own in zip(names, sides, strict=True)]
    if not result.baseline:
        heading.append(("baseline", "none; name one with --baseline"))
    write_columns([*heading, ("figures", "mean +/- standard error")])
    sections = []
    if result.text:
        sections.append(_text(result.text, names))
    if result.rouge:
        sections.append(_rouge(result.rouge, names))
    if result.retrieval:
        sections.append(_retrieval(result.retrieval, names))
    for title, rows in sections:
        write_section(title, rows)


def _described(own: "Configuration", sides: list["Configuration"]) -> str:
    """With the options that tell the sides apart."""
    apart = [
        f"; {name}={'+'.join(value) if isinstance(value, list) else value}"
        for name, value in own.options.items()
        if name not in ("weights", "kv") and any(side.options.get(name) != value for side in sides)
    ]
    return f"{own.model} (weights in {own.weights}; {own.kv} cache{''.join(apart)})"


def _show(mean: "Mean", form: str, scale: float = 1) -> str:
    error = "" if mean.error is None else f" +/- {mean.error * scale:{form}}"
    return f"{mean.value * scale:{form}}{error}"


def _text(text: "ScoredText", names: tuple[str, ...]) -> tuple[str, _Rows]:
    found = text.likelihood
    title = f"{found.tokens} tokens of {text.name}, {'one a step' if text.stepwise else 'in chunks'}"
    title += f", after {text.depth} prefilled" if text.depth > 1 else ""
    title += f", in {text.windows} contexts of up to {text.longest_window}" if text.windows > 1 else ""
    rows: _Rows = [("perplexity", _show(found.perplexity, ".3f"))]
    if apart := found.divergence:
        rows += [
            ("baseline's perplexity", _show(apart.baseline_perplexity, ".3f")),
            (" / ".join(names), _show(apart.perplexity_ratio, ".4f")),
            ("KL, mean", _show(apart.kl, ".3g")),
            ("KL, 99th percentile", f"{apart.kl_p99:.3g}"),
            ("KL, largest", f"{apart.kl_max:.3g}"),
            ("top-1 agreement, %", _show(apart.top1_agreement, ".1f", 100)),
        ]
    if text.attention_hit_rates:
        rows.append(("attention hits", hit_rates(text.attention_hit_rates)))
    return title, rows


def _rouge(rouge: "Rouge", names: tuple[str, ...]) -> tuple[str, _Rows]:
    sides = [x for x in (rouge.candidate, rouge.baseline) if x]
    rows: _Rows = [("F1, %", *names)]
    rows += [(kind, *(_show(x.scores[kind], ".2f", 100) for x in sides)) for kind in rouge.candidate.scores]
    rows.append(("cut short", *(str(sum(a.finish_reason == "length" for a in x.answers)) for x in sides)))
    if rouge.same_text is not None:
        rows.append(("same text", f"{rouge.same_text} of {rouge.prompts}"))
    return f"ROUGE of greedy answers, prompts: {rouge.prompts}", rows


def _retrieval(trials: list["Retrieval"], names: tuple[str, ...]) -> tuple[str, _Rows]:
    found = [[reply.found for reply in (x.candidate, x.baseline) if reply] for x in trials]
    rows: _Rows = [("prompt", "fact at", *names)]
    for trial, hits in zip(trials, found, strict=True):
        rows.append((str(trial.length), str(trial.position), *("found" if hit else "missed" for hit in hits)))
    rows.append(("all", "", *(f"{sum(hits)} of {len(hits)}" for hits in zip(*found, strict=True))))
    return "Retrieval of a planted number", rows
