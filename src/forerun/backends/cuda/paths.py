"""What each row of a batch attends to, as the tables that attention's kernels follow.

They take the cache in visits. A visit is a page, its tile of the text, and the one row that it serves or -1
for all. A row off the main line of a tree has its last tiles moved to scratch pages in the order of its own
path, and visits those.

They take a sequence's rows in blocks. A block is its first row and count of rows, the lowest and highest
position that they see, its sequence's first visit, its first private visit and their count, the tile in
which the trunk ends, and its first row in the queries, which may hold only the rows that want logits.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.backends.cuda.cache import DevicePages, require
from forerun.plan import ops
from forerun.plan.batch import Batch, Segment
from forerun.plan.shapes import PAGE, CacheShape, pages_for

VIEW_FIELDS = {"blocks": 9, "firsts": 1, "ends": 1, "shared_ends": 1}  # the most numbers a row
_Numbers = NDArray[np.int64]


class CacheView(NamedTuple):
    """How an attention op reads a paged group. Ops with one view share their blocks and their scan."""

    group: int
    mask: ops.Mask
    heads: int  # of queries, in an output tile
    repeats: int  # output tiles to a block and a KV head
    queries: int  # in an output tile
    selected: bool


def view_of(op: ops.Attention, cache: CacheShape) -> CacheView:
    shape, mask = cache.paged[op.cache.group], op.mask
    heads, rest = divmod(op.q.width, shape.kv_heads * shape.head_size)
    require(not rest, "query heads must divide among the KV heads")
    window, prefix = mask.window, mask.prefix
    require((window is None or window > 0) and prefix >= 0, "a window holds a position or more")
    if shape.window:
        require(0 < (window or 0) <= shape.window and not prefix, "a mask sees more than its group keeps")
    most = 32 if shape.head_size <= 128 else 16
    taken = max(count for count in range(1, most + 1) if heads % count == 0)
    return CacheView(op.cache.group, mask, taken, heads // taken, most if taken > 4 else 16, op.out.selected)


class RowPaths:
    """What holds for every group. Its slots and pages count through the segments' page tables, end to end."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._tiles = [pages_for(x.start + len(x.tokens)) for x in batch]
        self.moves: list[_Numbers] = []  # the slots that fill each scratch page, or -1
        self._private: list[tuple[int, int]] = []  # the tile and the row of each
        rows: list[tuple[int, ...]] = []
        for segment, first_page in zip(batch, np.cumsum([0, *self._tiles]).tolist(), strict=False):
            rows += self._rows(segment, len(rows), first_page)
        columns = np.array(rows).T
        self._slots, self.positions, self._on_line, *self._span, self._first_page, self._root, moved = columns
        self._moved = np.append(moved, len(self.moves))  # before each row

    def in_group(self, group: int, pages: DevicePages) -> tuple[_Numbers, _Numbers, _Numbers]:
        """The rows' slots, the visits and the moves. A page behind the window is in none that is read."""
        tables, window = [], pages.shape.window
        for x, tiles in zip(self._batch, self._tiles, strict=True):
            earliest = x.start - max(len(x.parents) - len(x.tokens), 0)  # no row's position is lower
            first = max(earliest + 1 - window, 0) // PAGE if window else 0
            tables += [np.full(first, -1), pages.entries_of(x.table(group)[first:tiles])]
        entries, scratch = np.concatenate(tables), pages.scratch(len(self.moves))
        tiles_of_text = np.concatenate([np.arange(count) for count in self._tiles])
        shared = np.column_stack([entries, tiles_of_text, np.full(len(entries), -1)])
        private = np.column_stack([scratch, np.array(self._private, np.int64).reshape(-1, 2)])

        def placed(slots: _Numbers) -> _Numbers:
            return np.asarray(entries[slots // PAGE] * PAGE + slots % PAGE)

        sources = np.array(self.moves, np.int64).reshape(-1, PAGE)
        moves = np.stack([placed(sources), scratch[:, None] * PAGE + np.arange(PAGE)], axis=1)
        return placed(self._slots), np.vstack([shared, private]), np.where(sources[:, None] < 0, -1, moves)

    def seen_by(self, view: CacheView) -> dict[str, _Numbers]:
        """A row sees the prefix, and `firsts` to `ends`. Shared pages serve it up to `shared_ends`."""
        mask, ends = view.mask, self.positions + 1
        firsts = np.maximum(ends - mask.window, 0) if mask.window else 0 * ends
        if mask.spans:
            firsts, ends = np.minimum(firsts, self._span[0]), self._span[1]
        if mask.prefix:
            firsts -= firsts % PAGE
        lasts = np.cumsum([len(x.tokens) for x in self._batch])
        counts = [x.logits if view.selected else len(x.tokens) for x in self._batch]
        asking = np.concatenate([np.arange(last - n, last) for last, n in zip(lasts, counts, strict=True)])
        edges, each = np.cumsum([0, *counts]), view.queries // view.heads
        places = np.concatenate([np.arange(*own, each) for own in pairwise(edges)])  # among those asking
        starts, sizes = asking[places], np.diff(places, append=len(asking))
        reach = np.minimum.reduceat(firsts[asking], places), np.maximum.reduceat(ends[asking], places) - 1
        moved = self._moved[starts]
        visits = self._first_page[starts], sum(self._tiles) + moved, self._moved[starts + sizes] - moved
        blocks = np.column_stack([starts, sizes, *reach, *visits, self._root[starts], places])
        shared_ends = np.where(self._on_line, ends, self._root * PAGE)
        return {"blocks": blocks, "firsts": firsts, "ends": ends, "shared_ends": shared_ends}

    def _rows(self, segment: Segment, first_row: int, first_page: int) -> list[tuple[int, ...]]:
        end = segment.start + len(segment.tokens)
        trunk, base = end - len(segment.parents), first_page * PAGE
        rows: list[tuple[int, ...]] = []
        spans = {slot: span for span in segment.spans for slot in range(*span)}
        root = trunk // PAGE
        for row, slot in enumerate(range(segment.start, end), first_row):
            branch = segment.branch(slot)
            position = trunk + len(branch) - 1 if branch else slot
            span = spans.get(slot, (position, position + 1))
            rows.append((base + slot, position, position == slot, *span, first_page, root, len(self.moves)))
            if position != slot:
                path = np.full(pages_for(position + 1 - root * PAGE) * PAGE, -1)
                own = [*range(root * PAGE, trunk), *branch]
                path[: len(own)] = base + np.array(own)
                self.moves += list(path.reshape(-1, PAGE))
                self._private += [(root + i, row) for i in range(len(path) // PAGE)]
        return rows
