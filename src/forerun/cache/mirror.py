"""The keys and values of a drafting head, under the target's page numbers, so prefix reuse covers both.

The head's row for a token reads that token and the target's hidden state of the one before. So a slot depends
on the text up to it and on no more, as the target's does.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forerun.cache.table import PageTable
from forerun.plan.batch import Backend, Segment
from forerun.plan.shapes import PAGE

_MOST_BEHIND = 32  # rows that may wait for the head's next pass; a pass for each would slow plain decoding


@dataclass
class _Backlog:
    start: int  # the first slot that is not written yet
    tokens: list[int]
    hidden: NDArray[np.float32]  # one for each token, and one for the token to come


class Mirror:
    def __init__(self, backend: Backend, most_rows: int) -> None:
        self.backend = backend
        self._most_rows = most_rows
        self._backlogs: dict[PageTable, _Backlog] = {}

    def follow(self, table: PageTable, tokens: list[int], hidden: NDArray[np.float32]) -> None:
        """The table is about to advance over `tokens`, which left these hidden states in the target."""
        backlog = self._backlog(table)
        if backlog is None:
            self.release(table)
            # Nothing comes before a text, and a cached prefix leaves no hidden state: one row does without.
            backlog = self._backlogs[table] = _Backlog(table.length, [], np.zeros_like(hidden[:1]))
        backlog.tokens += tokens
        backlog.hidden = np.concatenate([backlog.hidden, hidden])
        if len(backlog.tokens) > _MOST_BEHIND or table.length < table.prompt:
            self._write(table, backlog)

    def behind(self, table: PageTable) -> int | None:
        """Rows that wait, or None if the target's last hidden state is not at hand."""
        backlog = self._backlog(table)
        return len(backlog.tokens) if backlog else None

    def next_rows(self, table: PageTable, token: int) -> Segment:
        """The rows that wait, then the next token's with its logits. The caller must run them."""
        backlog = self._backlogs[table]
        self._backlogs[table] = _Backlog(table.length, [], backlog.hidden[-1:])
        return Segment([*backlog.tokens, token], backlog.start, table.pages, [], 1, hidden=backlog.hidden)

    def release(self, table: PageTable) -> None:
        """Writes what waits, while the table still has its pages."""
        if backlog := self._backlogs.pop(table, None):
            self._write(table, backlog)

    def _backlog(self, table: PageTable) -> _Backlog | None:
        backlog = self._backlogs.get(table)
        return backlog if backlog and backlog.start + len(backlog.tokens) == table.length else None

    def _write(self, table: PageTable, backlog: _Backlog) -> None:
        # A hybrid's table that failed to adopt a prefix has started again, without those pages.
        while backlog.tokens and backlog.start + len(backlog.tokens) <= len(table.pages) * PAGE:
            tokens = backlog.tokens[: self._most_rows]
            count = len(tokens)
            self.backend.run(
                [Segment(tokens, backlog.start, table.pages, [], 0, hidden=backlog.hidden[:count])]
            )
            backlog.start += count
            backlog.tokens, backlog.hidden = backlog.tokens[count:], backlog.hidden[count:].copy()
