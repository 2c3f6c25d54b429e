"""Runs the gate, judges each arm, and saves a record of a build that deserves one."""

import os
import statistics
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from forerun.load import Tokenizer
from forerun.measure.gate.compare import Agreement, compare_answers, compare_drafting
from forerun.measure.gate.exam import check_suits, new_exam
from forerun.measure.gate.record import DraftTrace, Machine, Record, Speed, Token, read_record, write_record
from forerun.measure.gate.runs import ArmRun, run_arms
from forerun.measure.outputs import check_writable
from forerun.measure.report import Cells, Report, show
from forerun.measure.rounds import Figure, Finding, Progress
from forerun.measure.settings import GateSettings
from forerun.models import open_checkpoint
from forerun.options import Options


def run(model: str, options: Options, settings: GateSettings, progress: Progress) -> Report:
    source, target = (
        None if x is None else Path(os.path.expanduser(x)) for x in (settings.baseline, settings.save)
    )
    if target:
        check_writable(target, "--save", atomically=True)
    baseline, bound = read_record(source) if source else None, settings.bound or 0
    checkpoint = open_checkpoint(model)
    if source and baseline:
        check_suits(baseline.exam, checkpoint, options, source)
    exam = baseline.exam if baseline else new_exam(checkpoint, options, settings)

    rounds = [run_arms(model, options, exam, progress) for _ in range(settings.rounds or 1)]
    runs = {name: [each[name] for each in rounds] for name in rounds[0]}
    plain = next(iter(runs.values()))[0]
    record = Record(
        machine=plain.machine,
        speeds={name: _median_speed(own) for name, own in runs.items()},
        exam=exam,
        drafting={name: own[0].drafting for name, own in runs.items()},
        answers=plain.answers,
    )
    # With no baseline, a build is held to its own plain answers and its own first round.
    spell = partial(_spell, checkpoint.tokenizer)
    compare = partial(compare_answers, (baseline or record).answers, bound=bound, spell=spell)
    arms = {name: _judge(name, own, compare, record, baseline) for name, own in runs.items()}
    changed, fault = _first_fault(arms)
    # Drafting that was retuned may be recorded again, but not drafting that varies from run to run.
    repeats = all(run.drafting == own[0].drafting for own in runs.values() for run in own)
    saved = target if changed != "results" and repeats else None
    if saved:
        write_record(saved, record)
    if fault and target:
        fault += f"; {saved} now holds the new drafting" if saved else "; nothing was saved"
    report = Report(
        passed=fault is None,
        changed=changed,  # results, or drafting if the results held
        fault=fault,
        model=model,
        options=exam.options,
        prompt_tokens=len(exam.prefix) + max(map(len, exam.questions)),
        answer_tokens=sum(map(len, plain.answers)),
        bound=bound,
        machine=plain.machine,
        baseline=str(source) if baseline else None,
        baseline_machine=baseline.machine if baseline else None,
        saved=str(saved) if saved else None,
        arms=arms,
    )
    report.failure = fault
    _show(report)
    return report


def _judge(
    name: str,
    runs: list[ArmRun],
    compare: Callable[[list[list[Token]]], Agreement],
    own: Record,
    baseline: Record | None,
) -> Finding:
    """By its worst round."""
    expected = (baseline or own).drafting[name]
    agreements = [compare(run.answers) for run in runs]
    decodes = [run.speed.decode for run in runs if run.speed.decode]
    return Finding(
        drafters=own.exam.arms[name].drafters,
        results=max(agreements, key=lambda x: (x.first is not None, x.largest_error)),
        drafting=next(filter(None, (compare_drafting(expected, run.drafting) for run in runs)), None),
        totals=_totals(runs[0].drafting),
        prefill=Figure.of(run.speed.prefill for run in runs),
        decode=Figure.of(decodes) if decodes else None,
        baseline_totals=_totals(expected) if baseline else None,
        baseline_speed=baseline.speeds[name] if baseline else None,
    )


