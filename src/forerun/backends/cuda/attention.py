"""The launches of rope, the cache's write and attention."""

from typing import NamedTuple

import torch

from forerun.backends.cuda.gpu import Launch, divide_up, power_of_two
from forerun.backends.cuda.kernels import attention as kernels
from forerun.backends.cuda.kernels.cache import rope_cache
from forerun.backends.cuda.step import Bucket, Count, Step
from forerun.options import Switches
from forerun.plan import ops
from forerun.plan.shapes import PAGE

_NO_WINDOW = 1 << 30
_SHARED_BYTES = 96 << 10  # that every supported card gives a processor
_REGISTERS = 1 << 16
_LOG2_E = 1.4426950408889634  # the kernel's softmax is in base 2


def worker_count(held: int, output_tiles: int) -> int:
    """Aligned, a stretch of the cache is read for all its heads at once, so shared lines are fetched once."""
    return held // output_tiles * output_tiles or held


class _Scan(NamedTuple):
    pieces: torch.Tensor
    extents: torch.Tensor
    total: torch.Tensor


class Attention:
    """Its buffers are made once, and so outlive every graph that names them."""

    def __init__(self, step: Step, layers: list[ops.Attention]) -> None:
        self._step, self._cache, self._gpu = step, step.cache, step.cache.gpu
        self.heads_outermost, self.switches = False, Switches()
        self._wide = self._cache.constants["WIDE"]
        queries = self._cache.shape.kv_heads * step.queries
        self._room = (
            max(self._gpu.tiles.partial_bytes // (4 * queries * self._wide), step.room) if layers else 0
        )
        self._partials = [self._gpu.zeros(self._room * queries * width) for width in (1, 1, self._wide)]
        self._scans = {
            _reach(op): _Scan(*(self._gpu.zeros(n, torch.int32) for n in (3 * self._room, 2 * step.room, 1)))
            for op in {_reach(op): op for op in layers}.values()
        }

    def opening(self, bucket: Bucket) -> list[Launch]:
        return [self._scan(reach, bucket) for reach in self._scans] if self.switches.scan_once else []

    def write(
        self, op: ops.RopeCache, tensors: list[torch.Tensor], bucket: Bucket, counts: torch.Tensor
    ) -> list[Launch]:
        """`tensors` are the result, q, k and v."""
        step, cache, each = self._step, self._cache, self._gpu.tiles.heads
        heads = op.q.width // cache.shape.head_size, cache.shape.kv_heads
        programs = [divide_up(bucket.rows * count, each) for count in heads]
        arguments = (*tensors, step.turns[op.rope].device, cache.table, step.field("slots"), counts)
        numbers = (op.layer, *heads, len(op.rope.frequencies), programs[0])
        constants = {**cache.constants, "ROWS": each, "LEVELS": cache.levels}
        launches = [Launch(rope_cache, (sum(programs),), arguments + numbers, constants)]
        if bucket.branches:
            moves, layer = counts[Count.MOVES :], range(op.layer, op.layer + 1)
            launches.append(cache.copying(cache, step.moves.device, moves, self._programs(bucket), layer))
        return launches

    def attend(
        self, op: ops.Attention, out: torch.Tensor, q: torch.Tensor, bucket: Bucket, counts: torch.Tensor
    ) -> list[Launch]:
        step, cache, shape = self._step, self._cache, self._cache.shape
        scan, blocks, count = self._scans[_reach(op)], step.field("blocks"), counts[Count.BLOCKS :]
        heads = shape.kv_heads, op.q.width // (shape.kv_heads * shape.head_size)
        rows = (blocks, step.field("positions"), step.field("shared_ends"), scan.pieces, scan.total, count)
        numbers = (op.layer, op.scale * _LOG2_E, *_reach(op), *heads, int(self.heads_outermost))
        tile = {"QUERIES": step.queries, "SPAN": self._gpu.tiles.span, "DENSE": cache.dense}

        tile_bytes = 2 * 2 * PAGE * self._wide
        warps = 8 if self._wide * step.queries > 2048 or not cache.dense else 4
        # A visit leads to a page's entry and that to the tile, so three stages read one tile ahead.
        ahead = min(_SHARED_BYTES // 3 * 2 // tile_bytes, 2) if cache.dense else 0
        stages = 1 + 3 * ahead
        # The count of registers is taken to be the most that a thread may have.
        resident = min(_REGISTERS // (256 * 32 * warps), max(_SHARED_BYTES // tile_bytes, 1))
        held = self._gpu.processors * resident
        workers = worker_count(held, shape.kv_heads) if self.switches.alignment else held
        arguments = (*self._partials, q, cache.table, step.visits.device, *rows, *numbers)
        main = Launch(kernels.attend, (workers,), arguments, cache.constants | tile, warps, stages, 255)

        taken = self._gpu.tiles.heads
        sizes = {"QUERIES": step.queries, "TAKEN": taken, "SIZE": shape.head_size, "WIDE": self._wide}
        fix_up = Launch(
            kernels.fix_up,
            (self._programs(bucket), divide_up(shape.kv_heads * step.queries, taken)),
            (out, *self._partials, blocks, scan.extents, count, *heads),
            sizes | {"LEVELS": cache.levels * shape.values.quantized},
        )
        return [main, fix_up] if self.switches.scan_once else [self._scan(_reach(op), bucket), main, fix_up]

    def _scan(self, reach: tuple[int, int], bucket: Bucket) -> Launch:
        step = self._step
        arguments = (
            *self._scans[reach],
            step.field("blocks"),
            step.counts[Count.BLOCKS :],
            *reach,
            self._room,
        )
        constants = {"SPAN": self._gpu.tiles.span, "BLOCKS": power_of_two(step.room)}
        return Launch(kernels.scan, (self._programs(bucket),), arguments, constants)

    def _programs(self, bucket: Bucket) -> int:
        return min(bucket.rows, self._gpu.tiles.programs)


def _reach(op: ops.Attention) -> tuple[int, int]:
    return min(op.window or _NO_WINDOW, _NO_WINDOW), op.sinks
