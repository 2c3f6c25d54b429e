"""Two devices in one process: two thread pools that share weights, with a cache each."""

import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.backends.cpu import CpuBackend
from forerun.errors import ForerunError
from forerun.mesh.backend import Mesh, Timeline, may_skip, with_hits
from forerun.mesh.placement import Apart
from forerun.mesh.rewrite import HITS, Speculation, on_two_devices
from forerun.options import Switches
from forerun.plan.batch import Batch, Capacity, Outputs
from forerun.plan.ops import Plan
from forerun.plan.shapes import addresses

_TURNS = 10
# Devices in one process share a memory bus, so running on from a wrong guess slows the main path. After this
# many steps without a skip in a layer, the receiver rests there until the next hit. No bit changes.
_PATIENCE = 8


def half(threads: int) -> int:
    """Each device's threads. The main path passes between the two, so they are alike."""
    return max(threads // 2, 1)


class Pair:
    """Runs a plan for two devices: the first on the caller's thread, and the second on one of its own."""

    def __init__(
        self,
        first: CpuBackend,
        second: CpuBackend,
        timeout: float,
        links: tuple[_native.LocalLink, _native.LocalLink] | None = None,
    ) -> None:
        self.devices = first, second
        self._timeout, self._broken = timeout, False
        self._misses: NDArray[np.int64] | int = 0  # in a row, by layer
        self._resting: list[int] = []
        self._links = links or _native.LocalLink.pair(timeout)
        for rank, device in enumerate(self.devices):
            device.mesh.connect(self._links[rank], rank)
        self._batches: SimpleQueue[Batch | None] = SimpleQueue()
        self._results: SimpleQueue[Outputs | Exception] = SimpleQueue()
        work = second, self._links[1], self._batches, self._results
        thread = threading.Thread(target=_serve, args=work, name="forerun-device-1", daemon=True)
        thread.start()
        self._apart = Apart(thread)
        weakref.finalize(self, self._batches.put, None)

    def run(self, batch: Batch) -> Outputs:
        if self._broken:
            raise ForerunError("the two devices are out of step after a fault; load the model again")
        self._broken = True
        self._apart.from_caller()
        self._batches.put(batch)
        try:
            first, second = self._both(batch)
        except _native.LinkError as error:
            raise ForerunError(f"{error} (device_timeout is {self._timeout:g} s)") from error
        self._broken = False
        rows = sum(len(segment.tokens) for segment in batch)
        hits = np.maximum(first.named[HITS][:rows], second.named[HITS][:rows])
        if isinstance(self.devices[0], CpuBackend):  # a GPU's streams have no way to rest
            self._learn(hits.all(axis=0))
        return with_hits(first if self.devices[0].mesh.is_sender else second, hits)

    def _learn(self, all_hit: NDArray[np.bool_] | np.bool_) -> None:
        self._misses = misses = np.where(all_hit, 0, self._misses + 1)
        if (resting := np.flatnonzero(misses >= _PATIENCE).tolist()) != self._resting:
            self._resting = resting
            for device in self.devices:
                device.mesh.rest_in(resting)

    def _both(self, batch: Batch) -> tuple[Outputs, Outputs]:
        try:
            first = self.devices[0].run(batch)
            second = self._answer()
        except BaseException as error:
            # The second device posts its fault before it closes the link, and that is then the cause.
            if not isinstance(error, _native.LinkError) or self._results.empty():
                self._links[0].close()
                raise
            second = self._results.get()
            raise (second if isinstance(second, Exception) else error) from None
        if isinstance(second, Exception):
            raise second
        return first, second

    def _answer(self) -> Outputs | Exception:
        for _ in range(_TURNS):  # time in which the whole process was stopped counts as one turn
            with suppress(Empty):
                return self._results.get(timeout=self._timeout / _TURNS)
        raise _native.LinkError("the other device did not answer in time")


def _serve(
    device: CpuBackend,
    link: _native.LocalLink,
    batches: "SimpleQueue[Batch | None]",
    results: "SimpleQueue[Outputs | Exception]",
) -> None:
    while (batch := batches.get()) is not None:
        try:
            results.put(device.run(batch))
        except Exception as error:
            results.put(error)
            link.close()  # or the first device would wait out its time


class LocalMesh(Mesh):
    """A step that cannot skip runs on all threads as one device, and its new slots are copied across."""

    def __init__(
        self,
        whole: CpuBackend,
        plan: Plan,
        capacity: Capacity,
        how: Speculation,
        threads: int,
        timeout: float,
    ) -> None:
        super().__init__(whole, plan, capacity, how)
        split, each = on_two_devices(plan, how), half(threads)
        first = CpuBackend(split, capacity, each, weights_of=whole, cache_of=whole)
        second = CpuBackend(split, capacity, each, weights_of=whole)
        self.pair = Pair(first, second, timeout)
        # The second cache on all threads, for copying. It never runs, so one row will do.
        self._first = whole
        self._second = CpuBackend(
            plan, Capacity(1, 1), threads, whole.pool, weights_of=whole, cache_of=second
        )

    def run(self, batch: Batch) -> Outputs:
        if may_skip(batch):
            return self.pair.run(self.offered(batch))
        outputs = super().run(batch)
        for group in range(len(self._first.groups)):
            tables = [(x.table(group), range(x.start, x.start + len(x.tokens))) for x in batch]
            slots = [at for pages, new in tables for at in addresses(pages, new)]
            self._second.copy_slots(slots, slots, [group], self._first)
        return outputs

    def _add_to_second(self, count: int, layout: str, groups: Sequence[int] | None) -> None:
        self._second.add_pages(count, layout, groups)

    def copy_slots(self, sources: list[int], targets: list[int], groups: Sequence[int] | None = None) -> None:
        for cache in (self._first, self._second):
            cache.copy_slots(sources, targets, groups)

    def write_page(self, group: int, page: int, count: int, data: NDArray[np.uint8]) -> None:
        for cache in (self._first, self._second):
            cache.write_page(group, page, count, data)

    def configure(self, compute_layout: str, switches: Switches) -> None:
        for device in self.pair.devices:
            device.configure(compute_layout, switches)

    def trace(self, on: bool) -> None:
        for device in self.pair.devices:
            device.trace(on)

    def timelines(self) -> list[Timeline]:
        return [device.timeline() for device in self.pair.devices]