def _totals(answers: list[DraftTrace]) -> Finding:
    return Finding(
        steps=sum(x.steps for x in answers),
        drafted=sum(sum(x.drafted.values()) for x in answers),
        accepted=sum(name is not None for x in answers for name in x.guessed_by),
    )


def _first_fault(arms: dict[str, Finding]) -> tuple[str | None, str | None]:
    """Other results bring other drafting with them, so they are named first."""
    for name, arm in arms.items():
        if arm.results.first:
            return "results", f"the gate failed: results differ, first in {name}, {arm.results.first}"
    for name, arm in arms.items():
        if arm.drafting:
            cause = "results are the same, but drafting differs"
            return "drafting", f"the gate failed: {cause}, first in {name}, {arm.drafting}"
    return None, None


def _median_speed(runs: Iterable[ArmRun]) -> Speed:
    speeds = [run.speed for run in runs]
    decodes = [x.decode for x in speeds if x.decode]
    return Speed(
        statistics.median(x.prefill for x in speeds), statistics.median(decodes) if decodes else None
    )


def _spell(tokenizer: Tokenizer, token: int) -> str:
    return f"{token} ({tokenizer.token_bytes(token).decode(errors='replace')!r})"


def _show(report: Report) -> None:
    machine, theirs = report.machine, report.baseline_machine
    work = f"4, of up to {report.prompt_tokens} tokens; {report.answer_tokens} tokens in their answers"
    report.shown.append(
        [
            ("model", f"{report.model} (weights: {report.options['weights']}, kv: {report.options['kv']})"),
            ("machine", _machine(machine)),
            *([("baseline", f"{report.baseline}, from {_machine(theirs)}")] if theirs else []),
            ("questions", work),
            ("bound", f"{report.bound:g}" + ("" if report.bound else " (the same bits)")),
        ]
    )
    results: list[Cells] = [("arm", "tokens", "top-5 ids", "largest error of a log-probability")]
    drafted: list[Cells] = [("arm", "steps", "drafted", "accepted", "")]
    speeds: list[Cells] = [("arm", "prefill", "decode")]
    for name, arm in report.arms.items():
        found, was = arm.results, arm.baseline_speed or Speed(0, None)
        over = ", OVER THE BOUND" if found.largest_error > report.bound else ""
        error = f"{found.largest_error:.3g}{over}"
        results.append((name, _same(found.same_tokens), _same(found.same_top_ids), error))
        pairs = zip(vars(arm.totals).values(), vars(arm.baseline_totals or arm.totals).values(), strict=True)
        counts = (f"{now}" if now == before else f"{now} (was {before})" for now, before in pairs)
        if arm.drafters:
            drafted.append((name, *counts, _same(not arm.drafting) if theirs or arm.drafting else ""))
        speeds.append((name, _speed(arm.prefill, was.prefill), _speed(arm.decode, was.decode)))
    report.section("Results, against " + ("the baseline" if theirs else "plain decoding"), results)
    if drafted[1:]:
        report.section("Drafting, at pinned costs", drafted)
    report.section("Tokens a second, no part of the verdict", speeds)
    if theirs and theirs != machine:
        report.shown.append("  The baseline's machine differs, so these ratios do not compare the builds.")
    if theirs and theirs.device != machine.device:
        report.shown.append("\nDevices do not give each other's bits; keep a record for each.")
    verdict = "passed" if report.passed else f"FAILED: {report.changed} changed"
    report.shown.append(f"\n{verdict}" + (f"; saved {report.saved}" if report.saved else ""))


def _machine(machine: Machine) -> str:
    return f"{machine.cpu}, {machine.isa}, threads: {machine.threads}, device: {machine.device}"


def _same(same: bool) -> str:
    return "same" if same else "CHANGED"


def _speed(figure: Figure | None, baseline: float | None) -> str:
    text = show(figure.median if figure and not figure.samples[1:] else figure, "tokens_per_second")
    return f"{text}, {figure.median / baseline:.2f}x the baseline" if figure and baseline else text
