"""The prefix tree: every page that holds text is a node, so any sequence can reuse what another computed.

Full pages are shared. A part of a page is copied, since its owner may go on writing to it.
"""

from forerun.cache.pages import PagePool, pages_for
from forerun.cache.table import PageNode, shared_length
from forerun.cache.table import PageTable as PageTable
from forerun.plan.shapes import PAGE, addresses

NEVER = 1 << 31  # a position


class PrefixCache:
    recurrent = False

    def __init__(self, pool: PagePool, idle_limit: int, guess_from: int = NEVER) -> None:
        self.pool = pool
        self._guess_from = guess_from
        self._idle_limit = idle_limit  # unused pages; past it, the oldest is reused before the pool grows
        self._root = PageNode(-1, [])
        self._idle: dict[PageNode, None] = {}  # oldest first; a node comes after all its descendants

    @property
    def available(self) -> int:
        """Pages that no sequence is using."""
        return self.pool.limit - self.pool.taken + len(self._idle)

    @property
    def most_tables(self) -> int:
        return NEVER

    def exact_length(self, table: PageTable) -> int:
        """From here on a row may take a guess of attention, so its slot is neither shared nor adopted."""
        return max(table.prompt, self._guess_from)

    def missing(self, table: PageTable, tokens: list[int], reusable: int) -> int:
        """How many of the available pages it would take to hold `tokens`."""
        shared = 0 if table.pages else sum(node.users > 0 for node in self._match(table, tokens, reusable)[0])
        return max(pages_for(len(tokens)) - len(table.pages) - shared, 0)

    def adopt(self, table: PageTable, tokens: list[int], reusable: int) -> None:
        """Extends the table over as much of `tokens[:reusable]` as the tree already holds."""
        if table.length >= self.exact_length(table):
            return
        full, part, count = self._match(table, tokens, reusable)
        whole, mirror = table.length // PAGE, self.pool.mirror
        if (mirror and mirror.by_page) or (not full and count <= table.length % PAGE):
            part = None
        if mirror and (full or part):
            mirror.release(table)
        if full:
            self._shorten(table, whole)
            for node in full:
                self._use(table, node)
            table.length = len(table.nodes) * PAGE
            if mirror and mirror.by_page:
                mirror.resume(table, table.pages[-1])
        if part is None:
            return
        if not table.length % PAGE and not part.users and count == len(part.tokens):
            self._shorten(table, len(table.nodes))
            self._use(table, part)
            table.length += count
            return
        source, wanted = part.page * PAGE, part.tokens[table.length % PAGE : count]
        if self.reserve(table, table.length + 1):  # if this evicts the source, its contents are still there
            offsets = range(table.length % PAGE, count)
            target = table.pages[table.length // PAGE] * PAGE
            if mirror:
                mirror.settle(part)
            self.pool.copy([source + i for i in offsets], [target + i for i in offsets])
            self.advance(table, wanted)

    def reserve(self, table: PageTable, slots: int) -> bool:
        """Gives the table pages for `slots` in all, or nothing if there are too few."""
        count = pages_for(slots) - len(table.pages)
        if count > 0 and count > self.available:
            return False
        for _ in range(count):
            if self.pool.taken == self.pool.limit or len(self._idle) > self._idle_limit:
                self._remove(next(iter(self._idle)))
            table.pages.append(self.pool.take(for_prompt=len(table.pages) * PAGE < table.prompt))
        return True

    def gather(self, table: PageTable, start: int, slots: list[int]) -> None:
        """Moves the given slots, in rising order, to `start` and on: a tree's path becomes plain text."""
        moves = [(slot, start + i) for i, slot in enumerate(slots) if slot != start + i]
        if moves:
            sources, targets = zip(*moves, strict=True)
            self.pool.copy(addresses(table.pages, sources), addresses(table.pages, targets))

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
                self._replace(node, twin)
                self._idle.pop(twin, None)
                twin.users += 1
                table.nodes[-1], table.pages[len(table.nodes) - 1] = twin, twin.page
        table.length = end
        while len(table.pages) > pages_for(end):
            self.pool.give(table.pages.pop())

    def checkpoint(self, table: PageTable) -> None:
        """Lets others adopt the table's text up to just here. Pages alone allow that anywhere."""

    def release(self, table: PageTable, *, keep: bool = True) -> None:
        """Empties the table. Unless `keep`, the pages that no other sequence uses are forgotten too."""
        if self.pool.mirror:
            self.pool.mirror.release(table)
        first_unshared = next((node for node in table.nodes if node.users == 1), None)
        self._shorten(table, 0)
        if not keep and first_unshared in self._idle and first_unshared is not None:
            self._remove(first_unshared)

    def clear(self) -> None:
        """Forgets every prefix that no sequence is using."""
        while self._idle:
            self._remove(next(iter(self._idle)))

    def _match(
        self, table: PageTable, tokens: list[int], limit: int
    ) -> tuple[list[PageNode], PageNode | None, int]:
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
                return full, None, 0
            count = max(counts)
            node = near[counts.index(count)]
            if count < PAGE:
                return full, node, count
            full.append(node)

    def _use(self, table: PageTable, node: PageNode) -> None:
        self._idle.pop(node, None)
        node.users += 1
        table.nodes.append(node)
        table.pages.append(node.page)

    def _shorten(self, table: PageTable, pages: int) -> None:
        while len(table.pages) > pages:
            page = table.pages.pop()
            if len(table.nodes) <= len(table.pages):
                self.pool.give(page)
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
        self.pool.give(node.page)


def _twin(node: PageNode) -> PageNode | None:
    """A sibling that holds all that this page does."""
    assert node.parent is not None
    size, near = len(node.tokens), node.parent.children_near(node.tokens)
    return next((x for x in near if x is not node and x.tokens[:size] == node.tokens), None)
