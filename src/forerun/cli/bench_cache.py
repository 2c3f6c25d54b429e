"""Lays out what `forerun bench` finds with --attention, --depth and --ab."""

from forerun.cli.bench_sections import peak_name, speed_rows
from forerun.cli.figures import hit_rates, show, write_section
from forerun.cli.terminal import write_columns
from forerun.measure.cache.report import (
    AttentionReport,
    Conditions,
    DepthReport,
    Fill,
    ShapeCosts,
    SwitchReport,
)
from forerun.options import format_size


def write_attention(report: AttentionReport) -> None:
    size = report.last_level_cache_bytes
    write_heading(report.conditions, ("CPU cache", format_size(size) if size else "unknown"))
    for shape in report.shapes:
        _write_shape(shape)


def write_depth(report: DepthReport) -> None:
    peers = [("peer", f"{report.peer['name']}; settings: {report.peer['settings']}")] if report.peer else []
    copies = [] if report.fill else [("contents", "synthetic: copies of one block")]
    write_heading(report.conditions, *peers, *copies)
    depth = report.depth
    if report.fill:
        write_section(f"Prefill of all {depth} tokens, in a single run", _fill_rows(report.fill, depth))
    if decode := report.decode:
        title = f"Decode of {decode.tokens} tokens at a depth of {depth}"
        hits = (
            [("attention hits", hit_rates(report.attention_hit_rates))] if report.attention_hit_rates else []
        )
        write_section(title, [*speed_rows(decode, "read bandwidth", " GB/s"), *hits])
    if prefill := report.prefill:
        title = f"Prefill of the last {prefill.tokens} tokens before {depth}"
        write_section(title, speed_rows(prefill, peak_name(report.main_form), " GMAC/s"))


def _fill_rows(fill: Fill, depth: int) -> list[tuple[str, str]]:
    rows = [("forerun", f"{depth / fill.seconds:.1f} tokens/s, {fill.seconds:.1f} s")]
    if fill.peer_seconds:
        rows.append(("peer", f"{depth / fill.peer_seconds:.1f} tokens/s, {fill.peer_seconds:.1f} s"))
        rows.append(("forerun / peer", f"{fill.peer_seconds / fill.seconds:.2f}x"))
    growth, share = format_size(fill.resident_growth_bytes), fill.resident_growth_bytes / fill.token_bytes
    return [*rows, ("memory grew by", f"{growth}, {share:.2f}x the tokens' {format_size(fill.token_bytes)}")]


def write_switch(report: SwitchReport) -> None:
    write_heading(report.conditions)
    rows = [
        (
            row.work,
            show(row.on_seconds, "", 1e3),
            show(row.off_seconds, "", 1e3),
            show(row.speedup, "x", digits=3),
            "yes" if row.same_result else "NO",
        )
        for row in report.comparisons
    ]
    columns = ("work", "ms on", "ms off", "speed, on over off", "same result")
    write_section(f"{report.switch}, on and off", [columns, *rows])


def write_heading(conditions: Conditions, *more: tuple[str, str]) -> None:
    model = f"{conditions.model} (weights in {conditions.weights})"
    layouts = conditions.layouts
    write_columns(
        [
            ("model", model if conditions.model else "none: synthetic, one layer's attention on random rows"),
            (
                "cache",
                f"{conditions.kv}; layout {layouts.prompt}-{layouts.decode}, compute {layouts.compute}",
            ),
            ("machine", f"{conditions.cpu}, {conditions.isa}, threads: {conditions.threads}"),
            *more,
            ("figures", f"median (lowest to highest), rounds: {conditions.rounds}"),
        ]
    )


def _write_shape(shape: ShapeCosts) -> None:
    name = f"{shape.kv_heads} KV heads of {shape.head_size}, " + (
        f"in groups of {shape.group}" if shape.group > 1 else "MHA"
    )
    write_section(
        f"{name}: limits",
        [
            ("caches", ", ".join(f"{kv} {format_size(size)}" for kv, size in shape.cache_bytes.items())),
            ("read bandwidth", show(shape.bandwidth, " GB/s", 1e-9, 1)),
            *((f"{kind} peak", show(peak, " GMAC/s", 1e-9, 1)) for kind, peak in shape.peaks.items()),
        ],
    )
    columns = ("rows", "type", "depth", "ms", "ns a position", "GB/s", "limit", "share of it")
    costs = [
        (
            str(cost.rows),
            cost.kv,
            str(cost.depth) if cost.depth % 1024 else f"{cost.depth // 1024}K",
            show(cost.seconds, "", 1e3),
            f"{cost.seconds_per_position.median * 1e9:.1f}",
            f"{cost.bytes_per_second.median / 1e9:.1f}",
            cost.limit,
            show(cost.share_of_limit, "%", 100, 0),
            show(cost.times_f16, "x"),
            show(cost.times_one_row, "x"),
        )
        for cost in shape.costs
    ]
    write_section(f"{name}: one step", [(*columns, "speed over f16", "cost over 1 row"), *costs])
    idle = [
        (
            row.kv,
            str(row.idle_positions),
            show(row.alone_seconds, "", 1e6, 1),
            show(row.beside_seconds, "", 1e6, 1),
            show(row.times_alone, "x"),
        )
        for row in shape.idle
    ]
    write_section(
        f"{name}: a sequence of {shape.idle[0].depth}, alone and beside idle pages",
        [("type", "idle positions", "us alone", "us beside", "cost over alone"), *idle],
    )
