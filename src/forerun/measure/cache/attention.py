"""The benchmark of the attention op, beside the limits of memory and of arithmetic."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product

from forerun.cache.pages import pages_for
from forerun.measure.cache import conditions
from forerun.measure.cache.report import AttentionCost, AttentionReport, Conditions, IdleCost, ShapeCosts
from forerun.measure.cache.synthetic import TREE, SyntheticCache, pool_pages, require_memory
from forerun.measure.limits import Limits, last_level_cache
from forerun.measure.rounds import Figure, Rounds
from forerun.measure.settings import ROUNDS, BenchSettings, Heads, LongContext
from forerun.options import Options
from forerun.plan.shapes import PAGE, CacheShape
from forerun.plan.weights import QuantType

SHAPES = (Heads(4, 256, 6), Heads(8, 128, 4), Heads(32, 64, 1))
DEPTHS = (16 << 10, 64 << 10, 128 << 10, 240 << 10)
ROWS = (1, len(TREE))
_SHORT = 256  # positions in the sequence that runs beside idle pages


def bench_attention(
    options: Options, settings: BenchSettings, wanted: LongContext, progress: Callable[[str], None]
) -> AttentionReport:
    types, depths = wanted.types(options), wanted.depths or DEPTHS
    rounds = Rounds(settings.rounds or ROUNDS, progress)
    setting = conditions.of_synthetic(options, types, rounds.count)
    stored = {
        heads: {kv: CacheShape(1, heads.kv_heads, heads.head_size).stored_as(kv) for kv in types}
        for heads in wanted.shapes or SHAPES
    }
    for shapes in stored.values():
        size = sum(pool_pages(shape, depths[-1]) * shape.page_bytes for shape in shapes.values())
        require_memory(size, "lower --depth, or give fewer --kv-types")
    return AttentionReport(
        conditions=setting,
        last_level_cache_bytes=last_level_cache(),
        shapes=[_measure(heads, shapes, depths, setting, rounds) for heads, shapes in stored.items()],
    )


def _measure(
    heads: Heads, shapes: Mapping[str, CacheShape], depths: Sequence[int], setting: Conditions, rounds: Rounds
) -> ShapeCosts:
    arms: dict[str, Callable[[], float]] = {}
    caches = {}
    for kv, shape in shapes.items():
        rounds.progress(f"{heads}: filling the {kv} cache")
        pages = max(pool_pages(shape, depths[-1]), pages_for(_SHORT))
        caches[kv], alone = (
            SyntheticCache(shape, heads.group, count, setting.layouts, setting.threads)
            for count in (pages, pages_for(_SHORT))
        )
        for depth, rows in product(depths, ROWS):
            arms[f"{kv} {depth} {rows}"] = partial(caches[kv].seconds, depth, rows)
        arms[f"{kv} alone"] = partial(alone.seconds, _SHORT, 1, warm=True)
        arms[f"{kv} beside"] = partial(caches[kv].seconds, _SHORT, 1, warm=True)
    limits = Limits(alone.backend, setting.threads)
    peaks = {
        kind: limits.pair_peak if kind == "int16" else partial(limits.peak, QuantType(kind))
        for shape in shapes.values()
        for kind in _number_kinds(shape)
    }
    found = rounds.figures(str(heads), arms | peaks | {"bandwidth": limits.bandwidth})
    return ShapeCosts(
        **heads._asdict(),
        cache_bytes={kv: cache.pages * cache.shape.page_bytes for kv, cache in caches.items()},
        bandwidth=found["bandwidth"],
        peaks={kind: found[kind] for kind in peaks},
        costs=[
            cost(found, kv, shapes[kv], heads.group, depth, rows)
            for rows, kv, depth in product(ROWS, shapes, depths)
        ],
        idle=[
            IdleCost(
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
    found: Mapping[str, Figure], kv: str, shape: CacheShape, group: int, depth: int, rows: int
) -> AttentionCost:
    """Rows and the heads of a group share one read. Each multiplies once by a key and once by a value."""
    seconds, f16 = found[f"{kv} {depth} {rows}"], found.get(f"f16 {depth} {rows}")
    size = depth * shape.page_bytes / PAGE
    products = rows * group * shape.kv_heads * shape.head_size * depth
    peaks = zip(*(found[kind].samples for kind in _number_kinds(shape)), strict=True)
    floors = {
        "bandwidth": Figure.of(size / rate for rate in found["bandwidth"].samples),
        "arithmetic": Figure.of(products / keys + products / values for keys, values in peaks),
    }
    limit = max(floors, key=lambda name: floors[name].median)
    return AttentionCost(
        kv=kv,
        depth=depth,
        rows=rows,
        seconds=seconds,
        bytes_per_second=Figure.of(size / sample for sample in seconds.samples),
        seconds_per_position=seconds.times(1 / depth),
        limit=limit,
        share_of_limit=floors[limit].over(seconds),
        times_f16=f16.over(seconds) if f16 and kv != "f16" else None,
        times_one_row=seconds.over(found[f"{kv} {depth} 1"]) if rows > 1 else None,
    )


def _number_kinds(shape: CacheShape) -> tuple[str, str]:
    """What the kernel multiplies in, for keys and for values."""
    return shape.keys.value if shape.keys.quantized else "f32", "int16" if shape.values.quantized else "f32"
