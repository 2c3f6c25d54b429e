"""`forerun tune`: finds the fastest layouts for a model on this machine, and saves them."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from forerun.cli.bench_cache import write_heading
from forerun.cli.figures import show, write_section
from forerun.cli.flags import Json, Model
from forerun.cli.terminal import progress_bar, write_json
from forerun.errors import ForerunError
from forerun.measure.outputs import check_plot
from forerun.measure.tuning.plot import plot as draw
from forerun.measure.tuning.report import TuneReport
from forerun.measure.tuning.settings import TuneSettings
from forerun.options import Options
from forerun.plan.layout import Layouts

_Plot = Annotated[
    Path | None, typer.Option("--plot", metavar="FILE", help="Draw the results to a .png, .svg or .pdf file.")
]


def tune(
    model: Model, *, plot: _Plot = None, as_json: Json = False, settings: TuneSettings, options: Options
) -> None:
    """Find the fastest layouts of attention for a model on this machine, and save them for auto."""
    settings.check_against(options)
    if plot:
        check_plot(plot)
    from forerun.measure.tuning.tuner import tune_layouts
    from forerun.runtime.gpus import unless_asked

    with progress_bar() as progress:
        report = tune_layouts(model, unless_asked(options), settings, progress)
    if as_json:
        write_json(asdict(report))
    else:
        _write_report(report)
    if plot:
        draw(report, plot)
    if report.fault:
        raise ForerunError(report.fault)


def _write_report(report: TuneReport) -> None:
    write_heading(report.conditions)
    swept = [(x.compute, x.layout, show(x.prefill, "x"), show(x.decode, "x")) for x in report.sweep]
    write_section(
        f"Attention alone at a depth of {report.sweep_depth} (synthetic): time over the default's",
        [("compute", "layout", "prefill", "decode"), *swept],
    )
    if report.left_out:
        write_section(
            "Left out for lack of time; raise --seconds to try them", [(", ".join(report.left_out),)]
        )
    finalists = [
        (
            row.layouts.compute,
            f"{row.layouts.prompt}-{row.layouts.decode}",
            show(row.single_seconds, "", 1e3, 1),
            show(row.batch_seconds, "", 1e3, 1),
            "the default" if row.layouts == Layouts() else show(row.speedup, "x", digits=3),
        )
        for row in report.finalists
    ]
    columns = ("compute", "prompt-decode", "ms, one sequence", "ms, a batch", "speed over the default")
    write_section(f"End to end at a depth of {report.depth}", [columns, *finalists])
    write_section("Result", _result(report))


def _result(report: TuneReport) -> list[tuple[str, str]]:
    winner = report.winner
    distance = f"{report.default_behind:.1%} behind the fastest"
    if winner == Layouts():
        distance = f"{distance}, which is inside the noise" if report.default_behind else "is the fastest"
    return [
        ("winner", f"--compute-layout {winner.compute} --kv-layout {winner.prompt}-{winner.decode}"),
        ("the default", distance),
        ("saved to", report.profile or "nowhere"),
    ]
