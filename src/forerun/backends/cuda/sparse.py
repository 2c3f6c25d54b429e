"""The launches of the indexer and of sparse attention, and the rows' paths as they follow them."""

import numpy as np
import torch

from forerun.backends.cuda.cache import require
from forerun.backends.cuda.gpu import KernelLaunch, PinnedBuffer, divide_up, power_of_two
from forerun.backends.cuda.kernels import sparse as kernels
from forerun.backends.cuda.kernels.attention import LOG2_E
from forerun.backends.cuda.step import Step
from forerun.plan import ops
from forerun.plan.batch import Batch
from forerun.plan.shapes import pages_for

_QUERIES = 16
_TAKEN = 32  # slots at a time
_SCORERS = 64  # programs that share one row's blocks


class SparseAttention:
    def __init__(self, step: Step, indexers: list[ops.Indexer]) -> None:
        self._step, self._gpu = step, step.cache.gpu
        self._block = min(op.block for op in indexers)
        self._lines = PinnedBuffer(self._gpu, 32 * step.room, torch.int32)
        self._scores = self._gpu.zeros(1024 * step.room, torch.int32)

    @property
    def version(self) -> tuple[int, int]:
        return self._lines.moves, len(self._scores)

    def prepare(self, batch: Batch) -> None:
        lines, branches, first_visit, scored = list[int](), list[int](), 0, 0
        after_lines = kernels.LINE.value * self._step.rows
        for segment in batch:
            end = segment.start + len(segment.tokens)
            trunk = end - len(segment.parents)
            for slot in range(segment.start, end):
                branch = segment.branch(slot)
                position = trunk + len(branch) - 1 if branch else slot
                lines += first_visit, position, trunk, after_lines + len(branches), scored
                branches += branch
                scored += (position + 1) // self._block
            first_visit += pages_for(end)
        self._lines.fill(np.array(lines + branches))
        if scored > len(self._scores):
            self._scores = self._gpu.zeros(2 * scored, torch.int32)

    def pick(
        self, op: ops.Indexer, out: torch.Tensor, q: torch.Tensor, rows: int, count: torch.Tensor
    ) -> list[KernelLaunch]:
        cache, tiles = self._step.cache.groups[op.cache.group], self._gpu.tiles
        shape, programs = cache.shape, min(rows, tiles.programs)
        require(shape.latent and shape.kv_heads == 1, "an indexer reads a latent group with one head")
        heads = op.q.width // shape.head_size
        arguments = (self._scores, q, *self._tables(op.cache), count, op.cache.layer, heads, op.block)
        sizes = {name: cache.constants[name] for name in ("SIZE", "WIDE")}
        tile = {"QUERIES": max(power_of_two(heads), _QUERIES), "TAKEN": _TAKEN, "DENSE": cache.dense}
        grid = (min(_SCORERS, tiles.programs), programs)
        listing = (out, self._scores, self._lines.device, count, op.block, op.count)
        return [
            KernelLaunch(kernels.score_blocks, grid, arguments, sizes | tile, 8, registers=255),
            KernelLaunch(kernels.pick_blocks, (programs,), listing, {"WIDE": tiles.columns}, registers=255),
        ]

    def attend(
        self, op: ops.Attention, tensors: list[torch.Tensor], rows: int, count: torch.Tensor
    ) -> KernelLaunch:
        """`tensors` are the result, the queries and the picks."""
        assert op.picks is not None
        cache = self._step.cache.groups[op.cache.group]
        shape = cache.shape
        require(not (shape.latent or shape.window), "sparse attention needs every key and value")
        group = op.q.width // (shape.kv_heads * shape.head_size)
        numbers = (op.cache.layer, op.scale * LOG2_E.value, shape.kv_heads, group, op.block, op.picks.width)
        tile = {"QUERIES": _QUERIES, "TAKEN": _TAKEN, "DENSE": cache.dense}
        constants = cache.constants | tile | {"LEVELS": cache.levels * shape.values.quantized}
        grid = (min(rows, self._gpu.tiles.programs), shape.kv_heads, divide_up(group, _QUERIES))
        arguments = (*tensors, *self._tables(op.cache), count, *numbers)
        return KernelLaunch(kernels.attend_picked, grid, arguments, constants, 8, registers=255)

    def _tables(self, at: ops.CacheLayer) -> tuple[torch.Tensor, ...]:
        pages = self._step.cache.groups[at.group]
        require(0 <= at.layer < pages.shape.layers, "no such layer")
        return pages.table, self._step.visits[at.group].device, self._lines.device
