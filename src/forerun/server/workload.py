"""What the requests of all models share: the limits, the queue, the worker threads and the metrics."""

import asyncio
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Protocol, TypeVar

from forerun.engine.results import Status
from forerun.server.errors import ApiError
from forerun.server.limits import ServerLimits
from forerun.server.metrics import Metrics

_T = TypeVar("_T")
# Threads, by the most bytes of body that each lane takes. Large requests then hold up only each other.
_LANES = {16_000: 8, 256_000: 4, math.inf: 1}


class Failable(Protocol):
    def fail(self, error: ApiError) -> None: ...


class Workload:
    """Only the event loop calls it."""

    def __init__(self, statuses: Callable[[], Sequence[Status]], limits: ServerLimits | None = None) -> None:
        self.limits = limits or ServerLimits()
        self.load = 0  # answers waiting or running, and requests that are being read or prepared
        self.metrics = Metrics(statuses, lambda: self.load)
        self.closed: ApiError | None = None
        self._large_bodies = 0
        self._under_way: set[Failable] = set()
        self._lanes = {most: ThreadPoolExecutor(n, "forerun-request") for most, n in _LANES.items()}

    async def offload(self, call: Callable[[], _T], size: int = 0) -> _T:
        lane = next(lane for most, lane in self._lanes.items() if size <= most)
        return await asyncio.get_running_loop().run_in_executor(lane, call)

    @contextmanager
    def admitted(self, count: int = 1) -> Iterator[None]:
        """Holds places in the queue. An idle server takes any one request."""
        if self.load and self.load + count > self.limits.queue:
            message = f"the queue of {self.limits.queue} answers is full; try again shortly"
            raise ApiError(429, message, code="queue_full")
        self.load += count
        try:
            yield
        finally:
            self.load -= count

    @contextmanager
    def large_body(self) -> Iterator[None]:
        """Holds a place for one, since a queue full of them would not fit in memory."""
        if self._large_bodies >= self.limits.large_bodies:
            message = f"{self._large_bodies} large bodies are being read already; try again shortly"
            raise ApiError(429, message, code="queue_full")
        self._large_bodies += 1
        try:
            yield
        finally:
            self._large_bodies -= 1

    @contextmanager
    def watching(self, work: Failable) -> Iterator[None]:
        """So that `close` reaches it."""
        if self.closed:
            raise self.closed
        self._under_way.add(work)
        try:
            yield
        finally:
            self._under_way.remove(work)

    def close(self) -> None:
        """Fails every request, now and later."""
        self.closed = ApiError(503, "the server is shutting down; send the request again later")
        for work in self._under_way:
            work.fail(self.closed)
