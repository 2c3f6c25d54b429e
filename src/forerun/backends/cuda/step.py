"""A batch as the arrays that the kernels read, at addresses that graphs can hold."""

from collections.abc import Hashable
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from forerun.backends.cuda.cache import DeviceCache, require
from forerun.backends.cuda.gpu import PinnedBuffer, divide_up, power_of_two
from forerun.backends.cuda.paths import VIEW_FIELDS, CacheView, RowPaths, view_of
from forerun.plan import ops
from forerun.plan.batch import Batch, Segment
from forerun.plan.ops import Plan
from forerun.plan.shapes import PAGE

_MOST_NODES = 256
MOST_DECODED = 32  # rows
_PREFILL_QUERIES, _PREFILL_HEAD = 128, 128  # in prefill's tile of attention, and the widest head that it fits
_PREFILL_COST = 64  # that tile takes about the instructions that so many queries take in decoding's


class Count(IntEnum):
    """Places among a step's counts. Each is aligned as a tensor is, and so compiles alike."""

    ROWS = 0
    SELECTED = 4
    MOVES = 8
    RUNS = 12
    BLOCKS = 16  # of the first view; the others' follow


class Bucket(NamedTuple):
    """What one graph has room for."""

    rows: int
    selected: int
    branches: bool
    prefills: bool = False  # whether attention takes prefill's tile


def bucket_rows(rows: int) -> int:
    """Programs past the count leave at once, so few sizes do: three decode tiles, then prefill's."""
    return max(power_of_two(rows), 8 if rows <= MOST_DECODED else 128) if rows else 0


