"""A drafting head's keys and values, stored under the target's page numbers, so prefix reuse covers both.

The head's row for a token reads that token and the target's hidden state of the one before. So a slot depends
on the text up to it and on no more, as the target's does. Rows wait for the head's next pass, since a pass
for each would slow plain decoding, but never once another sequence can read their slots.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forerun.cache.observer import CacheObserver
from forerun.cache.table import PageNode, PageTable
from forerun.plan.batch import Segment
from forerun.plan.ops import HIDDEN
from forerun.plan.shapes import PAGE
from forerun.runtime.runner import KeptRows, Runner

_log = logging.getLogger("forerun")


@dataclass
class _Backlog:
    start: int  # the first slot that is not written yet; the tokens reach the table's end
    tokens: list[int]
    hidden: NDArray[np.float32]  # one for each token, and one for the token to come


class HeadCache(CacheObserver):
    """With `whole_pages`, a guess never depends on what was cached."""

    def __init__(self, head: Runner, whole_pages: bool) -> None:
        self.backend = head.backend
        self.whole_pages = whole_pages
        self.stopped = False
        self._most_rows = head.capacity.rows
        self._pages = 0
        self._backlogs: dict[PageTable, _Backlog] = {}
        self._ends: dict[int, NDArray[np.float32]] = {}  # the last hidden state of a page, or of a checkpoint

    def growing(self, size: int, count: int, layout: str) -> None:
        if not self.stopped and self._pages == size:  # it is ahead if the target's slab was refused before
            self.backend.add_pages(count, layout)
            self._pages += count

    def follow(self, kept: KeptRows) -> None:
        """Takes the hidden states that the target left at the rows that are about to become text."""
        if self.stopped:
            return
        table, tokens, hidden = kept.table, kept.tokens, kept.outputs.named[HIDDEN][kept.rows]
        # Nothing comes before a text, and the middle of a page leaves no hidden state: one row does without.
        backlog = self._backlogs.get(table) or _Backlog(table.length, [], np.zeros_like(hidden[:1]))
        self._backlogs[table] = backlog
        backlog.tokens += tokens
        backlog.hidden = np.concatenate([backlog.hidden, hidden])
        filled = range(table.length // PAGE, (table.length + len(tokens)) // PAGE)
        if self.whole_pages:
            for page in filled:
                self._ends[table.pages[page]] = hidden[(page + 1) * PAGE - 1 - table.length][None].copy()
        if filled or table.length < table.prompt:
            self._write(table, backlog)

    def checkpointed(self, table: PageTable, state: int) -> None:
        self._ends.pop(state, None)
        if backlog := self._backlogs.get(table):
            self._ends[state] = backlog.hidden[-1:].copy()

    def resumed(self, table: PageTable, end: int) -> None:
        if end in self._ends:
            self._backlogs[table] = _Backlog(table.length, [], self._ends[end])

    def sharing(self, node: PageNode) -> None:
        for table, backlog in list(self._backlogs.items()):
            if node in table.nodes[-1:]:
                self._write(table, backlog)

    def copied(self, sources: list[int], targets: list[int]) -> None:
        self._guarded(lambda: self.backend.copy_slots(sources, targets))

    def behind(self, table: PageTable) -> int | None:
        """Rows that wait, or None if the target's last hidden state is not at hand."""
        backlog = self._backlogs.get(table)
        return len(backlog.tokens) if backlog else None

    def next_rows(self, table: PageTable, token: int) -> Segment:
        """The rows that wait, then the next token's with its logits. The caller must run them."""
        backlog = self._backlogs[table]
        self._backlogs[table] = _Backlog(table.length, [], backlog.hidden[-1:])
        return Segment(
            [*backlog.tokens, token], backlog.start, table.pages, [], 1, inputs={HIDDEN: backlog.hidden}
        )

    def leaving(self, table: PageTable) -> None:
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
                self.backend.run(
                    [Segment(tokens, backlog.start, table.pages, [], 0, inputs={HIDDEN: hidden})]
                )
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
