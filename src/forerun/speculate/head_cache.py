"""A drafting head's keys and values, stored under the target's page numbers, so prefix reuse covers both.

A slot depends on the text up to it and on no more, as the target's does. Rows wait for the head's next pass,
since a pass for each would slow plain decoding, but never once another sequence can read their slots.
"""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import NDArray

from forerun.cache.observer import CacheObserver
from forerun.cache.portable import Bytes, PortableBackend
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
    hidden: NDArray[np.float32]  # one for each token and, if shifted, one for the token to come

    def take(self, most: int, pages: list[int]) -> Segment:
        count = min(most, len(self.tokens))
        rows = Segment(self.tokens[:count], self.start, pages, [], 0, inputs={HIDDEN: self.hidden[:count]})
        self.start += count
        self.tokens, self.hidden = self.tokens[count:], self.hidden[count:].copy()
        return rows


class HeadCache(CacheObserver):
    """The head's row for a token reads the target's hidden state of that token, as in DFlash."""

    def __init__(self, head: Runner) -> None:
        self.backend = head.backend
        self.stopped = False
        self._most_rows = head.capacity.rows
        self._pages, self._groups = 0, range(len(head.plan.cache.paged))
        self._backlogs: dict[PageTable, _Backlog] = {}

    def attach(self, target: Runner) -> None:
        target.cache.pool.observer = self
        target.readers.append(self.follow)

    def growing(self, size: int, count: int, layout: str) -> None:
        if not self.stopped and self._pages == size:  # it is ahead if the target's slab was refused before
            self.backend.add_pages(count, layout)
            self._pages += count

    def follow(self, kept: KeptRows) -> None:
        """Takes the hidden states that the target left at the rows that are about to become text."""
        if self.stopped:
            return
        table, tokens, hidden = kept.table, kept.tokens, kept.outputs.named[HIDDEN][kept.rows]
        backlog = self._backlogs.get(table) or _Backlog(table.length, [], self._opening(hidden))
        self._backlogs[table] = backlog
        backlog.tokens += tokens
        backlog.hidden = np.concatenate([backlog.hidden, hidden])
        if table.length % PAGE + len(tokens) >= PAGE or table.length < table.prompt:
            self.write([table])

    def sharing(self, node: PageNode) -> None:
        self.write([table for table in self._backlogs if node in table.nodes[-1:]])

    def copied(self, sources: list[int], targets: list[int]) -> None:
        self._guarded(lambda: self.backend.copy_slots(sources, targets))

    def leaving(self, table: PageTable) -> None:
        self.write([table])
        self._backlogs.pop(table, None)

    def read_page(self, node: PageNode, count: int) -> list[Bytes] | None:
        self.sharing(node)
        backend = cast(PortableBackend, self.backend)
        return None if self.stopped else [backend.read_page(x, node.page, count) for x in self._groups]

    def write_page(self, page: int, count: int, parts: list[Bytes]) -> None:
        for group in () if self.stopped else self._groups:
            cast(PortableBackend, self.backend).write_page(group, page, count, parts[group])

    def read_state(self, state: int) -> list[Bytes] | None:
        return None if self.stopped else []

    def write(self, tables: Iterable[PageTable]) -> None:
        """Runs the rows that wait, in as few passes as hold them."""

        def run() -> None:
            batch: list[Segment] = []
            free = self._most_rows
            for table in tables:
                while (backlog := self._backlogs.get(table)) and backlog.tokens:
                    batch.append(backlog.take(free, table.pages))
                    free -= len(batch[-1].tokens)
                    if not free:
                        self.backend.run(batch)
                        batch, free = [], self._most_rows
            if batch:
                self.backend.run(batch)

        self._guarded(run)

    def stop(self) -> None:
        """For good: the head is never ready again, and costs no more passes."""
        self.stopped = True
        self._backlogs.clear()

    def _opening(self, hidden: NDArray[np.float32]) -> NDArray[np.float32]:
        """The hidden states that a new backlog starts with, ahead of these."""
        return hidden[:0]

    def _guarded(self, work: Callable[[], None]) -> None:
        """It runs in the midst of the target's bookkeeping, which a drafter's fault must not cut short."""
        if not self.stopped:
            try:
                work()
            except Exception as error:
                self.stop()
                _log.warning("the drafting head failed with %r; going on without it", error)


class ShiftedHeadCache(HeadCache):
    """The head's row for a token reads the hidden state of the one before, as in MTP and EAGLE-3.

    With `whole_pages`, a guess never depends on what was cached.
    """

    def __init__(self, head: Runner, whole_pages: bool) -> None:
        super().__init__(head)
        self.whole_pages = whole_pages
        self._ends: dict[int, NDArray[np.float32]] = {}  # the last hidden state of a page, or of a checkpoint

    def follow(self, kept: KeptRows) -> None:
        if self.whole_pages and not self.stopped:
            table, hidden = kept.table, kept.outputs.named[HIDDEN]
            for page in range(table.length // PAGE, (table.length + len(kept.tokens)) // PAGE):
                last = kept.rows[(page + 1) * PAGE - 1 - table.length]
                self._ends[table.pages[page]] = hidden[[last]]
        super().follow(kept)

    def checkpointed(self, table: PageTable, state: int) -> None:
        self._ends.pop(state, None)
        if backlog := self._backlogs.get(table):
            self._ends[state] = backlog.hidden[-1:].copy()

    def resumed(self, table: PageTable, end: int) -> None:
        if end in self._ends:
            self._backlogs[table] = _Backlog(table.length, [], self._ends[end])

    def read_page(self, node: PageNode, count: int) -> list[Bytes] | None:
        parts = super().read_page(node, count)
        ends = self.whole_pages and count == PAGE
        return parts + self._read_end(node.page) if parts is not None and ends else parts

    def write_page(self, page: int, count: int, parts: list[Bytes]) -> None:
        super().write_page(page, count, parts)
        if self.whole_pages:
            self._write_end(page, parts[len(self._groups) :])

    def read_state(self, state: int) -> list[Bytes] | None:
        return None if self.stopped else self._read_end(state)

    def write_state(self, state: int, parts: list[Bytes]) -> None:
        self._write_end(state, parts)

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

    def stop(self) -> None:
        super().stop()
        self._ends.clear()

    def _read_end(self, end: int) -> list[Bytes]:
        return [self._ends[end].reshape(-1).view(np.uint8)] if end in self._ends else []

    def _write_end(self, end: int, parts: list[Bytes]) -> None:
        self._ends.pop(end, None)
        if parts and not self.stopped:
            self._ends[end] = parts[0].view(np.float32).reshape(1, -1).copy()

    def _opening(self, hidden: NDArray[np.float32]) -> NDArray[np.float32]:
        """Nothing comes before a text, and the middle of a page leaves no state: one row does without."""
        return np.zeros_like(hidden[:1])
