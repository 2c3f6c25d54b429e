"""The pool of pages, which takes memory a slab at a time."""

from forerun.plan.batch import Backend
from forerun.plan.ops import PAGE

_SLAB_BYTES = 8 << 20  # a few huge pages


def pages_for(slots: int) -> int:
    return -(-slots // PAGE)


class PagePool:
    def __init__(self, backend: Backend, page_bytes: int, limit: int) -> None:
        self.limit = limit
        self.size = 0  # pages that hold memory
        self._backend = backend
        self._slab = min(max(_SLAB_BYTES // page_bytes, 1), 16)
        self._free: list[int] = []

    @property
    def taken(self) -> int:
        return self.size - len(self._free)

    def take(self) -> int:
        """A page; the caller has seen that `taken < limit`."""
        if not self._free:
            count = min(self._slab, self.limit - self.size)
            self._backend.add_pages(count)
            self._free.extend(reversed(range(self.size, self.size + count)))
            self.size += count
        return self._free.pop()

    def give(self, page: int) -> None:
        self._free.append(page)

    def copy(self, sources: list[int], targets: list[int]) -> None:
        self._backend.copy_slots(sources, targets)
