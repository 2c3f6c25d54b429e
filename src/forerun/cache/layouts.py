"""The pool for a cache whose prompt pages and decode pages have different layouts.

A page keeps the layout that it was made with, so an answer that comes back in the next prompt is not
rewritten. When memory runs short, a free page of either layout serves.
"""

from collections.abc import Sequence

from forerun.cache.pools import PagePool
from forerun.plan.batch import Backend
from forerun.plan.layout import Layouts


class TwoLayoutPool(PagePool):
    def __init__(
        self, backend: Backend, groups: Sequence[int], page_bytes: int, limit: int, layouts: Layouts
    ) -> None:
        super().__init__(backend, groups, page_bytes, limit)
        self._layouts = layouts
        self._layout_of: list[str] = []  # by page

    def take(self, for_prompt: bool = False) -> int:
        """If no page can be added, either layout will do."""
        self._layout = self._layouts.prompt if for_prompt else self._layouts.decode
        for page in reversed(self._free):
            if self._layout_of[page] == self._layout:
                self._free.remove(page)
                return page
        if self.held < self.limit:
            try:
                self._grow()
            except MemoryError:
                if not self._free:
                    raise
            self._layout_of += [self._layout] * (self.size - len(self._layout_of))
        return self._free.pop()


def page_pool(
    backend: Backend, groups: Sequence[int], page_bytes: int, limit: int, layouts: Layouts
) -> PagePool:
    if layouts.prompt == layouts.decode:
        return PagePool(backend, groups, page_bytes, limit, layouts.prompt)
    return TwoLayoutPool(backend, groups, page_bytes, limit, layouts)
