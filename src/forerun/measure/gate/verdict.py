"""Runs the gate, judges each arm, and saves a record of a build that deserves one."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from forerun.load import Tokenizer
from forerun.measure.gate.compare import Agreement, Difference, compare_answers, compare_drafting
from forerun.measure.gate.exam import check_suits, new_exam
from forerun.measure.gate.record import (
    Drafting,
    Machine,
    Record,
    Speed,
    Token,
    check_writable,
    read_record,
    write_record,
)
from forerun.measure.gate.runs import Run, run_arms
from forerun.measure.gate.settings import Gate
from forerun.measure.rounds import Figure
from forerun.measure.settings import Workload
from forerun.models import open_checkpoint
from forerun.options import Options


@dataclass(frozen=True)
class Totals:
    steps: int
    drafted: int
    accepted: int

    @classmethod
    def of(cls, answers: list[Drafting]) -> "Totals":
        return cls(
            sum(x.steps for x in answers),
            sum(sum(x.drafted.values()) for x in answers),
            sum(name is not None for x in answers for name in x.guessed_by),
        )


@dataclass(frozen=True)
class ArmReport:
    drafters: list[str]
    results: Agreement
    drafting: Difference | None
    totals: Totals
    prefill: Figure  # tokens a second
    decode: Figure | None
    baseline_totals: Totals | None
    baseline_speed: Speed | None


@dataclass(frozen=True)
class GateReport:
    passed: bool
    changed: str | None  # results, or drafting if the results held
    fault: str | None
    model: str
    options: dict[str, str | int | float | None]  # those that the record fixes
    prompt_tokens: int  # of the longest question
    answer_tokens: int  # of all four
    bound: float
    machine: Machine
    baseline: str | None
    baseline_machine: Machine | None
    saved: str | None
    arms: dict[str, ArmReport]


def run_gate(
    model: str, options: Options, gate: Gate, workload: Workload, progress: Callable[[str], None]
) -> GateReport:
    if gate.save:
        check_writable(gate.save)
    baseline = read_record(gate.baseline) if gate.baseline else None
    checkpoint = open_checkpoint(model)
    if baseline:
        check_suits(baseline.exam, checkpoint, options, gate)
    exam = baseline.exam if baseline else new_exam(checkpoint, options, workload, gate.depth)

    rounds = [run_arms(model, options, exam, progress) for _ in range(gate.rounds)]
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
    compare = partial(
        compare_answers,
        (baseline or record).answers,
        bound=gate.bound,
        spell=partial(_spell, checkpoint.tokenizer),
    )
    arms = {name: _judge(name, own, compare, record, baseline) for name, own in runs.items()}
    changed, fault = _first_fault(arms)
    # Drafting that was retuned may be recorded again, but not drafting that varies from run to run.
    repeats = all(run.drafting == own[0].drafting for own in runs.values() for run in own)
    saved = gate.save if changed != "results" and repeats else None
    if saved:
        write_record(saved, record)
    if fault and gate.save:
        fault += f"; {saved} now holds the new drafting" if saved else "; nothing was saved"
    return GateReport(
        passed=fault is None,
        changed=changed,
        fault=fault,
        model=model,
        options=exam.options,
        prompt_tokens=len(exam.prefix) + max(map(len, exam.questions)),
        answer_tokens=sum(map(len, plain.answers)),
        bound=gate.bound,
        machine=plain.machine,
        baseline=str(gate.baseline) if baseline else None,
        baseline_machine=baseline.machine if baseline else None,
        saved=str(saved) if saved else None,
        arms=arms,
    )


def _judge(
    name: str,
    runs: list[Run],
    compare: Callable[[list[list[Token]]], Agreement],
    own: Record,
    baseline: Record | None,
) -> ArmReport:
    """By its worst round."""
    expected = (baseline or own).drafting[name]
    agreements = [compare(run.answers) for run in runs]
    decodes = [run.speed.decode for run in runs if run.speed.decode]
    return ArmReport(
        drafters=own.exam.arms[name].drafters,
        results=max(agreements, key=lambda x: (x.first is not None, x.largest_error)),
        drafting=next(filter(None, (compare_drafting(expected, run.drafting) for run in runs)), None),
        totals=Totals.of(runs[0].drafting),
        prefill=Figure.of(run.speed.prefill for run in runs),
        decode=Figure.of(decodes) if decodes else None,
        baseline_totals=Totals.of(expected) if baseline else None,
        baseline_speed=baseline.speeds[name] if baseline else None,
    )


def _first_fault(arms: dict[str, ArmReport]) -> tuple[str | None, str | None]:
    """Other results bring other drafting with them, so they are named first."""
    for name, arm in arms.items():
        if arm.results.first:
            return "results", f"the gate failed: results differ, first in {name}, {arm.results.first}"
    for name, arm in arms.items():
        if arm.drafting:
            cause = "results are the same, but drafting differs"
            return "drafting", f"the gate failed: {cause}, first in {name}, {arm.drafting}"
    return None, None


def _median_speed(runs: Iterable[Run]) -> Speed:
    speeds = [run.speed for run in runs]
    decodes = [x.decode for x in speeds if x.decode]
    return Speed(
        statistics.median(x.prefill for x in speeds), statistics.median(decodes) if decodes else None
    )


def _spell(tokenizer: Tokenizer, token: int) -> str:
    return f"{token} ({tokenizer.token_bytes(token).decode(errors='replace')!r})"
