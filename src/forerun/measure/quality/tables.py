"""An evaluation, laid out with the candidate and the baseline side by side."""

from forerun.measure.quality.likelihood import Mean
from forerun.measure.report import Cells, Report, hit_rates
from forerun.measure.rounds import Finding


def show_evaluation(report: Report, names: Cells) -> None:
    sides = [vars(report)[name] for name in names]
    heading: list[Cells] = [(name, _described(own, sides)) for name, own in zip(names, sides, strict=True)]
    if not report.baseline:
        heading.append(("baseline", "none; name one with --baseline"))
    report.shown.append([*heading, ("figures", "mean +/- standard error")])
    if report.text:
        report.section(*_text(report.text, names))
    if report.rouge:
        report.section(*_rouge(report.rouge, names))
    if report.retrieval:
        report.section(*_retrieval(report.retrieval, names))


def _described(own: Finding, sides: list[Finding]) -> str:
    """With the options that tell the sides apart."""
    apart = [
        f"; {name}={'+'.join(value) if isinstance(value, list) else value}"
        for name, value in own.options.items()
        if name not in ("weights", "kv") and any(side.options.get(name) != value for side in sides)
    ]
    return f"{own.model} (weights in {own.weights}; {own.kv} cache{''.join(apart)})"


def _show(mean: Mean, form: str, scale: float = 1) -> str:
    error = "" if mean.error is None else f" +/- {mean.error * scale:{form}}"
    return f"{mean.value * scale:{form}}{error}"


def _text(text: Finding, names: Cells) -> tuple[str, list[Cells]]:
    found = text.likelihood
    title = f"{found.tokens} tokens of {text.name}, {'one a step' if text.stepwise else 'in chunks'}"
    title += f", after {text.depth} prefilled" if text.depth > 1 else ""
    title += f", in {text.windows} contexts of up to {text.longest_window}" if text.windows > 1 else ""
    rows: list[Cells] = [("perplexity", _show(found.perplexity, ".3f"))]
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


def _rouge(rouge: Finding, names: Cells) -> tuple[str, list[Cells]]:
    sides = [x for x in (rouge.candidate, rouge.baseline) if x]
    rows: list[Cells] = [("F1, %", *names)]
    rows += [(kind, *(_show(x.scores[kind], ".2f", 100) for x in sides)) for kind in rouge.candidate.scores]
    rows.append(("cut short", *(str(sum(a.finish_reason == "length" for a in x.answers)) for x in sides)))
    if rouge.same_text is not None:
        rows.append(("same text", f"{rouge.same_text} of {rouge.prompts}"))
    return f"ROUGE of greedy answers, prompts: {rouge.prompts}", rows


def _retrieval(trials: list[Finding], names: Cells) -> tuple[str, list[Cells]]:
    found = [[reply.found for reply in (x.candidate, x.baseline) if reply] for x in trials]
    rows: list[Cells] = [("prompt", "fact at", *names)]
    for trial, hits in zip(trials, found, strict=True):
        rows.append((str(trial.length), str(trial.position), *("found" if hit else "missed" for hit in hits)))
    rows.append(("all", "", *(f"{sum(hits)} of {len(hits)}" for hits in zip(*found, strict=True))))
    return "Retrieval of a planted number", rows
