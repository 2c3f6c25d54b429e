"""Turns a plan's ops into launches, for a bucket of rows."""

from collections import Counter
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import torch

from forerun.backends.buffers import assign_buffers
from forerun.backends.cuda.attention import Attention
from forerun.backends.cuda.cache import Cache
from forerun.backends.cuda.gpu import Launch, PinnedBuffer, divide_up
from forerun.backends.cuda.kernels import rows
from forerun.backends.cuda.kernels.matmul import embed
from forerun.backends.cuda.kernels.shared import FINISHES
from forerun.backends.cuda.products import Products, staging
from forerun.backends.cuda.ranking import Ranking
from forerun.backends.cuda.recurrence import Recurrence
from forerun.backends.cuda.step import COUNTS, Bucket, Count, Step
from forerun.backends.cuda.weights import Weights
from forerun.plan import ops
from forerun.plan.batch import Capacity
from forerun.plan.mesh_ops import Guard, Handshake, Send, Share, When
from forerun.plan.ops import Op, Plan, Tensor

_Product = ops.Matmul | ops.GatedMatmul
Exchange = Handshake | Share | Send  # the host does these, between graphs


class Instruction(NamedTuple):
    op: Op | None  # None for the opening scans and the closing softmax
    when: When
    launches: list[Launch]


