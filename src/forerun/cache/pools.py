"""Pools of numbered blocks of a backend's memory: pages, and recurrent states."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from forerun.cache.observer import CacheObserver
from forerun.plan.batch import Backend

_SLAB_BYTES = 8 << 20  # a few huge pages


def slab_pages(page_bytes: int) -> int:
    return min(max(_SLAB_BYTES // max(page_bytes, 1), 1), 16)


class BlockPool(ABC):
    """Takes memory a slab at a time, and keeps it."""

    def __init__(self, backend: Backend, limit: int, slab: int = 1) -> None:
        self.limit = limit
        self.size = 0  # blocks that have a number
        self._discarded = 0  # those of them that hold no memory any more
        self._backend, self._slab = backend, slab
        self._free: list[int] = []

    @property
    def held(self) -> int:
        """Blocks that hold memory."""
        return self.size - self._discarded

    @property
    def taken(self) -> int:
        return self.size - self._discarded - len(self._free)

    def take(self, for_prompt: bool = False) -> int:
        """A block; the caller has seen that `taken < limit`."""
        if not self._free:
            self._grow()
        return self._free.pop()

    def give(self, block: int) -> None:
        self._free.append(block)

    def _grow(self) -> None:
        count = min(self._slab, self.limit - self.held)
        self._add(count)
        self._free += reversed(range(self.size, self.size + count))
        self.size += count

    @abstractmethod
    def _add(self, count: int) -> None: ...


class StatePool(BlockPool):
    def copy(self, source: int, target: int) -> None:
        self._backend.copy_state(source, target)

    def accept(self, state: int, nodes: list[int]) -> None:
        self._backend.accept(state, nodes)

    def _add(self, count: int) -> None:
        self._backend.add_states(count)


class PagePool(BlockPool):
    """The pages of some paged groups, which all number theirs alike."""

    def __init__(
        self, backend: Backend, groups: Sequence[int], page_bytes: int, limit: int, layout: str = "tiled"
    ) -> None:
        super().__init__(backend, limit, slab_pages(page_bytes))
        self.page_bytes = page_bytes
        self.observer = CacheObserver()  # replace it before the first page is taken
        self.groups, self._layout = groups, layout

    def copy(self, sources: list[int], targets: list[int]) -> None:
        self._backend.copy_slots(sources, targets, self.groups)
        self.observer.copied(sources, targets)

    def shrink(self, limit: int) -> None:
        """Lowers the limit to no less than is taken, and gives the system the memory past it."""
        pages = [self._free.pop() for _ in range(self.held - limit)]
        self.limit, self._discarded = limit, self._discarded + len(pages)
        if pages:
            self._backend.discard_pages(pages, self.groups)

    def _add(self, count: int) -> None:
        self.observer.growing(self.size, count, self._layout)
        self._backend.add_pages(count, self._layout, self.groups)