class Step:
    """The counts and all fields of a fixed size lie in one buffer, and go to the device in one copy."""

    def __init__(self, cache: DeviceCache, plan: Plan, rows: int) -> None:
        gpu, groups = cache.gpu, range(len(cache.groups))
        self.cache, self.capacity, self.room = cache, rows, divide_up(rows, 16) * 16
        self._vocabulary = min((op.table.rows for op in plan.ops_of(ops.Embed)), default=1 << 31)
        self._stand_in_tokens = dict.fromkeys(op.stand_in_token for op in plan.ops_of(ops.Embed))
        for op in plan.ops_of(ops.Embed):
            require(0 <= (op.stand_in_token or 0) < op.table.rows, "a token id is out of range")
        self.stand_in_width = plan.stand_in_width
        self._widths = {op.name: op.size for op in plan.ops_of(ops.Input)}
        views = dict.fromkeys(view_of(op, plan.cache) for op in plan.ops_of(ops.Attention) if not op.picks)
        self.views = {view: Count.BLOCKS + 4 * i for i, view in enumerate(views)}  # its count of blocks

        fields: dict[Hashable, int] = {"stand-ins": 1, "selected": 1}  # numbers a row
        fields |= {("tokens", token): 1 for token in self._stand_in_tokens}
        fields |= {("slots", group): 1 for group in groups}
        fields |= {(name, view): size for view in views for name, size in VIEW_FIELDS.items()}
        counted = power_of_two(Count.BLOCKS + 4 * len(views))
        *starts, end = (counted + self.room * np.cumsum([0, *fields.values()])).tolist()
        self._starts: dict[Hashable, int] = dict(zip(fields, starts, strict=True))
        self._fixed = PinnedBuffer(gpu, end, torch.int32)
        self.counts = self._fixed.device[:counted]

        self.visits = [PinnedBuffer(gpu, 3 << 14, torch.int32) for _ in groups]
        self.moves = [PinnedBuffer(gpu, 2 * PAGE * 128, torch.int32) for _ in groups]
        self.inputs = {name: PinnedBuffer(gpu, rows * n, torch.float32) for name, n in self._widths.items()}
        self.stand_ins = PinnedBuffer(gpu, self.stand_in_width or 1, torch.float32)  # it grows with a picture
        ropes = dict.fromkeys(op.rope for op in plan.ops_of(ops.RopeCache) if op.rope)
        self.turns = {x: PinnedBuffer(gpu, rows * (2 * len(x.frequencies) + 1), torch.float32) for x in ropes}
        self.rows = self.selected = 0

    def field(self, name: Hashable) -> torch.Tensor:
        return self._fixed.device[self._starts[name] :]

    def tiled(self, view: CacheView, prefills: bool) -> CacheView:
        """With the tile that such a step takes. A view of the rows that want logits has few, as a rule."""
        pages = self.cache.groups[view.group]
        fits = pages.dense and pages.shape.head_size <= _PREFILL_HEAD and not view.selected
        return view._replace(queries=_PREFILL_QUERIES) if prefills and fits else view

    def prepare(self, batch: Batch) -> Bucket:
        """Checks it, and sends all of it but the counts, so that a graph can still be warmed up unseen."""
        tokens, selected = list[int](), list[int]()
        for segment in batch:
            self._check(segment, len(tokens))
            tokens += segment.tokens
            selected += range(len(tokens) - segment.logits, len(tokens))
        self.rows, self.selected = len(tokens), len(selected)
        if not batch:
            return Bucket(0, 0, False)
        paths, host = RowPaths(batch), self._fixed.host
        branches = len(paths.moves) if self.cache.groups else 0
        host[Count.ROWS], host[Count.SELECTED] = self.rows, self.selected
        host[Count.MOVES], host[Count.RUNS] = branches, len(batch)
        self._put_tokens(batch, tokens)
        self._put("selected", selected)
        for group, pages in enumerate(self.cache.groups):
            slots, visits, moves = paths.in_group(group, pages)
            self._put(("slots", group), slots)
            self.visits[group].fill(visits)
            self.moves[group].fill(moves)
        prefills = self.rows > MOST_DECODED and self._prefills(batch)
        for view, count in self.views.items():
            fields = paths.seen_by(self.tiled(view, prefills))
            host[count] = len(fields["blocks"]) // VIEW_FIELDS["blocks"]
            for name, values in fields.items():
                self._put((name, view), values)
        positions = _rope_positions(batch, paths.positions)
        for rope, turns in self.turns.items():
            angles, half = rope.angles(positions), len(rope.frequencies)
            own = turns.host.reshape(-1, 2 * half + 1)[: self.rows]
            own[:, :half], own[:, half:-1] = np.cos(angles) * rope.scale, np.sin(angles) * rope.scale
            own[:, -1] = 1 + rope.growth * np.log1p(positions[:, 0] // rope.period) if rope.growth else 1
            turns.push(own.size)
        for name, rows in self.inputs.items():
            rows.fill(np.concatenate([segment.inputs[name].reshape(-1) for segment in batch]))
        return Bucket(bucket_rows(self.rows), bucket_rows(self.selected), bool(branches), prefills)

    def begin(self) -> None:
        self._fixed.push(len(self._fixed.host))

    def _prefills(self, batch: Batch) -> bool:
        """Whether prefill's tile is less work, and its results have room. A decoding row hardly fills it."""
        rows, ends = np.array([(len(x.tokens), x.start + len(x.tokens)) for x in batch]).T
        saved = 0
        for view in (view for view in self.views if self.tiled(view, True) != view):
            small, large = (-(-rows // (n // view.heads)) for n in (view.queries, _PREFILL_QUERIES))
            if large.sum() > self.room * view.queries // _PREFILL_QUERIES:
                return False
            saved += int((small * view.queries - large * _PREFILL_COST) @ ends)
        return saved > 0

    def _put(self, name: Hashable, values: list[int]) -> None:
        start = self._starts[name]
        self._fixed.host[start : start + len(values)] = values

    def _put_tokens(self, batch: Batch, tokens: list[int]) -> None:
        """With the stand-ins, end to end, and each row's place among them or -1."""
        places, runs, row, count = [-1] * len(tokens), [], 0, 0
        for segment in batch:
            for first, run in segment.stand_ins:
                at = row + first - segment.start
                places[at : at + len(run)] = range(count, count + len(run))
                runs.append(run)
                count += len(run)
            row += len(segment.tokens)
        self._put("stand-ins", places)
        if runs:
            self.stand_ins.fill(np.concatenate(runs))
        for other in self._stand_in_tokens:
            own = tokens
            if runs and other is not None:
                own = [token if place < 0 else other for token, place in zip(tokens, places, strict=True)]
            self._put(("tokens", other), own)

    def _check(self, segment: Segment, before: int) -> None:
        tokens, count, parents = segment.tokens, len(segment.tokens), segment.parents
        require(count > 0, "a segment has no tokens")
        require(before + count <= self.capacity, "the batch has more rows than the program")
        require(0 <= segment.start < 1 << 30, "a segment's start is out of range")
        require(0 <= segment.logits <= count, "a segment wants logits for rows that it lacks")
        require(0 <= min(tokens) <= max(tokens) < self._vocabulary, "a token id is out of range")
        given = {name: rows.size / count for name, rows in segment.inputs.items()}
        require(given == self._widths, "a segment's inputs must match the plan")
        free, slots = segment.start, segment.start + count
        require(len(parents) <= min(slots, _MOST_NODES), "a tree has too many nodes")
        require(all(-1 <= x < i for i, x in enumerate(parents)), "a parent must come before its child")
        for first, end in segment.spans:
            require(free <= first < end <= slots - len(parents), "spans lie in order among a trunk's rows")
            free = end
        free = segment.start
        for first, run in segment.stand_ins:
            end = first + len(run)
            require(
                free <= first < end <= slots - len(parents), "stand-ins lie in order among a trunk's rows"
            )
            require(
                run.shape[1:] == (self.stand_in_width or -1,), "a segment's stand-ins must match the plan"
            )
            free = end
        require(abs(segment.shift) < 1 << 29, "a segment's shift is out of range")
        shape = (count, 3) if segment.positions is None else segment.positions.shape
        require(shape == (count, 3), "a segment has three positions for each row, or none")
        for table in segment.tables(len(self.cache.groups)):
            require(len(table) * PAGE >= slots, "a page table is too short for its segment")


def _rope_positions(batch: Batch, as_text: list[int]) -> NDArray[np.int32]:
    """[row, axis]"""
    positions, end = np.array(as_text, np.int32).repeat(3).reshape(-1, 3), 0
    for segment in batch:
        start, end = end, end + len(segment.tokens)
        if segment.positions is not None or segment.shift:
            own = positions[start:end]
            own[:] = own + segment.shift if segment.positions is None else segment.positions
            require(own.min() >= 0, "a rope's position is negative")
    return positions
