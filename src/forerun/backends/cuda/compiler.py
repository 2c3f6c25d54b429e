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
from forerun.backends.cuda.products import Products, staging
from forerun.backends.cuda.ranking import Ranking
from forerun.backends.cuda.recurrence import Recurrence
from forerun.backends.cuda.sparse import SparseAttention
from forerun.backends.cuda.step import Bucket, Count, Step
from forerun.backends.cuda.weights import DeviceWeights
from forerun.backends.fusion import Fused, Product, fuse, heads_of
from forerun.plan import ops
from forerun.plan.batch import Capacity
from forerun.plan.ops import LOGITS, Op, Plan, Tensor
from forerun.plan.weights import Weight


class Instruction(NamedTuple):
    op: Op | None  # None for the opening scans and the closing softmax
    launches: list[KernelLaunch]


class CudaProgram:
    """All the memory that a plan's launches name is taken here, and none while they run."""

    def __init__(self, plan: Plan, capacity: Capacity, weights: DeviceWeights, cache: DeviceCache) -> None:
        gpu = self.gpu = cache.gpu
        self._weights = weights
        step = self.step = Step(cache, plan, capacity.rows)
        norms = [each.norm for each in fuse(plan) if isinstance(each, Fused) and each.norm]
        # Staging does these, if they are of whole rows.
        self._fused = {x.out: x for x in norms if x.gain.columns == x.out.width and x.groups == 1}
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
        self._staged: tuple[Tensor, int, int] | None = None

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
        self._staged = None
        together: list[list[Op]] = []
        for op in (op for op in run if bucket.selected or not op.out.selected):
            if together and self._joins(together[-1], op):
                together[-1].append(op)
            else:
                together.append([op])
        return [Instruction(own[0], self._launches(own, bucket, counts)) for own in together]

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

    def _launches(self, together: list[Op], bucket: Bucket, counts: torch.Tensor) -> list[KernelLaunch]:
        op = together[0]
        size = bucket.selected if op.out.selected else bucket.rows
        count = counts[Count.SELECTED :] if op.out.selected else counts
        if isinstance(op, Product):
            return self._product(op, together[1:], size, count)
        out, width, x = self.buffer[op.out], op.out.width, [self.buffer[x] for x in op.inputs()]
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
                run, plain = op.gain.columns // op.groups, rows.PLAIN.value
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
                self._staged = None
                return self._products.mixture(op, [out, *x], size, count)
            case ops.RopeCache():
                return [self.attention.write(op, [out, *x], size, count)]
            case ops.Indexer():
                assert self.sparse is not None
                return self.sparse.pick(op, out, x[0], size, count)
            case ops.Attention() if op.picks:
                assert self.sparse is not None
                return [self.sparse.attend(op, [out, *x], size, count)]
            case ops.Attention():
                return self.attention.attend(
                    op, out, x[0], vector(op.sinks) if op.sinks else None, bucket, counts
                )
            case ops.Recurrent():
                held: dict[object, torch.Tensor] = {each: vector(each) for each in op.weights()}
                held.update(zip(op.inputs(), x, strict=True))
                return self.recurrences[op.group].launches(op, out, held, bucket, counts)
        raise NotImplementedError(f"the CUDA backend lacks {type(op).__name__}")

    def _product(self, op: Product, joined: list[Op], size: int, count: torch.Tensor) -> list[KernelLaunch]:
        products, weights, norm, heads = self._products, self._weights, self._fused.get(op.x), heads_of(op)
        x, out, launches = self.buffer[norm.x if norm else op.x], self.buffer[op.out], []

        def multiply(outs: list[torch.Tensor], own: list[Weight], *finish: Any, **more: Any) -> None:
            if self._staged != (wanted := (op.x, staging(own[0].form), heads)):
                self._staged = wanted
                launches.append(products.stage(x, own[0].columns, norm, wanted[1], size, count, runs=heads))
            matrices = [weights.matrix(weight) for weight in own]
            launches.append(products.multiply(outs, matrices, size, count, *finish, heads=heads, **more))

        if isinstance(op, ops.Matmul):
            every = [each for each in (op, *joined) if isinstance(each, ops.Matmul)]
            biases = [weights.vector(each.bias) for each in every if each.bias]
            finish = ("add", self.buffer[op.residual]) if op.residual else ()
            multiply(
                [self.buffer[each.out] for each in every],
                [each.weight for each in every],
                *finish,
                biases=biases,
            )
        elif op.gate.form is op.up.form:
            multiply([out], [op.gate, op.up], op.function.value)
        else:
            multiply([out], [op.gate])
            multiply([out], [op.up], op.function.value, out)
        return launches
