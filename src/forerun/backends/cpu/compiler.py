"""Turns a plan's ops into a native program's instructions, and the buffers that they work in."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from forerun import _native
from forerun._native import Finish
from forerun.backends.buffers import assign_buffers
from forerun.backends.cpu.head_norms import Instruction, NormedRope, fuse_head_norms
from forerun.backends.cpu.mesh import lower_mesh_op
from forerun.backends.fusion import Fused, fuse, heads_of, parts_of
from forerun.options import MAX_GUESSES
from forerun.plan import ops
from forerun.plan.batch import Capacity
from forerun.plan.blocks import Floats
from forerun.plan.mesh_ops import MeshOp
from forerun.plan.ops import Op, Plan, Tensor
from forerun.plan.weights import Weight


class CpuCompiler:
    def __init__(self, plan: Plan, program: _native.Program, matrix: Mapping[Weight, int]) -> None:
        self._program, self._matrix = program, matrix
        self._ropes: dict[ops.Rope | None, int] = {}
        self.origins: list[Op] = []  # by instruction: the op that it stands for, or the first of those fused
        instructions = _instructions(plan)
        self.buffer, shapes = _buffers_of(instructions, plan)
        for shape in shapes:
            program.add_buffer(shape.width, shape.selected)
        for each in instructions:
            if isinstance(each, Fused):
                origin: Op = each.products[0]
                self._multiply(each)
            elif isinstance(each, NormedRope):
                origin = each.rope
                self._turn(each)
            else:
                origin = each
                self._lower(each, self.buffer.get(each.out, -1), [self.buffer[x] for x in each.inputs()])
            self.origins += [origin] * (program.size - len(self.origins))

    @cached_property
    def mesh(self) -> _native.MeshOps:
        return _native.MeshOps(self._program)

    def _lower(self, op: Op, out: int, x: list[int]) -> None:
        """`x` holds the buffers of the op's inputs, in the order of its fields."""
        program, matrix = self._program, self._matrix
        match op:
            case ops.Embed():
                program.embed(out, matrix[op.table], op.scale, op.stand_in_token)
            case ops.StandIn():
                program.stand_in(out, x[0], op.part)
            case ops.Input():
                program.input(out)
            case ops.Select():
                program.select(out, x[0])
            case ops.Norm():
                program.norm(out, x[0], _norm(op))
            case ops.LayerNorm():
                gain = op.gain.floats()
                program.layer_norm(out, x[0], (gain, op.eps, 1), op.bias.floats() if op.bias else 0 * gain)
            case ops.Elementwise():
                times, plus = (self.buffer[other] if other else None for other in (op.times, op.plus))
                program.elementwise(out, x[0], Finish[op.function.name], op.constant, times, plus)
            case ops.Concat():
                sizes = [(self.buffer[part], part.width // op.heads) for part in op.parts]
                program.concat(out, [(part, i * n, n) for i in range(op.heads) for part, n in sizes])
            case ops.Slice():
                starts = range(op.start, op.x.width, op.x.width // op.heads)
                program.concat(out, [(x[0], start, op.stop - op.start) for start in starts])
            case ops.Hadamard():
                signs = op.signs.floats().tolist() if op.signs else []
                program.hadamard(out, x[0], op.block, signs, op.inverse)
            case ops.Route():
                picking = op.sigmoid, _values(op.bias), op.groups, op.kept
                program.route(out, x[0], op.renormalized, _values(op.factors), *picking)
            case ops.Experts():
                stacks = [[matrix[weight] for weight in stack] for stack in op.stacks]
                program.experts(out, x[0], x[1], stacks, [*map(_values, op.biases)], Finish[op.function.name])
            case ops.Indexer():
                program.indexer(out, x[0], op.cache, op.block)
            case ops.Attention() if op.picks:
                program.sparse_attention(out, x[0], x[1], op.cache, op.scale, op.block)
            case ops.Attention():
                mask = op.mask.window, op.mask.prefix, op.mask.spans, op.mask.symmetric
                program.attention(out, x[0], op.cache, op.scale, mask, _values(op.sinks))
            case ops.Recurrent():
                rule = _native.Rule[type(op).__name__]
                program.recurrent(out, x, rule, op.layer, [*map(_values, op.weights())], op.group)
            case MeshOp():
                lower_mesh_op(op, self.mesh, out, x)
            case _:
                raise NotImplementedError(f"the CPU backend lacks {type(op).__name__}")

    def _multiply(self, fused: Fused) -> None:
        parts = [
            (self.buffer[op.out], self._matrix[weight], Finish[how.upper()], self._operand(other, op.out))
            for op in fused.products
            for weight, how, other in parts_of(op)
        ]
        norm = _norm(fused.norm) if fused.norm else None
        self._program.matmul(self.buffer[fused.x], norm, parts, heads_of(fused.products[0]))

    def _turn(self, fused: NormedRope) -> None:
        q, *written = (self.buffer[x] for x in fused.inputs())
        rope, norms = self._rope(fused.rope.rope), (_norm(x) if x else None for x in (fused.q, fused.k))
        self._program.rope_cache(self.buffer[fused.out], q, written, fused.rope.cache, rope, *norms)

    def _operand(self, x: Tensor | Weight, out: Tensor) -> int:
        """The buffer of a tensor, or of a bias that is added to `out`."""
        if isinstance(x, Weight):
            return self._program.add_constant(x.floats(), out.selected)
        return self.buffer[x]

    def _rope(self, rope: ops.Rope | None) -> int:
        if rope not in self._ropes:
            turn = rope or ops.Rope(np.empty(0))
            numbers = turn.frequencies.tolist(), turn.scale, turn.growth, turn.period, turn.axes
            self._ropes[rope] = self._program.add_rope(*numbers)
        return self._ropes[rope]


def _norm(op: ops.Norm) -> tuple[Floats, float, int]:
    return op.gain.floats(), op.eps, op.groups


def _values(vector: Weight | None) -> Floats:
    return vector.floats() if vector else np.empty(0, np.float32)


def activation_bytes(plan: Plan, capacity: Capacity, *others: Plan) -> int:
    """The most that a full batch touches: the buffers, and what ops hold beside them.

    `others` run on the same threads, which have one scratch for all experts.
    """
    mixtures = [op for each in (plan, *others) for op in each.ops_of(ops.Experts)]
    chosen = max((3 * op.active * max(op.ups[0].shape) for op in mixtures), default=0)
    return 4 * (capacity.rows * chosen + sum(_own_floats(each, capacity.rows) for each in (plan, *others)))


def _own_floats(plan: Plan, rows: int) -> int:
    _, shapes = _buffers_of(_instructions(plan), plan)
    staged = max((weight.columns for weight in plan.matrices), default=0)
    logged = sum(x.channels * (rows + x.layers * MAX_GUESSES) for x in plan.cache.states)
    return rows * (sum(shape.width for shape in shapes) + staged) + logged


def _instructions(plan: Plan) -> list[Instruction]:
    return fuse_head_norms(fuse(plan), plan)


def _buffers_of(instructions: list[Instruction], plan: Plan) -> tuple[dict[Tensor, int], list[Tensor]]:
    steps = [
        (each.inputs(), [op.out for op in each.products] if isinstance(each, Fused) else [each.out])
        for each in instructions
    ]
    return assign_buffers(steps, plan.outputs.values())
