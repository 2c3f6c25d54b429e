"""The tuner's findings as a picture."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from forerun.measure.report import Report
from forerun.measure.rounds import Figure
from forerun.measure.tuning.confirm import label
from forerun.options import COMPUTE_LAYOUTS

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure as Picture
    from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

    layouts = list(dict.fromkeys(row.layout for row in report.sweep))
    height = 1.8 + 0.26 * max(len(layouts), 1.5 * len(report.finalists))
    picture = Picture(figsize=(13, height), layout="constrained")
    prefill, decode, whole = picture.subplots(1, 3)
    for axes, step in ((prefill, "prefill"), (decode, "decode")):
        for i, compute in enumerate(COMPUTE_LAYOUTS):
            rows = [row for row in report.sweep if row.compute == compute]
            places = [layouts.index(row.layout) + 0.3 * i - 0.15 for row in rows]
            _dots(axes, [getattr(row, step) for row in rows], places, f"compute {compute}", "os"[i])
        _frame(axes, layouts, f"Attention alone: {step}", "time over the default's (lower is better)")
        low, high = axes.get_xlim()
        if high > 4 * max(low, 0.5):
            axes.set_xscale("log")
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
            axes.xaxis.set_minor_formatter(NullFormatter())
    picture.legend(*prefill.get_legend_handles_labels(), loc="outside lower left", ncols=2, frameon=False)
    names = [
        label(x.layouts) + ("\n(winner)" if x.layouts == report.winner else "") for x in report.finalists
    ]
    _dots(whole, [row.speedup for row in report.finalists], range(len(names)), None, "kD")
    _frame(
        whole, names, f"End to end, {report.depth} tokens deep", "speed over the default's (higher is better)"
    )
    setting = report.conditions
    title = f"{Path(setting.model or '').name}, {setting.kv} cache; {setting.cpu}, threads: {setting.threads}"
    picture.suptitle(f"{title}. Median, lowest to highest.", parse_math=False)
    picture.savefig(path, dpi=120)


def _dots(axes: "Axes", figures: list[Figure], places: Sequence[float], name: str | None, mark: str) -> None:
    spread = [[x.median - x.low for x in figures], [x.high - x.median for x in figures]]
    axes.errorbar([x.median for x in figures], places, xerr=spread, fmt=mark, markersize=4, label=name)


def _frame(axes: "Axes", names: list[str], title: str, measure: str) -> None:
    axes.axvline(1, color="grey", linewidth=1, zorder=0)
    axes.set_yticks(range(len(names)), names)
    axes.set(title=title, xlabel=measure, ylim=(len(names) - 0.5, -0.5))
    axes.grid(alpha=0.25)
