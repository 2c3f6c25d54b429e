"""Lays out what `forerun bench` finds about one sequence."""

from forerun.cli.figures import show, write_section
from forerun.cli.terminal import write_columns
from forerun.measure.report import Memory, Report, RowCost, Speed, Startup
from forerun.options import format_size

_Rows = list[tuple[str, ...]]


def write_report(report: Report) -> None:
    write_columns(_heading(report))
    for title, rows in _sections(report).items():
        write_section(title, rows)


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
    if report.startup:
        sections["Startup of a new process, in seconds"] = _startup(report.startup)
    if report.memory:
        sections["Resident memory"] = _memory(report.memory)
    if decode := report.decode:
        sections[f"Decode of {decode.tokens} tokens"] = speed_rows(decode, "read bandwidth", " GB/s")
    if prefill := report.prefill:
        peak = peak_name(report.main_form)
        sections[f"Prefill of {prefill.tokens} tokens"] = speed_rows(prefill, peak, " GMAC/s")
    if report.rows:
        sections["One step, with logits for every row"] = _curve(report.rows)
    if python := report.python:
        sections["Python's time a step"] = [
            ("greedy", show(python.greedy, " ms", 1e3, 3)),
            ("default sampling", show(python.sampled, " ms", 1e3, 3)),
        ]
    return sections


def peak_name(main_form: str) -> str:
    return "float peak" if main_form in ("f32", "f16", "bf16") else "int8 peak"


def _startup(startup: Startup) -> _Rows:
    rows: _Rows = [("", "Python", "load", "prompt", "first token", "resident", "over the peer")]
    for name, x in startup.arms.items():
        parts = (f"{part.median:.2f}" for part in (x.python_seconds, x.load_seconds, x.prompt_seconds))
        size = format_size(int(x.resident_bytes.median))
        rows.append((name, *parts, show(x.first_token_seconds), size, show(x.times_peer, "x")))
    return rows if any(x.times_peer for x in startup.arms.values()) else [row[:-1] for row in rows]


def _memory(memory: Memory) -> _Rows:
    rows: _Rows = [("", "after loading", "peak while loading", "peak while running", "", "file-backed")]
    for name, x in memory.arms.items():
        sizes = map(format_size, (x.loaded_bytes, x.loading_peak_bytes, x.peak_bytes))
        backed = "-" if x.file_backed_bytes is None else format_size(x.file_backed_bytes)
        rows.append((name, *sizes, f"{x.peak_bytes / memory.file_bytes:.2f}x the file", backed))
    return [
        *rows,
        ("file", format_size(memory.file_bytes)),
        ("forerun's cache", format_size(memory.cache_bytes)),
    ]


def speed_rows(speed: Speed, limit: str, unit: str) -> _Rows:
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
