"""The launches of rope, the cache's write and attention."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from forerun.backends.cuda.cache import DevicePages, require
from forerun.backends.cuda.gpu import KernelLaunch, divide_up, power_of_two
from forerun.backends.cuda.kernels import attention as kernels
from forerun.backends.cuda.kernels.cache import rope_cache
from forerun.backends.cuda.paths import VIEW_FIELDS, CacheView, view_of
from forerun.backends.cuda.step import Bucket, Count, Step
from forerun.options import Switches
from forerun.plan import ops
from forerun.plan.shapes import PAGE
from forerun.plan.weights import GROUP

_SHARED_BYTES = 96 << 10  # that every supported card gives a processor
_REGISTERS = 1 << 16
_WHOLE_HEAD = 256  # the widest that attention takes in one part


def worker_count(held: int, output_tiles: int) -> int:
    """Aligned, a stretch of the cache is read for all its heads at once, so shared lines are fetched once."""
    return held // output_tiles * output_tiles or held


class _Scan(NamedTuple):
    pieces: torch.Tensor
    extents: torch.Tensor
    total: torch.Tensor
    room: int  # for so many pieces


class PagedAttention:
    """Its buffers are made once, and so outlive every graph that names them."""

    def __init__(self, step: Step) -> None:
        self._step, gpu = step, step.cache.gpu
        self._gpu, self.heads_outermost, self.switches = gpu, False, Switches()
        self._scans: dict[CacheView, _Scan] = {}
        results = numbers = 0  # the most that any view's partial results take
        for view in step.views:
            shape = step.cache.shape.paged[view.group]
            queries, wide = shape.kv_heads * view.repeats * view.queries, shape.head_size
            room = max(gpu.tiles.partial_bytes // (4 * queries * wide), step.room)
            pieces, extents, total = (gpu.zeros(n, torch.int32) for n in (3 * room, 2 * step.room, 1))
            self._scans[view] = _Scan(pieces, extents, total, room)
            results, numbers = max(results, room * queries), max(numbers, room * queries * wide)
        self._partials = [gpu.zeros(count) for count in (results, results, numbers)]

    def opening(self, bucket: Bucket) -> list[KernelLaunch]:
        return [self._scan(view, bucket) for view in self._scans] if self.switches.scan_once else []

    def write(
        self,
        op: ops.RopeCache,
        tensors: list[torch.Tensor],
        rows: int,
        count: torch.Tensor,
        gains: Sequence[torch.Tensor],
        eps: float,
    ) -> KernelLaunch:
        """`tensors` are the result and the op's inputs. With `gains`, q and k are normed by head."""
        step, cache = self._step, self._pages(op.cache)
        shape, size = cache.shape, cache.shape.head_size
        heads, each = (op.q.width // size, shape.kv_heads if op.k else 0), self._heads_taken(size)
        turns, half = (step.turns[op.rope].device, len(op.rope.frequencies)) if op.rope else (None, 0)
        require(2 * half <= size, "a rope is wider than a head")
        widths = [heads[1] * size] * (0 if op.k is None else 1 if shape.latent else 2)
        require([x.width for x in op.inputs()[1:]] == widths, "keys and values must match the cache")
        programs = [divide_up(rows * n, each) for n in heads]
        unread = [tensors[1]] * (2 - len(widths))  # in place of k and v
        sources, slots = (
            step.field("selected") if op.out.selected else None,
            step.field(("slots", op.cache.group)),
        )
        arguments = (*tensors, *unread, tuple(gains), turns, sources, cache.table, slots, count)
        numbers = (op.cache.layer, *heads, half, programs[0], size, float(eps))
        constants = {**cache.constants, "ROWS": each, "LEVELS": cache.levels}
        return KernelLaunch(rope_cache, (sum(programs),), arguments + numbers, constants)

    def attend(
        self,
        op: ops.Attention,
        out: torch.Tensor,
        q: torch.Tensor,
        sinks: torch.Tensor | None,
        bucket: Bucket,
        counts: torch.Tensor,
        staged: torch.Tensor | None,
        span: int,
    ) -> list[KernelLaunch]:
        """Unless `staged` is None, the result goes there too, as a matmul with this `span` reads it."""
        step, cache, (group, layer) = self._step, self._pages(op.cache), op.cache
        view, shape, wide = view_of(op, step.cache.shape), cache.shape, cache.constants["WIDE"]
        scan, count = self._scans[view], counts[step.views[view] :]
        large = (queries := step.tiled(view, bucket.prefills).queries) > view.queries
        blocks, *seen = (step.field((name, view)) for name in VIEW_FIELDS)
        size, kv_heads = shape.head_size, shape.kv_heads * view.repeats
        heads, rows = (kv_heads, view.heads), (blocks, *seen, scan.pieces, scan.total, count)
        scale, part = op.scale * kernels.LOG2_E.value, wide if size <= _WHOLE_HEAD else math.gcd(size, 128)
        numbers = (layer, scale, op.mask.prefix, *heads, view.repeats, int(self.heads_outermost))
        tile = {"QUERIES": queries, "SPAN": self._gpu.tiles.span, "DENSE": cache.dense, "WIDE": part}
        launches = [] if self.switches.scan_once else [self._scan(view, bucket)]
        if bucket.branches:
            moves = step.moves[group].device, counts[Count.MOVES :]
            launches.append(cache.copying(cache, *moves, self._programs(bucket), range(layer, layer + 1)))

        tile_bytes = 2 * 2 * PAGE * wide
        warps = 8 if wide * queries > 2048 or large or not cache.dense else 4
        # A visit leads to a page's entry and that to the tile, so three stages read one tile ahead.
        ahead = min(_SHARED_BYTES // 3 * 2 // tile_bytes, 2) if cache.dense else 0
        unpacks = shape.keys.quantized or shape.values.quantized
        stages = 2 if large and unpacks else 1 + 3 * ahead  # a large tile has no registers for both
        # The count of registers is taken to be the most that a thread may have.
        resident = min(_REGISTERS // (256 * 32 * warps), max(_SHARED_BYTES // tile_bytes, 1))
        held = self._gpu.processors * resident
        workers = worker_count(held, kv_heads) if self.switches.alignment else held
        arguments = (*self._partials, q, cache.table, step.visits[group].device, *rows, *numbers)
        constants = cache.constants | tile
        main = KernelLaunch(
            kernels.attend, (workers,), arguments, constants, warps, stages, 255, ampere=large
        )

        taken = self._heads_taken(size)
        sizes = {"QUERIES": queries, "TAKEN": taken, "SIZE": size, "WIDE": wide}
        fix_up = KernelLaunch(
            kernels.fix_up,
            (divide_up(self._programs(bucket) * view.queries, queries), divide_up(kv_heads * queries, taken)),
            (out, staged, sinks, *self._partials, blocks, scan.extents, count, *heads),
            sizes | {"LEVELS": cache.levels * shape.values.quantized, "STAGED_SPAN": span},
        )
        return [*launches, main, fix_up]

    def can_stage(self, op: ops.Attention, span: int) -> bool:
        """Whether a program that folds its results holds whole spans of a row."""
        shapes = self._step.cache.shape
        size, heads = shapes.paged[op.cache.group].head_size, view_of(op, shapes).heads
        together = math.gcd(heads, self._heads_taken(size))
        return size % max(span, GROUP) == 0 or (
            span > size == power_of_two(size) and together * size % span == 0
        )

    def _heads_taken(self, size: int) -> int:
        """By one program, in the kernels that hold whole heads."""
        return max(self._gpu.tiles.heads * _WHOLE_HEAD // max(power_of_two(size), _WHOLE_HEAD), 1)

    def _pages(self, at: ops.CacheLayer) -> DevicePages:
        pages = self._step.cache.groups[at.group]
        require(0 <= at.layer < pages.shape.layers, "no such layer")
        return pages

    def _scan(self, view: CacheView, bucket: Bucket) -> KernelLaunch:
        step = self._step
        blocks = step.field(("blocks", view)), step.counts[step.views[view] :]
        scan = self._scans[view]
        room = scan.room * view.queries // step.tiled(view, bucket.prefills).queries
        arguments = (scan.pieces, scan.extents, scan.total, room, *blocks, view.mask.prefix)
        constants = {"SPAN": self._gpu.tiles.span, "BLOCKS": power_of_two(step.room)}
        return KernelLaunch(kernels.scan, (self._programs(bucket),), arguments, constants)

    def _programs(self, bucket: Bucket) -> int:
        return min(bucket.rows, self._gpu.tiles.programs)
