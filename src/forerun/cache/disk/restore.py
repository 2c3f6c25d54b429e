"""The way back from disk. Other threads read and check entries, and the engine's copies them in."""

import time
from collections import deque
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from forerun.cache.disk.contents import CacheContents
from forerun.cache.disk.folder import DiskFolder
from forerun.cache.disk.search import Found, Needs, PrefixSearch
from forerun.cache.disk.workers import DiskThreads
from forerun.cache.portable import Bytes
from forerun.cache.table import PageNode, PageTable
from forerun.plan.shapes import PAGE

_STEP_BYTES = 32 << 20  # that are read ahead, and that are copied in between two steps


class DiskReaders:
    """The threads that all restores share, and the bytes that they have asked for and not yet taken."""

    def __init__(self, folder: DiskFolder) -> None:
        self.folder, self.threads, self.ahead = folder, DiskThreads(4), 0


class StepShare:
    """What restoring may take of one step: some bytes to copy, and some seconds to wait, or any."""

    def __init__(self, patience: float | None) -> None:
        self.bytes = _STEP_BYTES
        self._deadline = None if patience is None else time.monotonic() + patience

    def waits_for(self, future: "Future[Any]") -> bool:
        """False if the time ran out first."""
        left = None if self._deadline is None else max(self._deadline - time.monotonic(), 0)
        return bool(wait([future], left).done)


class Restore:
    """Brings a text's longest stored prefix into the prefix tree, where a sequence then adopts it."""

    def __init__(self, readers: DiskReaders, key: str, contents: CacheContents, text: list[int]) -> None:
        self._readers, self._key, self._contents, self._text = readers, key, contents, text
        self._cache = contents.cache
        self._holder = PageTable(prompt=len(text))  # keeps the text's whole pages in memory meanwhile
        self._lost: set[str] = set()
        self._wanted: deque[Found] = deque()
        self._reading: deque[tuple[Found, Future[list[Bytes] | None]]] = deque()
        self._search: Future[list[Found]] | None = None
        self._look()

    def advance(self, share: StepShare) -> bool:
        """True once it is over."""
        try:
            over = self._advance(share)
        except MemoryError:
            over = True
        if over:
            self.close()
        return over

    def close(self) -> None:
        """What has come stays in the tree, as any unused prefix does."""
        self._abandon()
        self._cache.unpin(self._holder)

    def _advance(self, share: StepShare) -> bool:
        while True:
            if self._search:
                if not share.waits_for(self._search):
                    return False
                self._wanted, self._search = deque(self._search.result()), None
            self._read_ahead()
            if not self._reading:
                return True
            if share.bytes <= 0 or not share.waits_for(self._reading[0][1]):
                return False
            found, parts = self._take()
            share.bytes -= self._contents.nbytes(found.kind)
            if parts is None:
                self._lost.add(found.name)
                self._look()
            elif not self._has(found) and not self._put(found, parts):
                return True

    def _look(self) -> None:
        self._abandon()
        cache, text = self._cache, self._text
        if (ready := cache.adoptable(text)) < len(text):
            cache.pin(self._holder, text)
            needs = Needs([x.reach for x in cache.windows], cache.recurrent, cache.pool.observer.whole_pages)
            search = PrefixSearch(self._readers.folder, self._key, text, needs, frozenset(self._lost))
            self._search = self._readers.threads.start(partial(search.run, len(self._holder.nodes), ready))

    def _read_ahead(self) -> None:
        """Another request may have brought in some of the entries meanwhile."""
        readers = self._readers
        self._cache.pin(self._holder, self._text)
        while self._wanted and (readers.ahead < _STEP_BYTES or not self._reading):
            if not self._has(found := self._wanted.popleft()):
                readers.ahead += self._contents.nbytes(found.kind)
                self._reading.append((found, readers.threads.start(partial(readers.folder.read, found.name))))

    def _take(self) -> tuple[Found, list[Bytes] | None]:
        found, future = self._reading.popleft()
        self._readers.ahead -= self._contents.nbytes(found.kind)
        return found, future.result()

    def _abandon(self) -> None:
        self._search = None
        self._wanted.clear()
        while self._reading:
            found, future = self._reading.popleft()
            self._readers.ahead -= self._contents.nbytes(found.kind)
            future.cancel()

    def _has(self, found: Found) -> bool:
        return self._contents.has(self._node(found), found.kind, found.length)

    def _put(self, found: Found, parts: list[Bytes]) -> bool:
        return self._contents.put(self._holder, self._node(found), found.kind, found.length, parts)

    def _node(self, found: Found) -> PageNode | None:
        nodes, start = self._holder.nodes, found.page * PAGE
        if found.page == len(nodes):
            return self._cache.following(nodes, self._text[start : start + found.length])
        return nodes[found.page] if found.page < len(nodes) else None
