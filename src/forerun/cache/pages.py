"""The pool of pages, which takes memory a slab at a time."""

from forerun.cache.mirror import Mirror
from forerun.plan.batch import Backend
from forerun.plan.layout import Layouts
from forerun.plan.shapes import PAGE

_SLAB_BYTES = 8 << 20  # a few huge pages
_UNTUNED = Layouts()


def pages_for(slots: int) -> int:
    return -(-slots // PAGE)


def slab_pages(page_bytes: int) -> int:
    return min(max(_SLAB_BYTES // page_bytes, 1), 16)


class PagePool:
    def __init__(self, backend: Backend, page_bytes: int, limit: int, layouts: Layouts = _UNTUNED) -> None:
        self.limit = limit
        self.mirror: Mirror | None = None  # set before the first page is taken
        self._mirrored = 0
        self._backend = backend
        self._slab = slab_pages(page_bytes)
        self._layouts = layouts
        self._layout_of: list[str] = []  # by page
        self._free: dict[str, list[int]] = {layouts.prompt: [], layouts.decode: []}

    @property
    def size(self) -> int:
        """Pages that hold memory."""
        return len(self._layout_of)

    @property
    def taken(self) -> int:
        return self.size - sum(map(len, self._free.values()))

    def take(self, for_prompt: bool = False) -> int:
        """A page; the caller has seen that `taken < limit`. If none can be added, either layout will do."""
        layout = self._layouts.prompt if for_prompt else self._layouts.decode
        free = self._free[layout]
        if not free and (count := min(self._slab, self.limit - self.size)):
            try:
                # The mirror is ahead if the target's slab was refused before.
                if self.mirror and not self.mirror.stopped and self._mirrored == self.size:
                    self.mirror.backend.add_pages(count, layout)
                    self._mirrored += count
                self._backend.add_pages(count, layout)
            except MemoryError:
                if self.taken == self.size:
                    raise
            else:
                free.extend(reversed(range(self.size, self.size + count)))
                self._layout_of += [layout] * count
        return (free or max(self._free.values(), key=len)).pop()

    def give(self, page: int) -> None:
        self._free[self._layout_of[page]].append(page)

    def copy(self, sources: list[int], targets: list[int]) -> None:
        self._backend.copy_slots(sources, targets)
        if self.mirror:
            self.mirror.copy(sources, targets)
