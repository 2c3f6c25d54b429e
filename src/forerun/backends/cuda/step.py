"""A batch as the arrays that the kernels read, at addresses that graphs can hold."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch

from forerun.backends.cuda.cache import Cache, require
from forerun.backends.cuda.gpu import PinnedBuffer, divide_up, power_of_two
from forerun.plan import ops
from forerun.plan.batch import Batch, Segment
from forerun.plan.ops import Plan
from forerun.plan.shapes import PAGE

COUNTS = 32  # numbers that the counts take: each is aligned as a tensor is, and so compiles alike
_FIELDS = ("tokens", "positions", "slots", "shared_ends", "speculative", "selected")
_BLOCK = 8
_MOST_NODES = 256


class Count(IntEnum):
    ROWS = 0
    SELECTED = 4
    BLOCKS = 8
    MOVES = 12
    RUNS = 16


class Bucket(NamedTuple):
    """What one graph has room for."""

    rows: int
    selected: int
    branches: bool


def bucket_rows(rows: int) -> int:
    """Programs past the count leave at once, so few sizes do: one or two decode tiles, then prefill's."""
    return 0 if not rows else 16 if rows <= 16 else 32 if rows <= 32 else max(power_of_two(rows), 128)


class Step:
    """Attention takes a sequence's rows in blocks, and the cache in visits.

    A visit is a page, its tile of the text, and the one row that it serves or -1 for all. A row off the main
    line of a tree has its last tiles copied to scratch pages in the order of its own path, and visits those.
    A block is its first row and count of rows, its lowest and highest position, its sequence's first visit,
    its first private visit and their count, and the tile in which the trunk ends.
    """

    def __init__(self, cache: Cache, plan: Plan, rows: int) -> None:
        gpu, shape = cache.gpu, cache.shape
        self.cache, self.capacity, self.room = cache, rows, divide_up(rows, 16) * 16
        widths = [op.q.width for op in plan.ops if isinstance(op, ops.Attention)]
        group = max(widths, default=0) // (shape.kv_heads * shape.head_size) or 1
        self.queries = max(power_of_two(group), 32 if group > 4 and shape.head_size <= 128 else 16)
        self._block_rows = self.queries // group
        self._vocabulary = min(
            (op.table.rows for op in plan.ops if isinstance(op, ops.Embed)), default=1 << 31
        )
        self._hidden_width = max((op.out.width for op in plan.ops if isinstance(op, ops.Hidden)), default=0)
        self._fixed = PinnedBuffer(gpu, 2 * COUNTS + (len(_FIELDS) + _BLOCK) * self.room, torch.int32)
        self.counts, self.unskipped = self._fixed.device[:COUNTS], self._fixed.device[COUNTS : 2 * COUNTS]
        self.visits = PinnedBuffer(gpu, 3 << 14, torch.int32)
        self.moves = PinnedBuffer(gpu, 2 * PAGE * 128, torch.int32)
        self.hidden = PinnedBuffer(gpu, rows * self._hidden_width, torch.float32)
        ropes = dict.fromkeys(op.rope for op in plan.ops if isinstance(op, ops.RopeCache))
        self.turns = {
            rope: PinnedBuffer(gpu, rows * 2 * len(rope.frequencies), torch.float32) for rope in ropes
        }
        self.rows = self.selected = 0

    def field(self, name: str) -> torch.Tensor:
        return self._fixed.device[self._start(name) :]

    def prepare(self, batch: Batch) -> Bucket:
        """Checks it, and sends all of it but the counts, so that a graph can still be warmed up unseen."""
        rows: dict[str, list[int]] = {name: [] for name in (*_FIELDS, "blocks")}
        visits, moves = [np.empty((0, 3), np.int64)], list[np.ndarray]()
        for segment in batch:
            self._check(segment, len(rows["tokens"]))
            visits.append(self._add(segment, rows, sum(map(len, visits)), moves))
        self.rows, self.selected = len(rows["tokens"]), len(rows["selected"])
        host = self._fixed.host
        for name, values in rows.items():
            host[self._start(name) :][: len(values)] = values
        host[:COUNTS] = 0
        host[list(Count)] = self.rows, self.selected, len(rows["blocks"]) // _BLOCK, len(moves), len(batch)
        host[COUNTS : 2 * COUNTS] = host[:COUNTS]
        self.visits.fill(np.concatenate(visits))
        self.moves.fill(np.array(moves))
        for rope, turns in self.turns.items():
            angles = np.array(rows["positions"])[:, None] * rope.frequencies
            turns.fill(np.hstack([np.cos(angles), np.sin(angles)]) * rope.scale)
        if hidden := [segment.hidden.reshape(-1) for segment in batch if segment.hidden is not None]:
            self.hidden.fill(np.concatenate(hidden))
        return Bucket(bucket_rows(self.rows), bucket_rows(self.selected), bool(moves))

    def silence(self) -> None:
        self._fixed.device[: 2 * COUNTS].zero_()

    def begin(self) -> None:
        self._fixed.push(len(self._fixed.host))

    def _start(self, name: str) -> int:
        return 2 * COUNTS + (*_FIELDS, "blocks").index(name) * self.room

    def _check(self, segment: Segment, before: int) -> None:
        count = len(segment.tokens)
        require(count > 0, "a segment has no tokens")
        require(before + count <= self.capacity, "the batch has more rows than the program")
        require(0 <= segment.start < 1 << 29, "a segment's start is out of range")
        require(0 <= segment.logits <= count, "a segment wants logits for rows that it lacks")
        require(0 <= segment.speculative <= count, "a segment guesses for rows that it lacks")
        given = 0 if segment.hidden is None else segment.hidden.size
        require(given == count * self._hidden_width, "a segment's hidden rows must match the plan")
        require(
            len(segment.pages) * PAGE >= segment.start + count, "a page table is too short for its segment"
        )
        require(len(segment.parents) <= min(segment.start + count, _MOST_NODES), "a tree has too many nodes")
        require(
            all(-1 <= x < i for i, x in enumerate(segment.parents)), "a parent must come before its child"
        )
        require(
            0 <= min(segment.tokens) <= max(segment.tokens) < self._vocabulary, "a token id is out of range"
        )

    def _add(
        self, segment: Segment, rows: dict[str, list[int]], first_visit: int, moves: list[np.ndarray]
    ) -> np.ndarray:
        """Appends to `rows` and `moves`, and gives the segment's visits."""
        count, first = len(segment.tokens), len(rows["tokens"])
        trunk = segment.start + count - len(segment.parents)
        pages = np.array(segment.pages[: divide_up(segment.start + count, PAGE)])
        require(0 <= pages.min() <= pages.max() < len(self.cache.entries), "a page is out of range")
        pages, root = self.cache.entries[pages], trunk // PAGE
        private: list[tuple[int, int, int]] = []
        for start in range(0, count, self._block_rows):
            block, before = range(start, min(start + self._block_rows, count)), len(private)
            for i in block:
                slot = segment.start + i
                branch = _branch(slot - trunk, segment.parents)
                position = trunk + len(branch) - 1 if branch else slot
                rows["positions"].append(position)
                rows["slots"].append(pages[slot // PAGE] * PAGE + slot % PAGE)
                rows["shared_ends"].append(position + 1 if position == slot else root * PAGE)
                if position == slot:
                    continue
                path = np.array([*range(root * PAGE, trunk), *(trunk + node for node in branch)])
                for tile, at in enumerate(range(0, len(path), PAGE), root):
                    self.cache.reserve_scratch(len(moves) + 1)
                    page, own = self.cache.scratch[len(moves)], path[at : at + PAGE]
                    moves.append(np.full((2, PAGE), -1))
                    moves[-1][0, : len(own)] = pages[own // PAGE] * PAGE + own % PAGE
                    moves[-1][1, : len(own)] = page * PAGE + np.arange(len(own))
                    private.append((page, tile, first + i))
            positions = rows["positions"][-len(block) :]
            rows["blocks"] += [first + start, len(block), min(positions), max(positions), first_visit]
            rows["blocks"] += [first_visit + len(pages) + before, len(private) - before, root]
        rows["tokens"] += segment.tokens
        rows["speculative"] += [0] * (count - segment.speculative) + [1] * segment.speculative
        rows["selected"] += range(first + count - segment.logits, first + count)
        shared = np.stack([pages, np.arange(len(pages)), np.full(len(pages), -1)], axis=1)
        return np.concatenate([shared, np.array(private, np.int64).reshape(-1, 3)])


def _branch(node: int, parents: list[int]) -> list[int]:
    """From the trunk down to the node."""
    path = []
    while node >= 0:
        path.append(node)
        node = parents[node]
    return path[::-1]
