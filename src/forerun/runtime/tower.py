"""A model's vision tower: the memory that it takes from the cache, its loading, and its runs in slices.

Its weights, the largest tile's activations and the kept rows come out of the cache's memory at the first
picture, spare pages first. If that is too little, the context is cut with a warning, once no running request
is longer. A context that was asked for is never cut; the picture is refused. A server of several models
grants a tower its bytes on top of the engine's budget, where it has them.
"""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from forerun.backends.cpu import CpuBackend
from forerun.errors import ForerunError
from forerun.models import Vision
from forerun.options import MAX_GUESSES, Options, format_size
from forerun.plan.batch import Backend, Capacity, Outputs, Segment
from forerun.plan.blocks import Floats
from forerun.plan.ops import Plan
from forerun.plan.shapes import PAGE, pages_for
from forerun.runtime.devices import Placement
from forerun.runtime.memory import CacheLimits, Footprint, divide
from forerun.runtime.runner import MAX_SEQUENCES, Model, Runner

if TYPE_CHECKING:
    from PIL.Image import Image

_T = TypeVar("_T")
# It yields at the end of each slice: None, or the work of another thread that it cannot go on without.
Slices = Generator["Future[Any] | None", None, _T]

_KEPT_ROWS = 2048  # of encoded pictures, unless one tile has more


class TowerRoom(NamedTuple):
    """What is left of a model's cache beside its tower."""

    limits: list[int]  # the pages of each pool
    context: int


def tower_bytes(vision: Vision, target: Model, options: Options) -> int:
    """All that pictures add to a model's memory, at their largest."""
    total = kept_rows(vision) * target.plan.stand_in_width * 4
    for plan, capacity in _parts(vision):
        size = Placement(plan, capacity, options).footprint()
        total += plan.weight_bytes + size.fixed + pages_for(capacity.rows) * plan.cache.page_bytes
    if (span := longest_span(vision)) > options.prefill_chunk:
        total += Placement(target.plan, _wide(span, target.top_k), options).footprint().fixed
        if options.device != "cuda":  # a span's rows have no logits, and untouched memory costs nothing
            total -= span * target.plan.vocabulary * 4
    return total