class Program:
    """All the memory that a plan's launches name is taken here, and none while they run."""

    def __init__(self, plan: Plan, capacity: Capacity, weights: Weights, cache: Cache) -> None:
        gpu = self._gpu = cache.gpu
        self.plan, self._weights = plan, weights
        step = self.step = Step(cache, plan, capacity.rows)
        self._fused = _fused_norms(plan)
        self._ops = [op for op in plan.ops if op.out not in self._fused]
        reads = [[self._fused[x].x if x in self._fused else x for x in op.inputs()] for op in self._ops]
        steps = [(own, [op.out]) for own, op in zip(reads, self._ops, strict=True)]
        places, shapes = assign_buffers(steps, (plan.logits, plan.exposed))
        buffers = [gpu.zeros(step.room * shape.width) for shape in shapes]
        self.buffer = {tensor: buffers[place] for tensor, place in places.items()}

        self._products = Products(gpu, weights, plan, step.room)
        self.attention = Attention(step, [op for op in plan.ops if isinstance(op, ops.Attention)])
        state, layers = plan.cache.state, [op.layer for op in plan.ops if isinstance(op, ops.DeltaNet)]
        self.recurrence = Recurrence(cache, state, step.room, layers) if state and layers else None
        k = min(capacity.top_k, plan.vocabulary)
        self.ranking = Ranking(gpu, self.buffer[plan.logits], capacity.rows, plan.vocabulary, k)
        self.hits = PinnedBuffer(gpu, plan.cache.layers * capacity.rows, torch.uint8)
        self._meshed = any(isinstance(op, Guard) for op in plan.ops)
        self._unsigned = {
            op.out.width: gpu.upload(np.ones(op.out.width, np.float32))
            for op in plan.ops
            if isinstance(op, ops.Hadamard) and not op.signs
        }
        self._staged: tuple[Tensor, int] | None = None
        self.instructions(Bucket(16, 16, False), sender=True)  # loads the remaining weights

    @property
    def version(self) -> tuple[object, ...]:
        """It changes when something has moved whose address a launch holds."""
        step, recurrence = self.step, self.recurrence
        return step.cache.version, step.visits.moves, step.moves.moves, recurrence and recurrence.version

    def instructions(self, bucket: Bucket, sender: bool) -> list[Instruction]:
        """The host knows its role. Its skip flag stays on the device, as counts of no rows."""
        when, self._staged = When.ALWAYS, None
        made = [Instruction(None, when, self.attention.opening(bucket))]
        for op in self._ops:
            if isinstance(op, Guard | Exchange | ops.Experts):
                self._staged = None
            if isinstance(op, Guard):
                when = op.when
            elif isinstance(op, Exchange):
                made.append(Instruction(op, when, []))
            elif (sender or when is not When.SENDER) and (bucket.selected or not op.out.selected):
                made.append(Instruction(op, when, self._launches(op, bucket, self._counts(when), sender)))
        if bucket.selected and (sender or when is not When.SENDER):
            closing = self.ranking.launches(bucket.selected, self._counts(when)[Count.SELECTED :])
            made.append(Instruction(None, when, closing))
        return made

    def _counts(self, when: When) -> torch.Tensor:
        return self.step.unskipped if when is When.UNSKIPPED else self.step.counts

    def _launches(self, op: Op, bucket: Bucket, counts: torch.Tensor, sender: bool) -> list[Launch]:
        size = bucket.selected if op.out.selected else bucket.rows
        count = counts[Count.SELECTED :] if op.out.selected else counts
        if isinstance(op, _Product):
            return self._product(op, size, count)
        out, width, x = self.buffer[op.out], op.out.width, [self.buffer[x] for x in op.inputs()]
        step, tiles, vector = self.step, self._gpu.tiles, self._weights.vector
        tile, programs = {"ROWS": tiles.rows, "WIDE": tiles.columns}, divide_up(size, tiles.rows)

        def place(source: torch.Tensor, columns: int, first: int = 0) -> Launch:
            picked = int(isinstance(op, ops.Select))
            arguments = (out, source, step.field("selected"), count, picked, columns, width, first)
            return Launch(rows.place, (programs, divide_up(columns, tiles.columns)), arguments, tile)

        match op:
            case ops.Embed():
                table, each = self._weights.matrix(op.table), 16 * min(tiles.rows, 8)
                own = (out, step.field("tokens"), count, float(op.scale), *self._weights.arguments(table))
                grid = (divide_up(size, each), table.groups)
                return [Launch(embed, grid, own, table.constants | {"ROWS": each})]
            case ops.Hidden():
                return [place(step.hidden.device, width)]
            case ops.Select():
                return [place(x[0], width)]
            case ops.Join():
                firsts = np.cumsum([0, *(part.width for part in op.parts)]).tolist()
                return [place(x[i], part.width, firsts[i]) for i, part in enumerate(op.parts)]
            case ops.Norm():
                run = op.gain.columns
                return [
                    self._products.stage(x[0], run, op, rows.FLOATS.value, size, count, out, width // run)
                ]
            case ops.Experts():
                return self._products.mixture(op, [out, *x], size, count)
            case ops.Add() | ops.Gated():
                how = FINISHES.index("add" if isinstance(op, ops.Add) else op.function.value)
                wide = tiles.rows * tiles.columns
                arguments = (out, x[1], x[0], count, width, how)
                return [Launch(rows.combine, (divide_up(size * width, wide),), arguments, {"WIDE": wide})]
            case ops.Hadamard():
                signs, blocks = vector(op.signs) if op.signs else self._unsigned[width], width // op.block
                arguments = (out, x[0], signs, count, blocks, int(op.inverse))
                constants = {"LEVELS": op.block.bit_length() - 1, "ROWS": tiles.rows}
                return [Launch(rows.hadamard, (divide_up(size * blocks, tiles.rows),), arguments, constants)]
            case ops.RopeCache():
                return self.attention.write(op, [out, *x], bucket, counts)
            case ops.Attention():
                return self.attention.attend(op, out, x[0], bucket, counts)
            case ops.Choose():
                hits, first = self.hits.device, op.layer * step.capacity
                own = (out, hits, *x, step.field("speculative"), count, width, first, int(sender))
                choose = Launch(rows.choose, (programs,), (*own, float(op.tolerance)), tile)
                flags = (step.unskipped, step.counts, hits, first)
                decide = Launch(rows.decide_skip, (1,), flags, {"COUNTS": COUNTS, "WIDE": 128})
                return [choose, decide] if self._meshed and sender else [choose]
            case ops.DeltaNet():
                assert self.recurrence is not None
                return self.recurrence.launches(
                    op.layer, out, x + [vector(w) for w in op.weights()], bucket, counts
                )
        raise NotImplementedError(f"the CUDA backend lacks {type(op).__name__}")

    def _product(self, op: _Product, size: int, count: torch.Tensor) -> list[Launch]:
        out, norm, launches = self.buffer[op.out], self._fused.get(op.x), []
        if isinstance(op, ops.GatedMatmul):
            parts = [(op.gate, "store", out), (op.up, op.function.value, out)]
        elif op.bias:
            parts = [(op.weight, "add", self._weights.vector(op.bias))]
        else:
            parts = [(op.weight, "add" if op.residual else "store", self.buffer[op.residual or op.out])]
        broadcast = isinstance(op, ops.Matmul) and op.bias is not None
        for weight, how, other in parts:
            if self._staged != (wanted := (op.x, staging(weight.form))):
                x, self._staged = self.buffer[norm.x if norm else op.x], wanted
                launches.append(self._products.stage(x, op.x.width, norm, wanted[1], size, count))
            matrix = self._weights.matrix(weight)
            launches.append(
                self._products.multiply(out, matrix, size, count, how, other, broadcast=broadcast)
            )
        return launches


def _fused_norms(plan: Plan) -> dict[Tensor, ops.Norm]:
    """Norms of whole rows that are read only as the input of the matmuls that follow. Staging does those."""
    reads = Counter([plan.logits, plan.exposed, *(x for op in plan.ops for x in op.inputs())])
    fused = {}
    for i, norm in enumerate(plan.ops):
        if isinstance(norm, ops.Norm) and norm.gain.columns == norm.out.width:
            products = takewhile(lambda op: isinstance(op, _Product), plan.ops[i + 1 :])
            if reads[norm.out] == sum(op.inputs()[0] is norm.out for op in products):
                fused[norm.out] = norm
    return fused
