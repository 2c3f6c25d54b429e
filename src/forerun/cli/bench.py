"""`forerun bench`: runs the benchmark, and lays out its report."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from forerun.cli.bench_drafting import write_first_token, write_workload
from forerun.cli.figures import show
from forerun.cli.flags import Json, Model
from forerun.cli.terminal import progress_line, write, write_columns, write_json
from forerun.errors import ForerunError
from forerun.measure.report import Memory, Report, RowCost, Speed
from forerun.measure.settings import FIRST_TOKEN, BenchSettings, Workload
from forerun.options import Options, format_size

_Rows = list[tuple[str, ...]]


def bench(
    model: Model, *, as_json: Json = False, settings: BenchSettings, workload: Workload, options: Options
) -> None:
    """Measure speed and memory, beside this machine's limits and a peer; or, with --prompts, drafting."""
    workload.check_against(settings)
    from forerun.measure.bench import bench as sections
    from forerun.measure.first_token import bench_first_token
    from forerun.measure.workload import bench_workload

    def present(measure: Callable[..., Any], lay_out: Callable[[Any], None], *more: Workload) -> Any:
        with progress_line() as progress:
            report = measure(model, options, settings, *more, progress)
        if as_json:
            write_json(asdict(report))
        else:
            lay_out(report)
        return report

    if settings.wants(FIRST_TOKEN):
        present(bench_first_token, write_first_token, workload)
    elif workload.prompts is None:
        present(sections, _write_report)
    elif changed := present(bench_workload, write_workload, workload).changed_text:
        raise ForerunError(f"DRAFTING CHANGED THE TEXT, which is a fault in forerun: {'; '.join(changed)}")


def _write_report(report: Report) -> None:
    write_columns(_heading(report))
    for title, rows in _sections(report).items():
        write(f"\n{title}\n")
        write_columns(("", *row) for row in rows)


def _heading(report: Report) -> _Rows:
    rows: _Rows = [
        ("model", f"{report.model} (weights in {report.weights}; {report.kv} cache)"),
        ("machine", f"{report.cpu}, {report.isa}, threads: {report.threads}"),
    ]
    if report.peer:
        rows.append(("peer", f"{report.peer['name']}; settings: {report.peer['settings']}"))
    return [*rows, ("figures", f"median (lowest to highest), rounds: {report.rounds}")]


def _sections(report: Report) -> dict[str, _Rows]:
    sections: dict[str, _Rows] = {}
    if startup := report.startup:
        sections["Startup of a new process"] = [
            ("load", show(startup.load_seconds, " s")),
            ("first token", show(startup.first_token_seconds, " s")),
        ]
    if report.memory:
        sections["Resident memory"] = _memory(report.memory)
    if decode := report.decode:
        sections[f"Decode of {decode.tokens} tokens"] = _speed(decode, "read bandwidth", " GB/s")
    if prefill := report.prefill:
        peak = "int8 peak" if report.main_form in ("q8", "q4") else "float peak"
        sections[f"Prefill of {prefill.tokens} tokens"] = _speed(prefill, peak, " GMAC/s")
    if report.rows:
        sections["One step, with logits for every row"] = _curve(report.rows)
    if python := report.python:
        sections["Python's time a step"] = [
            ("greedy", show(python.greedy, " ms", 1e3, 3)),
            ("default sampling", show(python.sampled, " ms", 1e3, 3)),
        ]
    return sections


def _memory(memory: Memory) -> _Rows:
    def beside_file(size: int) -> tuple[str, str]:
        return format_size(size), f"{size / memory.file_bytes:.2f}x the file"

    size, ratio = beside_file(memory.peak_bytes)
    return [
        ("file", format_size(memory.file_bytes)),
        ("after loading", *beside_file(memory.loaded_bytes)),
        ("peak while loading", *beside_file(memory.loading_peak_bytes)),
        ("peak while running", size, f"{ratio}, with {format_size(memory.cache_bytes)} of cache"),
    ]


def _speed(speed: Speed, limit: str, unit: str) -> _Rows:
    rows: _Rows = [("forerun", show(speed.tokens_per_second, " tokens/s", digits=1))]
    if speed.peer_tokens_per_second and speed.times_peer:
        rows.append(("peer", show(speed.peer_tokens_per_second, " tokens/s", digits=1)))
        rows.append(("forerun / peer", show(speed.times_peer, "x")))
    return [
        *rows,
        ("forerun's work", show(speed.work_per_second, unit, 1e-9, 1)),
        (limit, show(speed.limit_per_second, unit, 1e-9, 1)),
        ("share of it", show(speed.share_of_limit, "%", 100, 0)),
    ]


def _curve(costs: list[RowCost]) -> _Rows:
    rows: _Rows = []
    for cost in costs:
        cells = [str(cost.rows), show(cost.seconds, "", 1e3, 1), show(cost.times_one_row, "x")]
        if cost.peer_seconds and cost.peer_times_one_row:
            cells += [show(cost.peer_seconds, "", 1e3, 1), show(cost.peer_times_one_row, "x")]
        rows.append(tuple(cells))
    return [("rows", "ms", "to one row", "peer's ms", "to one row")[: len(rows[0])], *rows]
