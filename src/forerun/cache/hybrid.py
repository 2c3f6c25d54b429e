"""The cache of a model with recurrent layers: its pages are of use only where a state was kept too.

States may take a quarter of what the weights leave of the budget, and requests wait when all are in use. The
spare ones hold checkpoints, 16 at most unless `memory` is set: at the end of an answer, before a prompt's
last token, and at its last three message boundaries. The first to go is the one that saves the fewest tokens
over the checkpoint before it, for the time that it has lain unused.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from forerun.cache.pools import PagePool, StatePool
from forerun.cache.prefix import NEVER, PrefixCache
from forerun.cache.table import PageNode, PageTable, shared_length
from forerun.cache.window import WindowPages
from forerun.plan.shapes import PAGE


class HybridCache(PrefixCache):
    """A table's state holds its text. A checkpoint is a copy of one, filed under the page where it ended."""

    recurrent = True

    def __init__(
        self,
        pool: PagePool,
        idle_limit: int,
        states: StatePool,
        most_kept: int,
        windows: Sequence[WindowPages] = (),
        lossy_from: int = NEVER,
    ) -> None:
        super().__init__(pool, idle_limit, windows, lossy_from)
        self.states = states
        self._most_kept = most_kept
        self._kept: dict[int, tuple[PageNode, int]] = {}  # by state: a page, and a length in it
        self._filed: dict[PageNode, dict[int, int]] = {}  # the same, the other way round
        self._used: dict[int, int] = {}  # by state: when it was last kept or adopted
        self._clock = 0  # counts checkpoints

    @property
    def most_tables(self) -> int:
        return self.states.limit

    def missing(self, table: PageTable, tokens: list[int], reusable: int) -> NDArray[np.int64]:
        return super().missing(table, tokens, 0 if table.pages else self._latest(table, tokens, reusable)[0])

    def adoptable(self, tokens: list[int]) -> int:
        length = self._latest(PageTable(), tokens, len(tokens))[0]
        return length if self.held(tokens[:length]) == length else 0

    def adopt(self, table: PageTable, tokens: list[int], reusable: int) -> None:
        length, source = self._latest(table, tokens, reusable)
        if length <= table.length:
            return
        self._used[source] = self._clock
        full, _, count = self._match(table, tokens, length)
        if (table.length // PAGE + len(full)) * PAGE + count < length:
            return  # a sliding window's pages before the checkpoint are gone
        opens_page = length % PAGE and (full or len(table.pages) * PAGE < length)
        if sum(not node.users for node in full) + bool(opens_page) > self.available:
            return
        if not self._give_state(table):  # if this or the pages evict the source, its contents are still there
            return
        try:
            super().adopt(table, tokens, length)
        finally:
            if table.length != length:
                self._shorten(table, 0)
                self._slide(table)
        if table.length and table.state != source:
            self.states.copy(source, table.state)
        if table.length:
            self.pool.observer.resumed(table, source)

    def reserve(self, table: PageTable, slots: int) -> bool:
        return self._give_state(table) and super().reserve(table, slots)

    def gather(self, table: PageTable, start: int, slots: list[int]) -> None:
        """The tree must begin at `start`, and be the last thing that the backend ran."""
        super().gather(table, start, slots)
        self.states.accept(table.state, [slot - start for slot in slots])

    def checkpoint(self, table: PageTable) -> None:
        if self._lacks_checkpoint(table):
            with suppress(MemoryError):
                if (state := self._take()) is not None:
                    self.states.copy(table.state, state)
                    self._keep(table, state)

    def checkpoints(self, node: PageNode) -> Mapping[int, int]:
        return self._filed.get(node, {})

    def graft_checkpoint(self, node: PageNode, length: int, fill: Callable[[int], None]) -> int | None:
        """Files a state in a page, if there is room. `fill` writes it, given its number."""
        if self._kept and len(self._kept) >= self._most_kept:
            self._evict(min(self._kept, key=self._worth))
        if (state := self._take()) is not None:
            fill(state)
            self._used[state] = self._clock = self._clock + 1
            self._file(node, length, state)
        return state

    def release(self, table: PageTable, *, keep: bool = True) -> None:
        if keep and self._lacks_checkpoint(table):
            self._keep(table, table.state)
        elif table.state >= 0:
            self.states.give(table.state)
        table.state = -1
        super().release(table, keep=keep)

    def _latest(self, table: PageTable, tokens: list[int], reusable: int) -> tuple[int, int]:
        """The length and the state of the last checkpoint in `tokens[:reusable]`, from the table's end on."""
        reusable, best = min(reusable, self.exact_length(table)), (0, -1)
        if reusable <= table.length:
            return best
        whole = table.length // PAGE
        path = [table.nodes[whole - 1] if whole else self._root, *self._match(table, tokens, reusable)[0]]
        for page, parent in enumerate(path, whole):
            for node in filter(self._filed.__contains__, parent.children):
                shared = shared_length(node.tokens, tokens[page * PAGE : min((page + 1) * PAGE, reusable)])
                found = [(page * PAGE + n, state) for n, state in self._filed[node].items() if n <= shared]
                best = max([best, *found])
        return best

    def _lacks_checkpoint(self, table: PageTable) -> bool:
        if not 0 < table.length <= self.exact_length(table):
            return False
        return (table.length - 1) % PAGE + 1 not in self._filed.get(table.nodes[-1], ())

    def _give_state(self, table: PageTable) -> bool:
        if table.state < 0 and (state := self._take()) is not None:
            table.state = state
        return table.state >= 0

    def _take(self) -> int | None:
        if self.states.taken < self.states.limit:
            try:
                return self.states.take()
            except MemoryError:
                if not self._kept:
                    raise
        if not self._kept:
            return None
        self._evict(min(self._kept, key=self._worth))
        return self.states.take()

    def _keep(self, table: PageTable, state: int) -> None:
        self._used[state] = self._clock = self._clock + 1
        self._file(table.nodes[-1], (table.length - 1) % PAGE + 1, state)
        self.pool.observer.checkpointed(table, state)
        if len(self._kept) > self._most_kept:
            self._evict(min(self._kept, key=self._worth))

    def _worth(self, state: int) -> float:
        """The tokens that it saves over the checkpoint before it, for each tick that it has lain unused.

        A turn leaves several close together. By age alone, a few conversations would evict each other's.
        """
        node, end = self._kept[state]
        saved = 0
        while not (before := [n for n in self._filed.get(node, ()) if n < end or saved]) and node.parent:
            node, saved, end = node.parent, saved + end, PAGE
        saved += end - max(before) if before else 0
        return saved / (self._clock - self._used[state] + 1)

    def _file(self, node: PageNode, length: int, state: int) -> None:
        self._kept[state] = node, length
        self._filed.setdefault(node, {})[length] = state

    def _evict(self, state: int) -> None:
        node, length = self._kept.pop(state)
        del self._filed[node][length]
        if not self._filed[node]:
            del self._filed[node]
        self.states.give(state)

    def _replace(self, node: PageNode, twin: PageNode) -> None:
        for length, state in self._filed.pop(node, {}).items():
            if length in self._filed.get(twin, ()):
                self._evict(self._filed[twin][length])
            self._file(twin, length, state)
        super()._replace(node, twin)

    def _free(self, node: PageNode) -> None:
        for state in list(self._filed.get(node, {}).values()):
            self._evict(state)
        super()._free(node)
