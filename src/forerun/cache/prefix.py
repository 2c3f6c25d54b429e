"""The prefix tree: every page that holds text is a node, so any sequence can reuse what another computed.

Full pages are shared. A part of a page is copied, since its owner may go on writing to it. The groups that
keep every position use the tree's own page numbers, and each sliding-window group follows those.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from forerun.cache.pools import PagePool
from forerun.cache.table import PageNode, shared_length
from forerun.cache.table import PageTable as PageTable
from forerun.cache.window import WindowPages
from forerun.plan.shapes import PAGE, addresses, pages_for

NEVER = 1 << 31  # a position

# Full pages, a page to take in part, and how much of that.
_Match = tuple[list[PageNode], PageNode | None, int]


class PrefixCache:
    recurrent = False

    def __init__(
        self, pool: PagePool, idle_limit: int, windows: Sequence[WindowPages] = (), lossy_from: int = NEVER
    ) -> None:
        self.pool, self.windows = pool, windows
        self._lossy_from = lossy_from
        self._idle_limit = idle_limit  # unused pages; past it, the oldest is reused before the pool grows
        self._root = PageNode(-1, [])
        self._idle: dict[PageNode, None] = {}  # oldest first; a node comes after all its descendants

    @property
    def available(self) -> int:
        """Pages that no sequence is using."""
        return self.pool.limit - self.pool.taken + len(self._idle)

    @property
    def pools(self) -> list[PagePool]:
        """In the order of a table's `lists`."""
        return [self.pool, *(window.pool for window in self.windows)]

    @property
    def nbytes(self) -> int:
        """The memory that its pages hold."""
        return sum(pool.held * pool.page_bytes for pool in self.pools)

    @property
    def most_tables(self) -> int:
        return NEVER

    def exact_length(self, table: PageTable) -> int:
        """From here on a lossy backend may approximate a row, so its slot is neither shared nor adopted."""
        return max(table.prompt, self._lossy_from)

    def room(self) -> NDArray[np.int64]:
        """The available pages of each pool."""
        return np.array([self.available, *(window.available for window in self.windows)])

    def missing(self, table: PageTable, tokens: list[int], reusable: int) -> NDArray[np.int64]:
        """How much of the room it would take to hold `tokens`."""
        matched = [] if table.pages else self._match(table, tokens, reusable)[0]
        shared = [node.page for node in matched if node.users]
        own = max(pages_for(len(tokens)) - len(table.pages) - len(shared), 0)
        return np.array([own, *(window.missing(table, len(tokens), shared, own) for window in self.windows)])

    def held(self, tokens: list[int]) -> int:
        """How many of the first tokens the tree has pages for."""
        full, _, count = self._match(PageTable(), tokens, len(tokens))
        return len(full) * PAGE + count

    def adoptable(self, tokens: list[int]) -> int:
        """How many of the first tokens a new sequence would not have to run."""
        return self.held(tokens)

    def adopt(self, table: PageTable, tokens: list[int], reusable: int) -> None:
        """Extends the table over as much of `tokens[:reusable]` as the tree already holds."""
        if table.length >= self.exact_length(table):
            return
        full, part, count = self._match(table, tokens, reusable)
        observer = self.pool.observer
        if observer.whole_pages or (not full and count <= table.length % PAGE):
            part = None
        if full or part:
            observer.leaving(table)
        if full:
            self._shorten(table, table.length // PAGE)
            self._use(table, full)
            if observer.whole_pages:
                observer.resumed(table, table.pages[-1])
        if part is None:
            return
        if not table.length % PAGE and not part.users and count == len(part.tokens):
            self._shorten(table, len(table.nodes))
            self._use(table, [part])
        else:
            self._copy_part(table, part, count)

    def reserve(self, table: PageTable, slots: int) -> bool:
        """Gives the table pages for `slots` in all, or nothing if there are too few."""
        count = pages_for(slots) - len(table.pages)
        if count <= 0:
            return True
        if count > self.room().min():
            return False
        try:
            for _ in range(count):
                table.pages.append(self._take_page(table))
            self._slide(table)
        except MemoryError:
            self._trim(table, pages_for(slots) - count)
            raise
        return True

    def gather(self, table: PageTable, start: int, slots: list[int]) -> None:
        """Moves the given slots, in rising order, to `start` and on: a tree's path becomes plain text."""
        moves = [(slot, start + i) for i, slot in enumerate(slots) if slot != start + i]
        if moves:
            sources, targets = zip(*moves, strict=True)
            for pool, pages in zip(self.pools, table.lists, strict=True):
                pool.copy(addresses(pages, sources), addresses(pages, targets))

    def advance(self, table: PageTable, tokens: list[int]) -> None:
        """Records that the table's next slots hold `tokens`, and gives back the pages reserved past them."""
        done, end = 0, table.length + len(tokens)
        tokens = tokens[: max(self.exact_length(table) - table.length, 0)]
        while done < len(tokens):
            if not table.length % PAGE:
                parent = table.nodes[-1] if table.nodes else self._root
                table.nodes.append(PageNode(table.pages[len(table.nodes)], [], parent, users=1))
                parent.children.insert(0, table.nodes[-1])
            node = table.nodes[-1]
            added = tokens[done : done + PAGE - len(node.tokens)]
            node.extend(added)
            table.length += len(added)
            done += len(added)
            if len(node.tokens) == PAGE and (twin := _twin(node)):
                for window in self.windows:
                    window.hand_over(node.page, twin.page)
                self._replace(node, twin)
                self._idle.pop(twin, None)
                twin.users += 1
                table.nodes[-1], table.pages[len(table.nodes) - 1] = twin, twin.page
        table.length = end
        self._trim(table, pages_for(end))

    def checkpoint(self, table: PageTable) -> None:
        """Lets others adopt the table's text up to just here. Pages alone allow that anywhere."""

    def checkpoints(self, node: PageNode) -> Mapping[int, int]:
        """The recurrent states that are kept in a page, by how many of its tokens they hold."""
        return {}

    def release(self, table: PageTable, *, keep: bool = True) -> None:
        """Empties the table. Unless `keep`, the pages that no other sequence uses are forgotten too."""
        self.pool.observer.leaving(table)
        first_unshared = next((node for node in table.nodes if node.users == 1), None)
        self._shorten(table, 0)
        self._slide(table)
        if not keep and first_unshared in self._idle and first_unshared is not None:
            self._remove(first_unshared)

    def clear(self) -> None:
        """Forgets every prefix that no sequence is using."""
        while self._idle:
            self._remove(next(iter(self._idle)))

    def shrink(self, limits: Sequence[int], rows: int) -> bool:
        """Lowers each pool's limit, unless sequences are using more. A step may now have so many rows."""
        if any(
            x.limit - room > limit for x, room, limit in zip(self.pools, self.room(), limits, strict=True)
        ):
            return False
        while self.pool.taken > limits[0]:
            self._remove(next(iter(self._idle)))
        self.pool.shrink(limits[0])
        for window, limit in zip(self.windows, limits[1:], strict=True):
            window.shrink(limit, rows)
        return True

    def following(self, nodes: list[PageNode], tokens: list[int]) -> PageNode | None:
        """A page after those that begins with all these tokens."""
        near = (nodes[-1] if nodes else self._root).children_near(tokens)
        return next((x for x in near if x.tokens[: len(tokens)] == tokens), None)

    def path(self, tokens: list[int]) -> list[PageNode]:
        """The text's pages as far as the tree has them, whatever the sliding windows have kept."""
        nodes: list[PageNode] = []
        for start in range(0, len(tokens), PAGE):
            if not (node := self.following(nodes, tokens[start : start + PAGE])):
                break
            nodes.append(node)
        return nodes

    def pin(self, holder: PageTable, tokens: list[int]) -> None:
        """Keeps the text's full pages from eviction. The holder never runs, and has no window or state."""
        while len(wanted := tokens[holder.length : holder.length + PAGE]) == PAGE:
            if not (node := self.following(holder.nodes, wanted)):
                break
            self._hold(holder, node)

    def unpin(self, holder: PageTable) -> None:
        self._shorten(holder, 0)

    def graft(self, holder: PageTable, tokens: list[int], fill: Callable[[int], None]) -> PageNode | None:
        """Adds an unused page after the holder's, if there is room. `fill` writes it, given its number."""
        if not self.available:
            return None
        fill(page := self._take_page(holder))
        parent = holder.nodes[-1] if holder.nodes else self._root
        parent.children.insert(0, node := PageNode(page, [], parent))
        node.extend(tokens)
        self._idle[node] = None
        return node

    def _take_page(self, table: PageTable) -> int:
        if self.pool.taken == self.pool.limit or len(self._idle) > self._idle_limit:
            self._remove(next(iter(self._idle)))
        return self.pool.take(for_prompt=len(table.pages) * PAGE < table.prompt)

    def _match(self, table: PageTable, tokens: list[int], limit: int) -> _Match:
        """The full pages that follow the table's own, then the page that shares most of what comes next."""
        whole, limit = table.length // PAGE, min(limit, self.exact_length(table))
        node = table.nodes[whole - 1] if whole else self._root
        full: list[PageNode] = []
        while True:
            start = (whole + len(full)) * PAGE
            wanted = tokens[start : min(start + PAGE, limit)]
            near = node.children_near(wanted)
            counts = [shared_length(child.tokens, wanted) for child in near]
            if not any(counts):
                return self._in_reach(table, full, None, 0)
            count = max(counts)
            node = near[counts.index(count)]
            if count < PAGE:
                return self._in_reach(table, full, node, count)
            full.append(node)

    def _in_reach(self, table: PageTable, full: list[PageNode], part: PageNode | None, count: int) -> _Match:
        """The most of a match before whose end every sliding-window group still has a whole window."""
        if not self.windows or not (full or part):
            return full, part, count
        whole = table.length // PAGE
        pages = table.pages[:whole] + [node.page for node in full]
        ends = np.all([window.resumable(pages)[whole:] for window in self.windows], axis=0)
        kept = int(np.flatnonzero(ends)[-1])  # the table can go on from its own pages, at least
        if part and kept == len(full) and all(x.own(part.page) is not None for x in self.windows):
            return full, part, count
        return full[:kept], None, 0

    def _use(self, table: PageTable, nodes: list[PageNode]) -> None:
        for node in nodes:
            self._hold(table, node)
        self._slide(table)

    def _hold(self, table: PageTable, node: PageNode) -> None:
        self._idle.pop(node, None)
        node.users += 1
        table.nodes.append(node)
        table.pages.append(node.page)
        table.length += len(node.tokens)

    def _copy_part(self, table: PageTable, part: PageNode, count: int) -> None:
        """If the reservation evicts the source, its contents are still there."""
        sources = [part.page, *(window.own(part.page) or 0 for window in self.windows)]
        if self.reserve(table, table.length + 1):
            self.pool.observer.sharing(part)
            offsets = range(table.length % PAGE, count)
            for pool, source, pages in zip(self.pools, sources, table.lists, strict=True):
                pool.copy(addresses([source], offsets), addresses([pages[table.length // PAGE]], offsets))
            self.advance(table, part.tokens[table.length % PAGE : count])

    def _slide(self, table: PageTable) -> None:
        for window in self.windows:
            window.follow(table)

    def _trim(self, table: PageTable, pages: int) -> None:
        """Gives back the table's pages past that many, which must be its own alone."""
        while len(table.pages) > pages:
            self._give(table.pages.pop())
        self._slide(table)

    def _give(self, page: int) -> None:
        self.pool.give(page)
        for window in self.windows:
            window.forget(page)

    def _shorten(self, table: PageTable, pages: int) -> None:
        while len(table.pages) > pages:
            page = table.pages.pop()
            if len(table.nodes) <= len(table.pages):
                self._give(page)
                continue
            node = table.nodes.pop()
            node.users -= 1
            if len(node.tokens) < PAGE and (twin := _twin(node)):
                self._replace(node, twin)
            elif not node.users:
                self._idle[node] = None
        table.length = min(table.length, pages * PAGE)

    def _remove(self, top: PageNode) -> None:
        top.detach()
        below = [top]
        while below:
            node = below.pop()
            below += node.children
            self._free(node)

    def _replace(self, node: PageNode, twin: PageNode) -> None:
        self._remove(node)

    def _free(self, node: PageNode) -> None:
        self._idle.pop(node, None)
        self._give(node.page)
        node.evicted = True


def _twin(node: PageNode) -> PageNode | None:
    """A sibling that holds all that this page does."""
    assert node.parent is not None
    size, near = len(node.tokens), node.parent.children_near(node.tokens)
    return next((x for x in near if x is not node and x.tokens[:size] == node.tokens), None)
