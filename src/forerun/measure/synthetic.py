"""The attention op by itself, over a cache of seeded random rows."""

import statistics
from dataclasses import replace
from time import perf_counter

import numpy as np

from forerun.backends.cpu import CpuBackend
from forerun.cache.pools import slab_pages
from forerun.errors import ForerunError
from forerun.measure.limits import last_level_cache
from forerun.options import Switches, format_size
from forerun.plan.batch import Capacity, Segment
from forerun.plan.layout import Layouts
from forerun.plan.ops import Plan, Rope, Tensor
from forerun.plan.record import Recorder
from forerun.plan.shapes import PAGE, CacheShape, PagedGroup, pages_for
from forerun.plan.weights import GROUP, QuantType, Weight
from forerun.runtime.machine import free_memory

TREE = [-1, 0, 0, 1]  # a token, two guesses at the next, and one after the first guess
_SEED_PAGES = 2
_CACHES = 8  # times the last-level cache
_LEAST_BYTES = 256 << 20
_MOST_STRETCHES = 64
_SAMPLE_SECONDS = 0.04


def cold_pages(shape: PagedGroup) -> int:
    """So many that a page has left the CPU's caches by the time that it is read again."""
    return -(-max(_CACHES * last_level_cache(), _LEAST_BYTES) // shape.page_bytes)


def pool_pages(shape: PagedGroup, depth: int) -> int:
    """For sequences of up to `depth`: whole ones, and enough to be cold unless they are very short."""
    pages = pages_for(depth)
    return pages * min(-(-cold_pages(shape) // pages), _MOST_STRETCHES)


def require_memory(size: int, remedy: str) -> None:
    if size > (free := free_memory() * 0.8):
        raise ForerunError(
            f"the caches need {format_size(size)} of memory, and {format_size(free)} can be spared; {remedy}"
        )


class SyntheticCache:
    """Filled once. A sequence is a stretch of its pages, and each timed step takes the next stretch.

    Slabs take the prompt's layout and the decode layout by turns.
    """

    def __init__(self, shape: PagedGroup, group: int, pages: int, layouts: Layouts, threads: int) -> None:
        self.shape, self.pages = shape, pages
        self.backend = CpuBackend(_plan(shape, group), Capacity(rows=PAGE, top_k=1), threads)
        self.backend.configure(layouts.compute, Switches())
        self._next = 0
        slab = slab_pages(shape.page_bytes)
        for i in range(-(-pages // slab)):
            self.backend.add_pages(slab, layouts.decode if i % 2 else layouts.prompt)
        seeds = min(_SEED_PAGES, pages)
        for page in range(seeds):
            self.backend.run([Segment(list(range(page * PAGE, (page + 1) * PAGE)), 0, [page], [], 1)])
        for first in range(seeds, pages, seeds):
            targets = range(first * PAGE, min(first + seeds, pages) * PAGE)
            self.backend.copy_slots(list(range(len(targets))), list(targets))

    def seconds(self, depth: int, rows: int, *, warm: bool = False) -> float:
        """A layer's time for the last `rows` of `depth` positions. Quick steps repeat, and give a median."""
        times: list[float] = []
        spent = 0.0
        while not times or spent < _SAMPLE_SECONDS:
            if warm or self._next + pages_for(depth) > self.pages:
                self._next = 0
            batch = [self._segment(self._next, depth, rows)]
            self._next += pages_for(depth)
            started = perf_counter()
            self.backend.run(batch)
            times.append(perf_counter() - started)
            spent += times[-1]
        return statistics.median(times) / self.shape.layers

    def output(self, depth: int, rows: int) -> bytes:
        segment = self._segment(0, depth, rows)
        return self.backend.run([segment]).whole[: segment.logits].tobytes()

    def _segment(self, first_page: int, depth: int, rows: int) -> Segment:
        """As many rows as TREE has are that tree, and any other count is a chunk of text."""
        pages = list(range(first_page, first_page + pages_for(depth)))
        parents = TREE if rows == len(TREE) else []
        return Segment(list(range(rows)), depth - rows, pages, parents, len(parents) or 1)


def _plan(shape: PagedGroup, group: int) -> Plan:
    """Token i's query, key and value are row i of three tables, in every layer."""
    random, size = np.random.default_rng(0), shape.head_size
    recorder, rope = Recorder(), Rope(10000.0 ** -np.linspace(0, 1, size // 2, endpoint=False))

    def table(rows: int, columns: int, scale: float = 1) -> Weight:
        raw = (random.standard_normal((rows, columns), np.float32) * np.float32(scale)).view(np.uint8)
        return Weight(
            "synthetic", (rows, columns), QuantType.F32, QuantType.F32, lambda start, stop: raw[start:stop]
        )

    def rows(width: int) -> Tensor:
        if not width % GROUP:
            return recorder.embed(table(_SEED_PAGES * PAGE, width))
        return recorder.matmul(rows(GROUP), table(width, GROUP, GROUP**-0.5))  # a table holds whole groups

    q, k, v = (rows(shape.kv_heads * size * heads) for heads in (group, 1, 1))
    values = None if shape.latent else v
    outputs = [recorder.attention(q, k, values, size, size**-0.5, rope) for _ in range(shape.layers)]
    return replace(recorder.finish(outputs[-1]), cache=CacheShape((shape,)))
