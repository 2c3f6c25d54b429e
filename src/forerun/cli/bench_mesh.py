"""Lays out what `forerun bench --mesh` finds."""

from itertools import groupby

from forerun.cli.bench_cache import write_heading
from forerun.cli.figures import show, write_section
from forerun.measure.mesh.report import MeshReport, Projection, Quality, Speeds


def write_mesh(report: MeshReport) -> None:
    write_heading(report.conditions, ("text", report.text))
    for depth, rows in groupby(report.quality, lambda row: row.depth):
        _write_quality(depth, list(rows))
    for speeds in report.speeds:
        _write_speeds(speeds)
    if report.projections:
        _write_projections(report.projections)


def _write_quality(depth: int, found: list[Quality]) -> None:
    first = found[0]
    rows = [("window", "tolerance", "hits", "mean KL", "top-1 agreement", "facts found")]
    rows += [
        (
            str(x.window),
            f"{x.tolerance:g}",
            f"{x.hit_rate:.1%}",
            f"{x.kl.value:.2g}",
            f"{x.top1_agreement.value:.1%}",
            f"{x.facts_found} of {x.facts}",
        )
        for x in found
    ]
    if first.facts:
        rows.append(("exact", "", "", "", "", f"{first.facts_found_exactly} of {first.facts}"))
    title = f"Quality of {first.tokens} tokens at a depth of {depth}, against exact attention"
    write_section(title, [row if first.facts else row[:-1] for row in rows])


def _write_speeds(found: Speeds) -> None:
    threads = found.device_threads
    rows: list[tuple[str, ...]] = [
        ("", "hits", "ms a step", "over one device", "predicted", "share of gain", "predicted side by side"),
        (f"one device, threads: {threads}", "", show(found.one_device_seconds, "", 1e3, 1)),
        (
            f"one device, threads: {2 * threads}",
            "",
            show(found.joined_seconds, "", 1e3, 1),
            show(found.joined_speedup, "x", digits=3),
        ),
    ]
    rows += [
        (
            f"mesh, tolerance {x.tolerance:g}",
            f"{x.hit_rate:.1%}",
            show(x.seconds, "", 1e3, 1),
            show(x.speedup, "x", digits=3),
            f"{x.predicted:.3f}x",
            "-" if x.share_of_gain is None else f"{x.share_of_gain:.0%}",
            f"{x.predicted_side_by_side:.3f}x",
        )
        for x in found.meshes
    ]
    write_section(f"Speed of {found.steps} steps at a depth of {found.depth}, window {found.window}", rows)
    ops = [(name, f"{seconds * 1e3:.2f} ms") for name, seconds in found.op_seconds.items()]
    link = ("link, a layer", f"{found.link_seconds * 1e6:.0f} us")
    write_section(f"A step's ops at a depth of {found.depth}, on one device", [*ops, link])


def _write_projections(found: list[Projection]) -> None:
    rates = list(dict.fromkeys(x.hit_rate for x in found))
    rows = [("depth", "each device", *(f"{rate:.0%} hits" for rate in rates))]
    for (depth, speed), own in groupby(found, lambda x: (x.depth, x.times_as_fast)):
        rows.append((str(depth), f"{speed}x this one", *(f"{x.speedup:.2f}x" for x in own)))
    write_section("Projection, not measured: two devices with memory of their own, over one", rows)
