"""Turns a plan's ops into launches, for a bucket of rows."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from forerun.backends.buffers import assign_buffers
from forerun.backends.cuda.attention import PagedAttention
from forerun.backends.cuda.cache import DeviceCache
from forerun.backends.cuda.gpu import KernelLaunch, divide_up, power_of_two
from forerun.backends.cuda.kernels import rows
from forerun.backends.cuda.kernels.embedding import embed
from forerun.backends.cuda.kernels.experts import route
from forerun.backends.cuda.kernels.shared import FINISHES
from forerun.backends.cuda.kernels.staging import PLAIN
from forerun.backends.cuda.products import MatmulInput, Products, span_of
from forerun.backends.cuda.ranking import Ranking
from forerun.backends.cuda.recurrence import Recurrence
from forerun.backends.cuda.sparse import SparseAttention
from forerun.backends.cuda.step import Bucket, Count, Step
from forerun.backends.cuda.weights import DeviceWeights
from forerun.backends.fusion import Fused, Product, count_reads, fuse, heads_of
from forerun.plan import ops
from forerun.plan.batch import Capacity
from forerun.plan.ops import LOGITS, Op, Plan, Tensor


class Instruction(NamedTuple):
    op: Op | None  # None for the opening scans and the closing softmax
    launches: list[KernelLaunch]


def _span_read(x: Tensor, op: Op | None) -> int:
    """How x is staged for this op, or 0 if it is no matmul of x's rows."""
    if isinstance(op, Product) and op.x is x and heads_of(op) == 1:
        return span_of(op.matrices()[0].form)
    return 0


def _head_norms(plan: Plan) -> dict[Tensor, ops.Norm]:
    """The norms of q's and k's heads that come just before their rope, which then does them."""
    reads = count_reads(plan)
    found: dict[Tensor, ops.Norm] = {}
    for q, k, rope in zip(plan.ops, plan.ops[1:], plan.ops[2:], strict=False):
        if isinstance(q, ops.Norm) and isinstance(k, ops.Norm) and isinstance(rope, ops.RopeCache):
            wanted = plan.cache.paged[rope.cache.group].head_size, 1, q.eps, 1
            alike = all((x.gain.columns, x.groups, x.eps, reads[x.out]) == wanted for x in (q, k))
            if alike and (q.out, k.out) == (rope.q, rope.k):
                found |= {q.out: q, k.out: k}
    return found


