"""What each row of a batch attends to, as the tables that attention's kernels follow.

They take the cache in visits. A visit is a page, its tile of the text, and the one row that it serves or -1
for all. A row off the main line of a tree has its last tiles moved to scratch pages in the order of its own
path, and visits those.

They take a sequence's rows in blocks. A block is its first row and count of rows, the lowest and highest
position that they see, its sequence's first visit, its first private visit and their count, the tile in
which the trunk ends, and its first row in the queries, which may hold only the rows that want logits.
"""

from itertools import accumulate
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
    """What holds for every group. Its slots and pages count through the segments' page tables, end to end.

    The card waits while this runs, and for a few rows lists are several times as quick as NumPy.
    """

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._tiles = [pages_for(x.start + len(x.tokens)) for x in batch]
        self._first_pages = [0, *accumulate(self._tiles)]
        self.positions: list[int] = []
        self.moves: list[_Numbers] = []  # the slots that fill each scratch page, or -1
        self._private: list[tuple[int, int]] = []  # the tile and the row of each
        self._slots: list[int] = []
        self._moved: list[int] = []  # before each row, and after the last
        self._shared_ends: dict[int, int] = {}  # of the rows off the main line
        self._span_ends: dict[int, int] = {}  # by row
        for segment, first_page in zip(batch, self._first_pages, strict=False):
            self._add_rows(segment, first_page * PAGE)
        self._moved.append(len(self.moves))

    def in_group(self, group: int, pages: DevicePages) -> tuple[list[int], _Numbers, _Numbers]:
        """The rows' slots, the visits and the moves. A page behind the window is in none that is read."""
        window, shared = pages.shape.window, self._first_pages[-1]
        visits = np.full((shared + len(self.moves), 3), -1)
        for x, tiles, at in zip(self._batch, self._tiles, self._first_pages, strict=False):
            earliest = x.start - max(len(x.parents) - len(x.tokens), 0)  # no row's position is lower
            first = max(earliest + 1 - window, 0) // PAGE if window else 0
            visits[at + first : at + tiles, 0] = pages.entries_of(x.table(group)[first:tiles])
            visits[at : at + tiles, 1] = np.arange(tiles)
        slots = [visits.item(slot // PAGE, 0) * PAGE + slot % PAGE for slot in self._slots]
        moves = np.empty((len(self.moves), 2, PAGE), np.int64)
        if self.moves:
            sources, scratch = np.array(self.moves), pages.scratch(len(self.moves))
            visits[shared:, 0], visits[shared:, 1:] = scratch, self._private
            moves[:, 0] = visits[sources // PAGE, 0] * PAGE + sources % PAGE
            moves[:, 1] = scratch[:, None] * PAGE + np.arange(PAGE)
            np.copyto(moves, -1, where=sources[:, None] < 0)
        return slots, visits, moves

    def seen_by(self, view: CacheView) -> dict[str, list[int]]:
        """A row sees the prefix, and `firsts` to `ends`. Shared pages serve it up to `shared_ends`."""
        mask, ends = view.mask, [position + 1 for position in self.positions]
        firsts = [max(end - mask.window, 0) for end in ends] if mask.window else [0] * len(ends)
        for row, end in self._span_ends.items() if mask.spans else ():
            ends[row] = min(self.positions[row] + mask.window, end) if mask.symmetric and mask.window else end
        if mask.prefix:
            firsts = [first - first % PAGE for first in firsts]
        blocks, last, asked, each = list[int](), 0, 0, view.queries // view.heads
        for x, first_page in zip(self._batch, self._first_pages, strict=False):
            last += len(x.tokens)
            root = (x.start + len(x.tokens) - len(x.parents)) // PAGE
            for start in range(last - (x.logits if view.selected else len(x.tokens)), last, each):
                stop, moved = min(start + each, last), self._moved[start]
                blocks += start, stop - start, min(firsts[start:stop]), max(ends[start:stop]) - 1, first_page
                blocks += self._first_pages[-1] + moved, self._moved[stop] - moved, root, asked
                asked += stop - start
        shared_ends = [self._shared_ends.get(row, end) for row, end in enumerate(ends)]
        return {"blocks": blocks, "firsts": firsts, "ends": ends, "shared_ends": shared_ends}

    def _add_rows(self, segment: Segment, base: int) -> None:
        start, end, first_row = segment.start, segment.start + len(segment.tokens), len(self._slots)
        trunk = end - len(segment.parents)
        root, text = trunk // PAGE, range(start, trunk)
        self._slots += range(base + start, base + end)
        self.positions += text
        self._moved += [len(self.moves)] * len(text)
        self._span_ends |= {first_row + slot - start: x[1] for x in segment.spans for slot in range(*x)}
        for slot in range(max(start, trunk), end):
            row, branch = first_row + slot - start, segment.branch(slot)
            self.positions.append(position := trunk + len(branch) - 1)
            self._moved.append(len(self.moves))
            if position != slot:
                path = np.full(pages_for(position + 1 - root * PAGE) * PAGE, -1)
                own = [*range(base + root * PAGE, base + trunk), *(base + x for x in branch)]
                path[: len(own)] = own
                self.moves += list(path.reshape(-1, PAGE))
                self._private += [(root + i, row) for i in range(len(path) // PAGE)]
                self._shared_ends[row] = root * PAGE
