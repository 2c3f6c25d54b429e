"""The keys and values of a drafting head, under the target's page numbers, so prefix reuse covers both.

The head's row for a token reads that token and the target's hidden state of the one before. So a slot depends
on the text up to it and on no more, as the target's does. Rows wait for the head's next pass, since a pass
for each would slow plain decoding, but never once another sequence can read their slots.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forerun.cache.table import PageNode, PageTable
from forerun.plan.batch import Backend, Segment
from forerun.plan.shapes import PAGE

_log = logging.getLogger("forerun")


@dataclass
class _Backlog:
    start: int  # the first slot that is not written yet; the tokens reach the table's end
    tokens: list[int]
    hidden: NDArray[np.float32]  # one for each token, and one for the token to come


class Mirror:
    """With `by_page`, prefixes are adopted in whole pages, so a guess never depends on what was cached."""

    def __init__(self, backend: Backend, most_rows: int, by_page: bool) -> None:
        self.backend = backend
        self.by_page = by_page
        self.stopped = False
        self._most_rows = most_rows
        self._backlogs: dict[PageTable, _Backlog] = {}
        self._ends: dict[int, NDArray[np.float32]] = {}  # the last hidden state of a page, or of a checkpoint

    def follow(self, table: PageTable, tokens: list[int], hidden: NDArray[np.float32]) -> None:
        """The table is about to advance over `tokens`, which left these hidden states in the target."""
        if self.stopped:
            return
        # Nothing comes before a text, and the middle of a page leaves no hidden state: one row does without.
        backlog = self._backlogs.get(table) or _Backlog(table.length, [], np.zeros_like(hidden[:1]))
        self._backlogs[table] = backlog
        backlog.tokens += tokens
        backlog.hidden = np.concatenate([backlog.hidden, hidden])
        filled = range(table.length // PAGE, (table.length + len(tokens)) // PAGE)
        if self.by_page:
            for page in filled:
                self._ends[table.pages[page]] = hidden[(page + 1) * PAGE - 1 - table.length][None].copy()
        if filled or table.length < table.prompt:
            self._write(table, backlog)

    def keep(self, table: PageTable, state: int) -> None:
        """That state is now a checkpoint of the table's text."""
        self._ends.pop(state, None)
        if backlog := self._backlogs.get(table):
            self._ends[state] = backlog.hidden[-1:].copy()

    def resume(self, table: PageTable, end: int) -> None:
        """The table has adopted a prefix, which ends with this page or checkpoint."""
        if end in self._ends:
            self._backlogs[table] = _Backlog(table.length, [], self._ends[end])

    def settle(self, node: PageNode) -> None:
        """Writes what waits for that page, whose owner is still filling it."""
        for table, backlog in list(self._backlogs.items()):
            if node in table.nodes[-1:]:
                self._write(table, backlog)

    def copy(self, sources: list[int], targets: list[int]) -> None:
        self._guarded(lambda: self.backend.copy_slots(sources, targets))

    def behind(self, table: PageTable) -> int | None:
        """Rows that wait, or None if the target's last hidden state is not at hand."""
        backlog = self._backlogs.get(table)
        return len(backlog.tokens) if backlog else None

    def next_rows(self, table: PageTable, token: int) -> Segment:
        """The rows that wait, then the next token's with its logits. The caller must run them."""
        backlog = self._backlogs[table]
        self._backlogs[table] = _Backlog(table.length, [], backlog.hidden[-1:])
        return Segment([*backlog.tokens, token], backlog.start, table.pages, [], 1, hidden=backlog.hidden)

    def release(self, table: PageTable) -> None:
        """Writes what waits. Call it before the table gives up a page or adopts a prefix."""
        if backlog := self._backlogs.pop(table, None):
            self._write(table, backlog)

    def stop(self) -> None:
        """For good: the head is never ready again, and costs no more passes."""
        self.stopped = True
        self._backlogs.clear()
        self._ends.clear()

    def _write(self, table: PageTable, backlog: _Backlog) -> None:
        def run() -> None:
            while tokens := backlog.tokens[: self._most_rows]:
                count = len(tokens)
                hidden = backlog.hidden[:count]
                self.backend.run([Segment(tokens, backlog.start, table.pages, [], 0, hidden=hidden)])
                backlog.start += count
                backlog.tokens, backlog.hidden = backlog.tokens[count:], backlog.hidden[count:].copy()

        self._guarded(run)

    def _guarded(self, work: Callable[[], None]) -> None:
        """It runs in the midst of the target's bookkeeping, which a drafter's fault must not cut short."""
        if not self.stopped:
            try:
                work()
            except Exception as error:
                self.stop()
                _log.warning("the drafting head failed with %r; going on without it", error)
