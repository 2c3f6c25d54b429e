"""`forerun bench`: runs the benchmark, and lays out its report."""

from dataclasses import asdict

from forerun.cli.flags import Json, Model
from forerun.cli.terminal import progress_line, write, write_columns, write_json
from forerun.measure.report import Memory, Report, RowCost, Speed
from forerun.measure.rounds import Figure
from forerun.measure.settings import BenchSettings
from forerun.options import Options, format_size

_Rows = list[tuple[str, ...]]


def bench(model: Model, *, as_json: Json = False, settings: BenchSettings, options: Options) -> None:
    """Measure speed and memory, beside this machine's limits and a peer."""
    from forerun.measure.bench import bench as measure

    with progress_line() as progress:
        report = measure(model, options, settings, progress)
    if as_json:
        write_json(asdict(report))
        return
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
            ("load", _show(startup.load_seconds, " s")),
            ("first token", _show(startup.first_token_seconds, " s")),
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
            ("greedy", _show(python.greedy, " ms", 1e3, 3)),
            ("default sampling", _show(python.sampled, " ms", 1e3, 3)),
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
    rows: _Rows = [("forerun", _show(speed.tokens_per_second, " tokens/s", digits=1))]
    if speed.peer_tokens_per_second and speed.times_peer:
        rows.append(("peer", _show(speed.peer_tokens_per_second, " tokens/s", digits=1)))
        rows.append(("forerun / peer", _show(speed.times_peer, "x")))
    return [
        *rows,
        ("forerun's work", _show(speed.work_per_second, unit, 1e-9, 1)),
        (limit, _show(speed.limit_per_second, unit, 1e-9, 1)),
        ("share of it", _show(speed.share_of_limit, "%", 100, 0)),
    ]


def _curve(costs: list[RowCost]) -> _Rows:
    rows: _Rows = []
    for cost in costs:
        cells = [str(cost.rows), _show(cost.seconds, "", 1e3, 1), _show(cost.times_one_row, "x")]
        if cost.peer_seconds and cost.peer_times_one_row:
            cells += [_show(cost.peer_seconds, "", 1e3, 1), _show(cost.peer_times_one_row, "x")]
        rows.append(tuple(cells))
    return [("rows", "ms", "to one row", "peer's ms", "to one row")[: len(rows[0])], *rows]


def _show(figure: Figure, unit: str, scale: float = 1, digits: int = 2) -> str:
    median, low, high = (f"{value * scale:.{digits}f}" for value in (figure.median, figure.low, figure.high))
    return f"{median}{unit} ({low} to {high})"
