"""Lays out what `forerun bench` finds about drafting."""

from collections.abc import Callable

from forerun.cli.figures import show, write_section
from forerun.cli.terminal import write_columns
from forerun.measure.drafting.report import FirstTokenReport, Setting, Summary, WorkloadReport

_Columns = dict[str, Callable[[Summary], str]]


def write_workload(report: WorkloadReport) -> None:
    peers = [("peer", f"{peer['name']}; settings: {peer['settings']}") for peer in report.peers]
    work = f"{len(report.prompts)}, {report.concurrency} at once, up to {report.max_tokens} new tokens"
    figures = f"value (95% confidence interval), rounds: {report.rounds}"
    write_columns([*_heading(report.setting), *peers, ("prompts", work), ("figures", figures)])
    baselines = [arm for arm in report.setting.arms if any(arm in row.speedups for row in report.summaries)]
    _table(
        "Guesses",
        [row for row in report.summaries if row.drafted or row.same_text is not None],
        {
            "drafted": lambda row: str(row.drafted),
            "accepted": lambda row: str(row.accepted),
            "acceptance": lambda row: show(row.acceptance, "%", 100, 0),
            "tokens a step": lambda row: show(row.tokens_a_step),
            "same text": lambda row: {True: "yes", False: "NO", None: "-"}[row.same_text],
            "accepted from": lambda row: ", ".join(f"{x} {y:.0%}" for x, y in row.accepted_from.items()),
        },
    )
    timed = [row for row in report.summaries if row.tokens_per_second]
    _table(
        "Decode speed" + (", all sequences together" if report.concurrency > 1 else ""),
        timed,
        {"tokens": lambda row: str(row.tokens), "tokens/s": lambda row: show(row.tokens_per_second, digits=1)}
        | {f"over {name}": _speedup(name) for name in baselines},
    )
    _table(
        "Milliseconds a step",
        [row for row in timed if row.target_seconds],
        {
            "in draft": lambda row: show(row.draft_seconds, "", 1e3),
            "in target": lambda row: show(row.target_seconds, "", 1e3),
            "Python, outside both backends": lambda row: show(row.python_seconds, "", 1e3),
        },
    )


def write_first_token(report: FirstTokenReport) -> None:
    write_columns([*_heading(report.setting), ("figures", "median (lowest to highest)")])
    rows = [
        (arm, show(seconds, "", 1e3, 1), show(report.times_off[arm], "x", digits=3))
        for arm, seconds in report.seconds.items()
    ]
    write_section("First token, from empty caches", [("arm", "ms", "to off"), *rows])


def _heading(setting: Setting) -> list[tuple[str, str]]:
    return [
        ("model", f"{setting.model} (weights in {setting.weights})"),
        ("machine", f"{setting.cpu}, {setting.isa}, threads: {setting.threads}"),
        *(("arm", f"{name}: {description}") for name, description in setting.arms.items()),
    ]


def _speedup(baseline: str) -> Callable[[Summary], str]:
    return lambda row: show(row.speedups.get(baseline), "x")


def _table(title: str, summaries: list[Summary], columns: _Columns) -> None:
    if summaries:
        rows = [(x.task or "overall", x.arm, *(cell(x) for cell in columns.values())) for x in summaries]
        write_section(title, [("task", "arm", *columns), *rows])
