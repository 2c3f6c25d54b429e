"""Quality against the tolerance, as a picture: a row for each depth, and a line for each window."""

from collections.abc import Callable
from pathlib import Path

from forerun.measure.report import Report
from forerun.measure.rounds import Finding

_PANELS: dict[str, Callable[[Finding], float]] = {
    "hits, %": lambda x: 100 * x.hit_rate,
    "mean KL, nats": lambda x: x.kl.value,
    "top-1 agreement, %": lambda x: 100 * x.top1_agreement.value,
    "facts found (grey: exact)": lambda x: x.facts_found,
}


def plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = report.quality
    depths, windows = sorted({x.depth for x in rows}), sorted({x.window for x in rows})
    panels = list(_PANELS.items())[: 4 if rows[0].facts else 3]
    picture = Figure(figsize=(3.2 * len(panels), 0.9 + 2.6 * len(depths)), layout="constrained")
    grid = picture.subplots(len(depths), len(panels), squeeze=False, sharex=True, sharey="col")
    for line, depth in zip(grid, depths, strict=True):
        for axes, (title, value) in zip(line, panels, strict=True):
            for i, window in enumerate(windows):
                own = [x for x in rows if (x.depth, x.window) == (depth, window)]
                style = {"marker": "os^Dv"[i % 5], "fillstyle": "none", "label": f"window {window}"}
                axes.plot([x.tolerance for x in own], [value(x) for x in own], **style)
            axes.set(title=title, xlabel="tolerance")
            axes.grid(alpha=0.25)
        line[0].set_ylabel(f"{depth} tokens deep")
        if own[0].facts:
            line[3].axhline(own[0].facts_found_exactly, color="grey", zorder=0)
            line[3].set(ylim=(-0.3, own[0].facts + 0.3), yticks=range(own[0].facts + 1))
    picture.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower left", ncols=5, frameon=False)
    names = (Path(name).name for name in (report.conditions.model or "", report.text))
    picture.suptitle("Attention speculation: {} on {}".format(*names), parse_math=False)
    picture.savefig(path, dpi=100)
