"""`forerun bench --url`: runs the benchmark of servers, and lays out its report."""

from dataclasses import asdict

from forerun.cli.figures import show, write_section
from forerun.cli.terminal import progress_line, write_columns, write_json
from forerun.measure.serving.report import ServingReport, Throughput
from forerun.measure.serving.settings import Serving
from forerun.measure.settings import BenchSettings
from forerun.options import Options

_Rows = list[tuple[str, ...]]


def bench_servers(
    model: str, options: Options, settings: BenchSettings, serving: Serving, as_json: bool
) -> None:
    from forerun.measure.serving.bench import bench_serving

    with progress_line() as progress:
        report = bench_serving(model, options, settings, serving, progress)
    if as_json:
        write_json(asdict(report))
        return
    figures = f"median (lowest to highest), rounds: {report.rounds}"
    write_columns([("model", report.model), ("figures", figures)])
    for title, rows in _sections(report).items():
        write_section(title, rows)


def _sections(report: ServingReport) -> dict[str, _Rows]:
    sections: dict[str, _Rows] = {}
    for arms in filter(None, (report.one, report.many)):
        who = "One client" if arms[0].clients == 1 else f"{arms[0].clients} clients at once"
        sections[f"{who}, answers of up to {report.max_tokens} tokens"] = _speeds(arms)
        if any(arm.ratios for arm in arms):
            sections[f"{who}, ratios within each round"] = _ratios(arms)
    if report.turn:
        rows = sections["A chat's second turn"] = [("arm", "prompt", "new", "prefilled", "first token")]
        for turn in report.turn:
            counts = (show(x, digits=0) for x in (turn.prompt_tokens, turn.new_tokens, turn.prefilled_tokens))
            rows.append((turn.arm, *counts, show(turn.first_token_seconds, " s")))
    if report.pause:
        sections[f"A prompt of about {report.long_prompt} tokens arrives during a stream"] = [
            ("arm", "stream's longest pause", "prompt's first token"),
            *(
                (x.arm, show(x.longest_pause_seconds, " s"), show(x.first_token_seconds, " s"))
                for x in report.pause
            ),
        ]
    return sections


def _speeds(arms: list[Throughput]) -> _Rows:
    rows: _Rows = [("arm", "total tokens/s", "decode tokens/s", "first token")]
    for arm in arms:
        speeds = (show(x, digits=1) for x in (arm.total_tokens_per_second, arm.decode_tokens_per_second))
        rows.append((arm.arm, *speeds, show(arm.first_token_seconds, " s")))
    return rows


def _ratios(arms: list[Throughput]) -> _Rows:
    rows: _Rows = [("arm", "to", "total", "decode")]
    for arm in arms:
        rows += [
            (arm.arm, x.to, show(x.total, "x", digits=3), show(x.decode, "x", digits=3)) for x in arm.ratios
        ]
    return rows
