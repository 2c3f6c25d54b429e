"""The benchmark of the attention op, beside the limits of memory and of arithmetic.

A step is one layer's, and includes turning and writing the new rows. Successive steps read different
stretches of a cache that is far larger than the CPU's. The limit is the time that bandwidth or arithmetic
alone would need, whichever is longer; quantized values multiply at the int16 peak.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product

from forerun.measure import conditions
from forerun.measure.limits import MachineLimits, last_level_cache
from forerun.measure.report import Report, show
from forerun.measure.rounds import Figure, Finding, Progress, Rounds, ratio
from forerun.measure.settings import AttentionSettings, Heads
from forerun.measure.switches import Workpiece, compare
from forerun.measure.synthetic import TREE, SyntheticCache, pool_pages, require_memory
from forerun.options import Options, Switches, format_size
from forerun.plan.shapes import PAGE, PagedGroup, pages_for
from forerun.plan.weights import QuantType

_ROWS = (1, len(TREE))
_SHORT = 256  # positions in the sequence that runs beside idle pages
_SWITCHED_LAYERS = 8  # a scan can only be shared between layers
_Shapes = Mapping[str, PagedGroup]  # by KV type


def run(model: None, options: Options, settings: AttentionSettings, progress: Progress) -> Report:
    types, depths, rounds = settings.types(options), settings.depths, Rounds(settings.rounds, progress)
    ran = conditions.of_synthetic(options, types, rounds.count)
    layers = _SWITCHED_LAYERS if settings.ab else 1
    stored = {
        heads: {kv: PagedGroup(layers, heads.kv_heads, heads.head_size).stored_as(kv) for kv in types}
        for heads in settings.shapes
    }
    sizes = [
        [pool_pages(x, depths[-1]) * x.page_bytes for x in shapes.values()] for shapes in stored.values()
    ]
    if settings.ab:
        require_memory(max(map(max, sizes)), "lower --depth")
        return compare(settings.ab, _steps(stored, depths, ran, progress), rounds, ran)
    require_memory(max(map(sum, sizes)), "lower --depth, or give fewer --kv-types")
    found = [_measure(heads, shapes, depths, ran, rounds) for heads, shapes in stored.items()]
    report = Report(conditions=ran, last_level_cache_bytes=(size := last_level_cache()), shapes=found)
    report.heading(ran, ("CPU cache", format_size(size) if size else "unknown"))
    for shape in found:
        _show(report, shape)
    return report


def _steps(
    stored: Mapping[Heads, _Shapes], depths: Sequence[int], ran: Finding, progress: Progress
) -> Iterator[Workpiece]:
    def step(cache: SyntheticCache, depth: int, rows: int, switches: Switches) -> tuple[float, object]:
        cache.backend.configure(ran.layouts.compute, switches)
        return cache.seconds(depth, rows), cache.output(depth, rows)

    for heads, shapes in stored.items():
        for kv, shape in shapes.items():
            progress(f"{heads}: filling the {kv} cache")
            cache = SyntheticCache(
                shape, heads.group, pool_pages(shape, depths[-1]), ran.layouts, ran.threads
            )
            for depth, rows in product(depths, _ROWS):
                yield f"{heads} {kv} at {depth}, rows: {rows}", partial(step, cache, depth, rows)
            del cache  # before the next is made


def _measure(heads: Heads, shapes: _Shapes, depths: Sequence[int], ran: Finding, rounds: Rounds) -> Finding:
    arms: dict[str, Callable[[], float]] = {}
    caches = {}
    for kv, shape in shapes.items():
        rounds.progress(f"{heads}: filling the {kv} cache")
        pages = max(pool_pages(shape, depths[-1]), pages_for(_SHORT))
        caches[kv], alone = (
            SyntheticCache(shape, heads.group, count, ran.layouts, ran.threads)
            for count in (pages, pages_for(_SHORT))
        )
        for depth, rows in product(depths, _ROWS):
            arms[f"{kv} {depth} {rows}"] = partial(caches[kv].seconds, depth, rows)
        arms[f"{kv} alone"] = partial(alone.seconds, _SHORT, 1, warm=True)
        arms[f"{kv} beside"] = partial(caches[kv].seconds, _SHORT, 1, warm=True)
    limits = MachineLimits(alone.backend, ran.threads)
    peaks = {
        kind: limits.pair_peak if kind == "int16" else partial(limits.peak, QuantType(kind))
        for shape in shapes.values()
        for kind in _number_kinds(shape)
    }
    found = rounds.figures(str(heads), arms | peaks | {"bandwidth": limits.bandwidth})
    return Finding(
        **vars(heads),
        cache_bytes={kv: cache.pages * cache.shape.page_bytes for kv, cache in caches.items()},
        bandwidth=found["bandwidth"],
        peaks={kind: found[kind] for kind in peaks},
        costs=[
            cost(found, kv, shapes[kv], heads.group, depth, rows)
            for rows, kv, depth in product(_ROWS, shapes, depths)
        ],
        idle=[
            Finding(
                kv=kv,
                depth=_SHORT,
                idle_positions=cache.pages * PAGE - _SHORT,
                alone_seconds=found[f"{kv} alone"],
                beside_seconds=found[f"{kv} beside"],
                times_alone=found[f"{kv} beside"].over(found[f"{kv} alone"]),
            )
            for kv, cache in caches.items()
        ],
    )


def cost(
    found: Mapping[str, Figure], kv: str, shape: PagedGroup, group: int, depth: int, rows: int
) -> Finding:
    """Rows and the heads of a group share one read. Each multiplies once by a key and once by a value."""
    seconds, size = found[f"{kv} {depth} {rows}"], depth * shape.page_bytes / PAGE
    products = rows * group * shape.kv_heads * shape.head_size * depth
    peaks = zip(*(found[kind].samples for kind in _number_kinds(shape)), strict=True)
    floors = {
        "bandwidth": found["bandwidth"].into(size),
        "arithmetic": Figure.of(products / keys + products / values for keys, values in peaks),
    }
    limit = max(floors, key=lambda name: floors[name].median)
    return Finding(
        rows=rows,
        kv=kv,
        depth=depth,
        seconds=seconds,
        seconds_per_position=seconds.times(1 / depth),
        bytes_per_second=seconds.into(size),
        limit=limit,
        share_of_limit=floors[limit].over(seconds),
        times_f16=ratio(found.get(f"f16 {depth} {rows}"), seconds) if kv != "f16" else None,
        times_one_row=seconds.over(found[f"{kv} {depth} 1"]) if rows > 1 else None,
    )


def _number_kinds(shape: PagedGroup) -> tuple[str, str]:
    """What the kernel multiplies in, for keys and for values."""
    return shape.keys.value if shape.keys.quantized else "f32", "int16" if shape.values.quantized else "f32"


def _show(report: Report, shape: Finding) -> None:
    name = f"{shape.kv_heads} KV heads of {shape.head_size}, in groups of {shape.group}"
    sizes = ", ".join(f"{kv} {format_size(size)}" for kv, size in shape.cache_bytes.items())
    limits = {"read bandwidth": shape.bandwidth} | {f"{kind} peak": x for kind, x in shape.peaks.items()}
    report.section(f"{name}: limits", [("caches", sizes), *((x, show(limits[x], x)) for x in limits)])
    costs = [
        x.plus(
            depth=x.depth if x.depth % 1024 else f"{x.depth // 1024}K",
            seconds_per_position=x.seconds_per_position.median,
            bytes_per_second=x.bytes_per_second.median,
        )
        for x in shape.costs
    ]
    headings = {"seconds_per_position": "a position", "times_f16": "speed over f16"}
    report.table(f"{name}: one step", costs, **headings, times_one_row="cost over 1 row")
    report.table(f"{name}: alone and beside idle pages", shape.idle, times_alone="cost over alone")
