"""The pages of a sliding-window group, which are freed once the window has passed them.

The prefix tree has a page for every 64 positions of a text. This gives some of those a page of the group's
own pool: the ones that a sequence can still see, and the ones from which a later request is likely to go on.

It keeps the last window of each text, for a conversation's next turn; two windows before the end of each
prompt, so that its last message can change; and one before a place where two texts part, so that a long
system prompt is computed twice and reused from then on. Without `memory`, about 16 idle windows are kept. If
the budget cannot hold a whole context in every layer, the sliding ones get up to a third of it, and what the
others do not need.
"""

from collections import Counter
from collections.abc import Callable

from forerun.cache.pools import PagePool
from forerun.cache.table import PageTable
from forerun.plan.shapes import PAGE, pages_for

# So many are kept before a prompt's end, so that its last message can be changed and not only repeated.
_PROMPT_WINDOWS = 2


def reach(window: int) -> int:
    """How many pages before its own a row may see."""
    return pages_for(window - 1)


def most_held(window: int, rows: int) -> int:
    """The pages that one sequence needs, in steps of up to this many rows."""
    return reach(window) + pages_for(rows) + 1


class WindowPages:
    """Pages are named by their numbers in the tree. The group's own numbers are in `PageTable.windows`."""

    def __init__(self, group: int, window: int, rows: int, pool: PagePool, idle_limit: int) -> None:
        self.group, self.pool = group, pool
        self.reach, self._most_held, self._idle_limit = reach(window), most_held(window, rows), idle_limit
        self._window = window
        self._own: dict[int, int] = {}  # the group's page, for each that has one
        self._held: dict[PageTable, tuple[int, list[int]]] = {}  # the first page in sight, and on from it
        self._users: Counter[int] = Counter()
        self._idle: dict[int, None] = {}  # oldest first

    @property
    def available(self) -> int:
        """Pages that no sequence is using."""
        return self.pool.limit - self.pool.taken + len(self._idle)

    def missing(self, table: PageTable, slots: int, shared: list[int], own: int) -> int:
        """The most of the available pages that the table may take, on its way to `slots`.

        It will adopt the `shared` pages, which other sequences are using, and then needs `own` more.
        """
        unheld = min(pages_for(slots), self._most_held) - len(self._held.get(table, (0, ()))[1])
        out_of_sight = sum(page not in self._users for page in shared[-self.reach - 1 :])
        return max(min(unheld, own + out_of_sight), 0)

    def held_in(self, rows: int) -> int:
        """The pages that one sequence needs for a step of so many rows."""
        return max(most_held(self._window, rows), self._most_held)

    def shrink(self, limit: int, rows: int) -> None:
        """As `PrefixCache.shrink`."""
        while self.pool.taken > limit:
            self.forget(next(iter(self._idle)))
        self.pool.shrink(limit)
        self._most_held = self.held_in(rows)

    def own(self, page: int) -> int | None:
        return self._own.get(page)

    def resumable(self, pages: list[int]) -> list[bool]:
        """For each count of a text's first pages, from 0: whether a sequence could go on from there."""
        run, found = self.reach, [True]
        for page in pages:
            run = run + 1 if page in self._own else 0
            found.append(run >= self.reach)
        return found

    def follow(self, table: PageTable) -> None:
        """Holds the pages that the table can see, and lets go of the rest. Its new pages get memory here."""
        first = max(table.length // PAGE - self.reach, 0)
        pages, (old_first, old) = table.pages[first:], self._held.get(table, (0, []))
        if (first, pages) != (old_first, old):
            self._held[table] = first, pages
            self._users.update(pages)
            for page in pages:
                self._idle.pop(page, None)
            for page in reversed(old):
                self._let_go(page)
            for index in range(old_first, first):
                if table.pages[index] in self._idle and not self._worth_keeping(table, index):
                    self.forget(table.pages[index])
        for index, page in enumerate(pages, first):
            if page not in self._own:
                self._own[page] = self._take(for_prompt=index * PAGE < table.prompt)
        table.windows[self.group] = [-1] * first + [self._own[page] for page in pages]
        if not pages:
            self._held.pop(table, None)

    def hand_over(self, page: int, twin: int) -> None:
        """A full page is about to give way to a twin, which may have lost its own part in this group."""
        if twin not in self._own and page in self._own:
            self._own[twin] = self._own.pop(page)
            self._idle[twin] = None

    def graft(self, page: int, fill: Callable[[int], None]) -> bool:
        """Gives a page that nobody sees its part in this group, if there is room. `fill` writes that."""
        if not self.available:
            return False
        fill(own := self._take(for_prompt=True))
        self._own[page], self._idle[page] = own, None
        return True

    def renew(self, page: int) -> None:
        """If it is unused, it will be the last to go."""
        if page in self._idle:
            self._idle[page] = self._idle.pop(page)

    def forget(self, page: int) -> None:
        self._idle.pop(page, None)
        if page in self._own:
            self.pool.give(self._own.pop(page))

    def _take(self, for_prompt: bool) -> int:
        if self.pool.taken == self.pool.limit or len(self._idle) > self._idle_limit:
            self.forget(next(iter(self._idle)))
        return self.pool.take(for_prompt)

    def _let_go(self, page: int) -> None:
        self._users[page] -= 1
        if not self._users[page]:
            del self._users[page]
            if page in self._own:
                self._idle[page] = None

    def _worth_keeping(self, table: PageTable, index: int) -> bool:
        """Whether a page behind the window lies shortly before the prompt's end, or before texts part."""
        near = table.nodes[index : index + self.reach + 1]
        if 0 <= table.prompt // PAGE - index <= _PROMPT_WINDOWS * self.reach:
            return bool(near)
        return any(node.parent and len(node.parent.children) > 1 for node in near)