class CudaProgram:
    """All the memory that a plan's launches name is taken here, and none while they run."""

    def __init__(self, plan: Plan, capacity: Capacity, weights: DeviceWeights, cache: DeviceCache) -> None:
        gpu = self.gpu = cache.gpu
        self._weights = weights
        step = self.step = Step(cache, plan, capacity.rows)
        norms = [each.norm for each in fuse(plan) if isinstance(each, Fused) and each.norm]
        # Staging does these, if they are of whole rows.
        self._fused = {x.out: x for x in norms if x.gain.columns == x.out.width and x.groups == 1}
        self._fused |= _head_norms(plan)
        self.ops = [op for op in plan.ops if op.out not in self._fused]
        reads = [[self._fused[x].x if x in self._fused else x for x in op.inputs()] for op in self.ops]
        steps = [(own, [op.out]) for own, op in zip(reads, self.ops, strict=True)]
        places, shapes = assign_buffers(steps, plan.outputs.values())
        buffers = [gpu.zeros(step.room * shape.width) for shape in shapes]
        self.buffer = {tensor: buffers[place] for tensor, place in places.items()}

        self._products, self.attention = Products(gpu, weights, plan, step.room), PagedAttention(step)
        layers, indexers = plan.ops_of(ops.Recurrent), plan.ops_of(ops.Indexer)
        self.recurrences = {
            group: Recurrence(cache, group, step.room, [op for op in layers if op.group == group])
            for group in sorted({op.group for op in layers})
        }
        self.sparse = SparseAttention(step, indexers) if indexers else None
        logits, k = plan.outputs.get(LOGITS), min(capacity.top_k, plan.vocabulary)
        self.ranking = Ranking(gpu, self.buffer[logits], capacity.rows, logits.width, k) if logits else None
        self._unsigned = {
            op.out.width: gpu.upload(np.ones(op.out.width, np.float32))
            for op in plan.ops_of(ops.Hadamard)
            if not op.signs
        }

    @property
    def version(self) -> tuple[object, ...]:
        """It changes with the schedule, and when something has moved whose address a launch holds."""
        step, attention = self.step, self.attention
        growing = *step.visits, *step.moves, step.stand_ins
        moved = [x.version for x in step.cache.groups], [x.moves for x in growing]
        grown = [x.version for x in self.recurrences.values()], self.sparse and self.sparse.version
        return *moved, *grown, attention.heads_outermost, attention.switches

    def written(self, x: Tensor) -> torch.Tensor:
        """The step's rows of a tensor, end to end."""
        return self.buffer[x][: (self.step.selected if x.selected else self.step.rows) * x.width]

    def opening(self, bucket: Bucket) -> list[Instruction]:
        return [Instruction(None, self.attention.opening(bucket))]

    def lowered(self, run: Sequence[Op], bucket: Bucket, counts: torch.Tensor) -> list[Instruction]:
        """Ops that run one after another, on the rows that `counts` gives them."""
        self._products.forget()
        together: list[list[Op]] = []
        for op in (op for op in run if bucket.selected or not op.out.selected):
            if together and self._joins(together[-1], op):
                together[-1].append(op)
            else:
                together.append([op])
        following = [*(own[0] for own in together), None][1:]
        return [
            Instruction(own[0], self._launches(own, bucket, counts, _span_read(own[0].out, after)))
            for own, after in zip(together, following, strict=True)
        ]

    def closing(self, bucket: Bucket, counts: torch.Tensor) -> list[Instruction]:
        if not (self.ranking and bucket.selected):
            return []
        return [Instruction(None, self.ranking.launches(bucket.selected, counts[Count.SELECTED :]))]

    def _joins(self, others: list[Op], op: Op) -> bool:
        """Matmuls of one input, such as those for q, k and v, share a launch."""
        first, matrix = others[0], self._weights.matrix
        return (
            isinstance(first, ops.Matmul)
            and isinstance(op, ops.Matmul)
            and all(
                (x.x, x.heads, x.residual, x.out.selected) == (op.x, 1, None, op.out.selected)
                for x in (first, op)
            )
            and (first.bias is None) == (op.bias is None)
            and self._products.alike(matrix(first.weight), matrix(op.weight))
            and all(self.buffer[x.out] is not self.buffer[op.out] for x in others)
        )

    def _launches(
        self, together: list[Op], bucket: Bucket, counts: torch.Tensor, span: int
    ) -> list[KernelLaunch]:
        """A `span` is that of a matmul which reads the result next. Some kernels stage it themselves."""
        op = together[0]
        size = bucket.selected if op.out.selected else bucket.rows
        count = counts[Count.SELECTED :] if op.out.selected else counts
        if isinstance(op, Product):
            return self._product(op, together[1:], size, count, span)
        out, width, x = self.buffer[op.out], op.out.width, [self._unnormed(x) for x in op.inputs()]
        step, tiles, vector = self.step, self.gpu.tiles, self._weights.vector

        def on_rows(
            kernel: Any, *arguments: Any, runs: int = 1, warps: int = 4, **constants: int
        ) -> list[KernelLaunch]:
            """A kernel that takes each of a row's `runs` as a row."""
            grid = (divide_up(size * runs, tiles.rows),)
            return [KernelLaunch(kernel, grid, arguments, {"ROWS": tiles.rows, **constants}, warps)]

        def place(
            target: torch.Tensor, source: torch.Tensor, columns: int, stride: int, runs: int = 1
        ) -> KernelLaunch:
            picked = step.field("selected") if isinstance(op, ops.Select) else None
            grid = divide_up(size * runs, tiles.rows), divide_up(columns, tiles.columns)
            arguments = (target, source, picked, count, runs, columns, width // runs, stride)
            return KernelLaunch(rows.place, grid, arguments, {"ROWS": tiles.rows, "WIDE": tiles.columns})

        own: tuple[Any, ...]
        match op:
            case ops.Embed():
                table = self._weights.matrix(op.table)
                own = (
                    out,
                    step.field(("tokens", op.stand_in_token)),
                    count,
                    float(op.scale),
                    table.data,
                    table.levels,
                    table.groups,
                )
                grid = (divide_up(size, tiles.rows), divide_up(table.records, 4))
                return [
                    KernelLaunch(embed, grid, own, {"FORM": table.packing, "ROWS": tiles.rows, "WARPS": 4})
                ]
            case ops.StandIn():
                given = step.stand_ins.device[op.part * width :], step.field("stand-ins")
                picked = step.field("selected") if op.out.selected else None
                own = (out, x[0], *given, picked, count, width, step.stand_in_width, int(op.part > 0))
                grid = (divide_up(size, tiles.rows), divide_up(width, tiles.columns))
                return [KernelLaunch(rows.stand_in, grid, own, {"ROWS": tiles.rows, "WIDE": tiles.columns})]
            case ops.Input():
                return [place(out, step.inputs[op.name].device, width, width)]
            case ops.Select():
                return [place(out, x[0], width, width)]
            case ops.Concat():
                widths = [part.width // op.heads for part in op.parts]
                parts = zip(x, widths, accumulate(widths), strict=True)
                return [place(out[end - n :], part, n, n, op.heads) for part, n, end in parts]
            case ops.Slice():
                return [place(out, x[0][op.start :], op.stop - op.start, op.x.width // op.heads, op.heads)]
            case ops.Norm():
                run, plain = op.gain.columns // op.groups, PLAIN.value
                return [self._products.stage(x[0], run, op, plain, size, count, out, width // run)]
            case ops.LayerNorm():
                run, runs = op.gain.columns, width // op.gain.columns
                gain, bias = vector(op.gain), op.bias and vector(op.bias)
                own = (out, x[0], gain, bias, count, runs, run, float(op.eps))
                return on_rows(rows.layer_norm, *own, runs=runs, warps=8, WIDE=power_of_two(run))
            case ops.Elementwise():
                others = (other and self.buffer[other] for other in (op.times, op.plus))
                function = FINISHES.index(op.function.value)
                own = (out, x[0], *others, count, width, width // op.x.width, function, float(op.constant))
                wide = tiles.rows * tiles.columns
                return [KernelLaunch(rows.elementwise, (divide_up(size * width, wide),), own, {"WIDE": wide})]
            case ops.Hadamard():
                signs, runs = vector(op.signs) if op.signs else self._unsigned[width], width // op.block
                own = (out, x[0], signs, count, runs, int(op.inverse))
                return on_rows(rows.hadamard, *own, runs=runs, LEVELS=op.block.bit_length() - 1)
            case ops.Route():
                vectors, experts = (each and vector(each) for each in (op.bias, op.factors)), op.scores.width
                own = (
                    out,
                    x[0],
                    *vectors,
                    count,
                    experts,
                    op.active,
                    int(op.renormalized),
                    op.groups,
                    op.kept,
                )
                return on_rows(route, *own, warps=1, SIGMOID=op.sigmoid, WIDE=power_of_two(experts))
            case ops.Experts():
                return self._products.mixture(op, MatmulInput(op.x, x[0], size, count), out, x[1])
            case ops.RopeCache():
                norms = [self._fused[x] for x in op.inputs() if x in self._fused]
                gains, eps = [vector(norm.gain) for norm in norms], norms[0].eps if norms else 0.0
                return [self.attention.write(op, [out, *x], size, count, gains, eps)]
            case ops.Indexer():
                assert self.sparse is not None
                return self.sparse.pick(op, out, x[0], size, count)
            case ops.Attention() if op.picks:
                assert self.sparse is not None
                return [self.sparse.attend(op, [out, *x], size, count)]
            case ops.Attention():
                span = span if span and self.attention.can_stage(op, span) else 0
                staged = self._products.staging_area(op.out, span) if span else None
                sinks = vector(op.sinks) if op.sinks else None
                return self.attention.attend(op, out, x[0], sinks, bucket, counts, staged, span)
            case ops.Recurrent():
                held: dict[object, torch.Tensor] = {each: vector(each) for each in op.weights()}
                held.update(zip(op.inputs(), x, strict=True))
                return self.recurrences[op.group].launches(op, out, held, bucket, counts)
        raise NotImplementedError(f"the CUDA backend lacks {type(op).__name__}")

    def _unnormed(self, x: Tensor) -> torch.Tensor:
        """The buffer of x, or of its norm's input if the reader does that norm."""
        return self.buffer[self._fused[x].x if x in self._fused else x]

    def _product(
        self, op: Product, joined: list[Op], size: int, count: torch.Tensor, span: int
    ) -> list[KernelLaunch]:
        products, weights = self._products, self._weights
        x = MatmulInput(op.x, self._unnormed(op.x), size, count, self._fused.get(op.x), heads_of(op))
        if isinstance(op, ops.GatedMatmul):
            matrices = [weights.matrix(op.gate), weights.matrix(op.up)]
            return products.gated(
                x, self.buffer[op.out], matrices, op.function, (op.out, span, 1) if span else None
            )
        every = [each for each in (op, *joined) if isinstance(each, ops.Matmul)]
        outs, matrices = (
            [self.buffer[each.out] for each in every],
            [weights.matrix(each.weight) for each in every],
        )
        how, other = ("add", self.buffer[op.residual]) if op.residual else ("store", None)
        return products.multiply(
            x, outs, matrices, how, other, biases=[weights.vector(each.bias) for each in every if each.bias]
        )
