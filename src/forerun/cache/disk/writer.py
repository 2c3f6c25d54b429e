"""The way to disk. The engine's thread copies a little between steps, and another thread writes it."""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import NamedTuple

from forerun.cache.disk.folder import DiskFolder
from forerun.cache.disk.workers import DiskThreads
from forerun.cache.portable import Bytes

_log = logging.getLogger("forerun")
_QUEUE_BYTES = 32 << 20  # of copies that wait for the disk; one entry may go past it
_STEP_BYTES, _STEP_ENTRIES = 16 << 20, 256  # that are copied, and looked at, between two steps
_REST = 60  # seconds without writing, after a failure


class Unsaved(NamedTuple):
    name: str
    stamp: int  # its place in the order of eviction
    copy: Callable[[], list[Bytes] | None]  # None if memory no longer holds it
    fresh: bool  # it was just computed, so a file of its name was of no use and is replaced
    outdated: Callable[[], list[str]] = list  # the entries that it makes needless


class DiskWriter:
    def __init__(self, folder: DiskFolder) -> None:
        self._folder = folder
        self._thread = DiskThreads(1)
        self._backlog: deque[Unsaved] = deque()
        self._queued: dict[str, tuple[Future[None], int]] = {}  # by name, with their bytes
        self._failed: float | None = None  # when it last did
        self._thread.start(partial(self._attempt, folder.trim))

    @property
    def behind(self) -> bool:
        """Whether `pump` has more to do."""
        return bool(self._backlog)

    def add(self, entries: Sequence[Unsaved]) -> None:
        """Those that are on disk already are marked as used, before the others can crowd them out."""
        self._thread.start(partial(self._folder.touch, {x.name: x.stamp for x in entries}))
        self._backlog += entries

    def pump(self) -> None:
        """Between two steps: copies some of the backlog, if the disk has kept up."""
        if not self._backlog:
            return
        if self._resting():
            self._backlog.clear()
        for name in [name for name, (future, _) in self._queued.items() if future.done()]:
            self._queued.pop(name)[0].result()
        room = min(_QUEUE_BYTES - sum(size for _, size in self._queued.values()), _STEP_BYTES)
        for _ in range(_STEP_ENTRIES):
            if room <= 0 or not self._backlog:
                break
            if self._backlog[0].fresh and self._backlog[0].name in self._queued:
                break  # a drafter's memory may have grown since the copy that is being written
            room -= self._enqueue(self._backlog.popleft())

    def close(self, *, flush: bool) -> None:
        """Waits for the disk. Unless `flush`, nothing more is copied."""
        while flush and self._backlog:
            wait([future for future, _ in self._queued.values()])
            self.pump()
        self._backlog.clear()
        self._thread.close()

    def _enqueue(self, entry: Unsaved) -> int:
        if entry.name in self._queued or (not entry.fresh and self._folder.has(entry.name)):
            return 0
        try:
            parts = entry.copy()
        except MemoryError:
            return 0
        if parts is None:
            return 0
        size, write = sum(map(len, parts)), partial(self._write, entry, parts)
        self._queued[entry.name] = self._thread.start(partial(self._attempt, write)), size
        return size

    def _write(self, entry: Unsaved, parts: list[Bytes]) -> None:
        if self._folder.write(entry.name, parts, entry.stamp):
            for name in entry.outdated():
                self._folder.remove(name)

    def _attempt(self, work: Callable[[], None]) -> None:
        if self._resting():
            return
        try:
            work()
        except OSError as error:
            if self._failed is None:
                cause = (
                    "another process holds its lock" if isinstance(error, TimeoutError) else error.strerror
                )
                _log.warning("cannot write to the disk cache in %s (%s); going on", self._folder.path, cause)
            self._failed = time.monotonic()

    def _resting(self) -> bool:
        return self._failed is not None and time.monotonic() < self._failed + _REST
