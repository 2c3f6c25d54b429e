"""Lays out what the gate found: the verdict's three parts, and speed apart."""

from forerun.cli.figures import show, write_section
from forerun.cli.terminal import write, write_columns
from forerun.measure.gate.record import Machine
from forerun.measure.gate.verdict import ArmReport, GateReport
from forerun.measure.rounds import Figure


def write_gate(report: GateReport) -> None:
    types = f"weights: {report.options['weights']}, kv: {report.options['kv']}"
    heading = [("model", f"{report.model} ({types})"), ("machine", _machine(report.machine))]
    if report.baseline_machine:
        heading.append(("baseline", f"{report.baseline}, from {_machine(report.baseline_machine)}"))
    work = f"4, of up to {report.prompt_tokens} tokens; {report.answer_tokens} tokens in their answers"
    bound = f"{report.bound:g}" + ("" if report.bound else " (the same bits)")
    write_columns([*heading, ("questions", work), ("bound", bound)])

    arms = report.arms.items()
    write_section(
        "Results, against " + ("the baseline" if report.baseline else "plain decoding"),
        [
            ("arm", "tokens", "top-5 ids", "largest error of a log-probability"),
            *((name, *_results(arm, report.bound)) for name, arm in arms),
        ],
    )
    drafted = [(name, *_drafting(arm)) for name, arm in arms if arm.drafters]
    if drafted:
        write_section("Drafting, at pinned costs", [("arm", "steps", "drafted", "accepted", ""), *drafted])
    speeds = [("arm", "prefill", "decode"), *((name, *_speeds(arm)) for name, arm in arms)]
    write_section("Tokens a second, no part of the verdict", speeds)
    if report.baseline_machine and report.baseline_machine != report.machine:
        write("  The baseline's machine differs, so these ratios do not compare the builds.\n")
    if report.baseline_machine and report.baseline_machine.device != report.machine.device:
        write("\nDevices do not give each other's bits; keep a record for each.\n")
    verdict = "passed" if report.passed else f"FAILED: {report.changed} changed"
    write(f"\n{verdict}" + (f"; saved {report.saved}\n" if report.saved else "\n"))


def _machine(machine: Machine) -> str:
    return f"{machine.cpu}, {machine.isa}, threads: {machine.threads}, device: {machine.device}"


def _same(same: bool) -> str:
    return "same" if same else "CHANGED"


def _results(arm: ArmReport, bound: float) -> tuple[str, ...]:
    error = arm.results.largest_error
    shown = f"{error:.3g}" + (", OVER THE BOUND" if error > bound else "")
    return _same(arm.results.same_tokens), _same(arm.results.same_top_ids), shown


def _drafting(arm: ArmReport) -> tuple[str, ...]:
    pairs = zip(vars(arm.totals).values(), vars(arm.baseline_totals or arm.totals).values(), strict=True)
    counts = (f"{now}" if now == was else f"{now} (was {was})" for now, was in pairs)
    return *counts, _same(not arm.drafting) if arm.baseline_totals or arm.drafting else ""


def _speeds(arm: ArmReport) -> tuple[str, str]:
    was = arm.baseline_speed
    return _speed(arm.prefill, was.prefill if was else None), _speed(arm.decode, was.decode if was else None)


def _speed(figure: Figure | None, baseline: float | None) -> str:
    if figure is None:
        return "-"
    text = show(figure, digits=1) if len(figure.samples) > 1 else f"{figure.median:.1f}"
    return f"{text}, {figure.median / baseline:.2f}x the baseline" if baseline else text