def kept_rows(vision: Vision) -> int:
    return max(vision.most_patches // vision.merge, _KEPT_ROWS)


def longest_span(vision: Vision) -> int:
    """The most rows that see each other, and so must run in one step."""
    return vision.most_patches // vision.merge if vision.bidirectional else 0


def tower_room(vision: Vision, runner: Runner, name: str, options: Options, granted: int = 0) -> TowerRoom:
    """Past the bytes that it was `granted`, spare pages go, and then context, unless that was asked for."""
    options, granted = replace(options, device=runner.drafts_on), granted + runner.spare
    needed = tower_bytes(vision, Model(name, runner.plan, runner.context, runner.capacity.top_k), options)
    whole, *windowed = pools = runner.cache.pools
    held = sum(pool.limit * pool.page_bytes for pool in pools)
    at_once = [x.held_in(max(longest_span(vision), runner.capacity.rows)) for x in runner.cache.windows]
    size = Footprint(needed - granted, whole.page_bytes, sum(pool.page_bytes for pool in windowed), 0)
    try:
        left = CacheLimits(whole.limit, max((pool.limit for pool in windowed), default=0), 0)
        if needed > granted:
            left = divide(held, [size], max(at_once, default=0), runner.context, name, options)
    except ForerunError:
        limits, context = [], 0
    else:
        limits = [min(left.pages, whole.limit), *(min(left.window_pages, pool.limit) for pool in windowed)]
        short = [limit for limit, most in zip(limits[1:], at_once, strict=True) if limit < most]
        context = min(runner.context, min([limits[0], *short]) * PAGE)
    if context < (options.context or 1):
        remedy = "free some memory and load it again" if options.memory is None else "raise memory"
        beside = f" beside a context of {options.context}" if options.context else ""
        raise ForerunError(
            f"pictures need {format_size(needed)} of memory{beside}, and the budget leaves {name} "
            f"{format_size(held + granted)} for them and its cache; {remedy}, or try "
            + ("a smaller context" if options.context else "weights=q4")
        )
    return TowerRoom(limits, context)


class VisionTower:
    """It holds no memory until it first encodes. Only the engine's thread may run it."""

    def __init__(self, vision: Vision, runner: Runner, options: Options) -> None:
        self.vision = vision
        self.deadline = 0.0  # of the slice in progress, by `perf_counter`
        self.wide = runner  # the model, for a step whose span is longer than a chunk
        self._runner, self._options = runner, options
        self._worker = ThreadPoolExecutor(1, "forerun-pictures")  # loads, and resizes
        self._loading: Future[list[Backend]] | None = None
        self._backends: list[Backend] = []

    @property
    def loaded(self) -> bool:
        return bool(self._backends)

    def encode(self, image: Callable[[], "Image"]) -> Slices[Floats]:
        """A picture's rows, with any deep stack beside them. Starting another picture drops this one."""
        if not self.loaded:
            yield from self._load()
        vision, (tower, projector), rows = self.vision, self._backends, []
        tiles = self._tiles(image)
        coming = self._worker.submit(next, tiles, None)
        while tile := (yield from _result(coming)):
            coming = self._worker.submit(next, tiles, None)
            merged = vision.merged((yield from self._run(tower, tile)).named, len(tile.tokens))
            named = (yield from self._run(projector, merged)).named
            rows.append(np.hstack([named[name][: len(merged.tokens)] for name in vision.projector.outputs]))
        return np.concatenate(rows)

    def close(self) -> None:
        """Waits for a load that is under way."""
        self._worker.shutdown(cancel_futures=True)

    def _tiles(self, image: Callable[[], "Image"]) -> Iterator[Segment]:
        yield from self.vision.tiles(image())

    def _run(self, backend: Backend, segment: Segment) -> Slices[Outputs]:
        if perf_counter() >= self.deadline:
            yield None
        backend.begin([segment])
        while (outputs := backend.resume(max(self.deadline - perf_counter(), 0))) is None:
            yield None
        return outputs

    def _load(self) -> Slices[None]:
        """A load outlives the request that began it. One that fails is tried again for the next picture."""
        runner, parts = self._runner, _parts(self.vision)
        if isinstance(first := runner.backend, CpuBackend):
            self._loading = loading = self._loading or self._worker.submit(self._beside, first)
            while not loading.done():
                yield loading
            self._loading = None
            backends = loading.result()
        else:  # a GPU is used from one thread at a time
            backends = [first.companion(plan, capacity, own_cache=True) for plan, capacity in parts]
        backends[0].add_pages(pages_for(self.vision.most_patches))
        if (span := longest_span(self.vision)) > self._options.prefill_chunk:
            self.wide = runner.companion(runner.plan, _wide(span, runner.capacity.top_k))
        self._backends = backends

    def _beside(self, first: CpuBackend) -> list[Backend]:
        """They share the model's threads and nothing else, so it may run meanwhile."""
        runner = self._runner
        made = [CpuBackend(*part, runner.threads, first.pool) for part in _parts(self.vision)]
        for backend in made:
            backend.configure(runner.layouts.compute, self._options.switches)
        return [*made]


def _result(future: "Future[_T]") -> Slices[_T]:
    while not future.done():
        yield future
    return future.result()


def _parts(vision: Vision) -> list[tuple[Plan, Capacity]]:
    patches = vision.most_patches
    return [(vision.tower, Capacity(patches, 1)), (vision.projector, Capacity(patches // vision.merge, 1))]


def _wide(span: int, top_k: int) -> Capacity:
    return Capacity(span + MAX_SEQUENCES + MAX_GUESSES, top_k)
