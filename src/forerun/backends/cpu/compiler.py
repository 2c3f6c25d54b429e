"""Turns a plan's ops into native instructions: fuses what it can, and reuses buffers."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun._native import Finish
from forerun.backends.buffers import assign_buffers
from forerun.options import MAX_GUESSES
from forerun.plan import mesh_ops, ops
from forerun.plan.batch import Capacity
from forerun.plan.ops import Op, Plan, Tensor
from forerun.plan.weights import Weight

_Product = ops.Matmul | ops.GatedMatmul


@dataclass
class _Fused:
    """Matmuls in a row that read one input, with the norm that made it if nothing else reads that."""

    norm: ops.Norm | None
    products: list[_Product]

    @property
    def x(self) -> Tensor:
        return self.norm.x if self.norm else self.products[0].x

    def inputs(self) -> list[Tensor]:
        return [self.x, *(op.residual for op in self.products if isinstance(op, ops.Matmul) and op.residual)]


def compile_plan(
    plan: Plan, program: _native.Program, matrix: Mapping[Weight, int]
) -> tuple[dict[Tensor, int], list[Op]]:
    """Returns each tensor's buffer, and the op that each instruction stands for."""
    instructions = _fuse(plan)
    buffer, shapes = _assign_buffers(instructions, plan)
    for shape in shapes:
        program.add_buffer(shape.width, shape.selected)
    origins: list[Op] = []

    @cache
    def rope(turn: ops.Rope) -> int:
        return program.add_rope(turn.frequencies.tolist(), turn.scale)

    def parts(op: _Product) -> list[tuple[Weight, int, Finish, int]]:
        out = buffer[op.out]
        if isinstance(op, ops.GatedMatmul):
            return [(op.gate, out, Finish.STORE, out), (op.up, out, Finish[op.function.name], out)]
        if op.bias:
            return [(op.weight, out, Finish.ADD, program.add_constant(op.bias.floats(), op.out.selected))]
        return [(op.weight, out, Finish.ADD if op.residual else Finish.STORE, buffer[op.residual or op.out])]

    for op in instructions:
        if isinstance(op, _Fused):
            norm = _norm(op.norm) if op.norm else None
            every = [part for product in op.products for part in parts(product)]
            for _, alike in groupby(every, key=lambda part: part[0].form):
                program.matmul(buffer[op.x], norm, [(out, matrix[w], how, y) for w, out, how, y in alike])
                origins.append(op.products[0])
        elif isinstance(op, mesh_ops.Guard):
            program.guard(_native.When[op.when.name])
        elif isinstance(op, ops.RopeCache):
            program.rope_cache(
                buffer[op.out], buffer[op.q], buffer[op.k], buffer[op.v], op.layer, rope(op.rope)
            )
            origins.append(op)
        else:
            _append(op, program, buffer.get(op.out, -1), [buffer[x] for x in op.inputs()], matrix)
            origins.append(op)
    return buffer, origins


def _append(op: Op, program: _native.Program, out: int, x: list[int], matrix: Mapping[Weight, int]) -> None:
    """`x` holds the buffers of the op's inputs, in the order of its fields."""
    match op:
        case ops.Embed():
            program.embed(out, matrix[op.table], op.scale)
        case ops.Hidden():
            program.hidden(out)
        case ops.Norm():
            program.norm(out, x[0], _norm(op))
        case ops.Experts():
            experts = [[matrix[w] for w in own] for own in zip(op.gates, op.ups, op.downs, strict=True)]
            program.experts(out, x[0], x[1], x[2], experts, op.active, op.renormalized)
        case ops.Add():
            program.combine(out, Finish.ADD, x[0], x[1])
        case ops.Gated():
            program.combine(out, Finish[op.function.name], x[1], x[0])
        case ops.Join():
            program.join(out, x)
        case ops.Hadamard():
            program.hadamard(out, x[0], op.block, op.signs.floats().tolist() if op.signs else [], op.inverse)
        case ops.Attention():
            program.attention(out, x[0], op.layer, op.scale, op.window, op.sinks)
        case ops.Choose():
            program.choose(out, x[0], x[1], op.tolerance, op.layer)
        case ops.DeltaNet():
            program.delta_net(
                out, x[0], x[1], x[2], op.layer, op.taps.floats(), op.rates.floats(), op.bias.floats()
            )
        case ops.Select():
            program.select(out, x[0])
        case mesh_ops.Handshake():
            program.handshake()
        case mesh_ops.Share():
            program.share(x)
        case mesh_ops.Send():
            program.send(x[0])
        case _:
            raise NotImplementedError(f"the CPU backend lacks {type(op).__name__}")


def activation_bytes(plan: Plan, capacity: Capacity) -> int:
    """The most that a full batch touches: the buffers, and what ops hold beside them."""
    _, shapes = _assign_buffers(_fuse(plan), plan)
    staged = max((weight.columns for weight in plan.matrices), default=0)
    mixtures = [op for op in plan.ops if isinstance(op, ops.Experts)]
    chosen = max((3 * op.active * max(op.gates[0].shape) for op in mixtures), default=0)
    state = plan.cache.state
    logged = state.channels * (capacity.rows + state.layers * MAX_GUESSES) if state else 0
    return 4 * (capacity.rows * (sum(shape.width for shape in shapes) + staged + chosen) + logged)


def _norm(op: ops.Norm) -> tuple[NDArray[np.float32], float]:
    return op.gain.floats(), op.eps


def _fuse(plan: Plan) -> list[Op | _Fused]:
    reads: dict[Tensor, int] = defaultdict(int, {x: 1 for x in (plan.logits, plan.exposed) if x})
    for op in plan.ops:
        for tensor in op.inputs():
            reads[tensor] += 1

    instructions: list[Op | _Fused] = []
    for x, run in groupby(plan.ops, key=lambda op: op.x if isinstance(op, _Product) else None):
        members = list(run)
        products = [op for op in members if isinstance(op, _Product)]
        if x is None:
            instructions += members
        elif any(op.out in other.inputs() for op in products for other in products):
            instructions += [_Fused(None, [op]) for op in products]
        elif isinstance(last := instructions[-1], ops.Norm) and last.out is x and reads[x] == len(products):
            instructions[-1] = _Fused(last, products)
        else:
            instructions.append(_Fused(None, products))
    return instructions


def _assign_buffers(instructions: list[Op | _Fused], plan: Plan) -> tuple[dict[Tensor, int], list[Tensor]]:
    steps = [
        (each.inputs(), [op.out for op in each.products] if isinstance(each, _Fused) else [each.out])
        for each in instructions
    ]
    return assign_buffers(steps, (plan.logits, plan.exposed))
