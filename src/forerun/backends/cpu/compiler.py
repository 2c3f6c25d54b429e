"""Turns a plan's ops into native instructions: fuses what it can, and reuses buffers."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun._native import Finish
from forerun.plan import ops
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


def compile_plan(plan: Plan, program: _native.Program) -> tuple[dict[Weight, int], int]:
    """Returns the matrices, still to be packed, and the buffer of the logits."""
    instructions = _fuse(plan)
    buffer, shapes = _assign_buffers(instructions, plan.logits)
    for shape in shapes:
        program.add_buffer(shape.width, shape.selected)
    # In the order of use, so that prefetching past one matrix reaches the next.
    tables = [op.table for op in plan.ops if isinstance(op, ops.Embed)]
    matrix = {
        weight: program.add_matrix(_native.Form[weight.form.name], weight.rows, weight.columns)
        for weight in dict.fromkeys(plan.matrices + tables)
    }

    def parts(op: _Product) -> list[tuple[Weight, int, Finish, int]]:
        out = buffer[op.out]
        if isinstance(op, ops.GatedMatmul):
            return [(op.gate, out, Finish.STORE, out), (op.up, out, Finish.GATE, out)]
        return [(op.weight, out, Finish.ADD if op.residual else Finish.STORE, buffer[op.residual or op.out])]

    for op in instructions:
        match op:
            case _Fused():
                norm = _norm(op.norm) if op.norm else None
                every = [part for product in op.products for part in parts(product)]
                for _, alike in groupby(every, key=lambda part: part[0].form):
                    program.matmul(
                        buffer[op.x], norm, [(out, matrix[w], how, other) for w, out, how, other in alike]
                    )
            case ops.Embed():
                program.embed(buffer[op.out], matrix[op.table])
            case ops.Norm():
                program.norm(buffer[op.out], buffer[op.x], _norm(op))
            case ops.RopeCache():
                program.rope_cache(buffer[op.out], buffer[op.q], buffer[op.k], buffer[op.v], op.layer)
            case ops.Attention():
                program.attention(buffer[op.out], buffer[op.q], op.layer, op.scale, op.window)
            case ops.Select():
                program.select(buffer[op.out], buffer[op.x])
            case _:
                raise NotImplementedError(f"the CPU backend lacks {type(op).__name__}")
    return matrix, buffer[plan.logits]


def activation_bytes(plan: Plan, capacity: Capacity) -> int:
    """The most that a full batch touches: the buffers, and a staged copy of the widest input."""
    _, shapes = _assign_buffers(_fuse(plan), plan.logits)
    staged = max((weight.columns for weight in plan.matrices), default=0)
    return 4 * capacity.rows * (sum(shape.width for shape in shapes) + staged)


def _norm(op: ops.Norm) -> tuple[NDArray[np.float32], float]:
    return op.gain.floats(), op.eps


def _fuse(plan: Plan) -> list[Op | _Fused]:
    reads: dict[Tensor, int] = defaultdict(int, {plan.logits: 1})
    for op in plan.ops:
        for tensor in op.inputs().values():
            reads[tensor] += 1

    instructions: list[Op | _Fused] = []
    for x, run in groupby(plan.ops, key=lambda op: op.x if isinstance(op, _Product) else None):
        members = list(run)
        products = [op for op in members if isinstance(op, _Product)]
        if x is None:
            instructions += members
        elif any(op.out in other.inputs().values() for op in products for other in products):
            instructions += [_Fused(None, [op]) for op in products]
        elif isinstance(last := instructions[-1], ops.Norm) and last.out is x and reads[x] == len(products):
            instructions[-1] = _Fused(last, products)
        else:
            instructions.append(_Fused(None, products))
    return instructions


def _assign_buffers(instructions: list[Op | _Fused], kept: Tensor) -> tuple[dict[Tensor, int], list[Tensor]]:
    """Each tensor's buffer, and each buffer's shape. A buffer is used again once its last reader has run."""

    def members(instruction: Op | _Fused) -> list[Op]:
        return list(instruction.products) if isinstance(instruction, _Fused) else [instruction]

    last_read = {}
    for i, instruction in enumerate(instructions):
        for op in members(instruction):
            inputs = op.inputs() | ({"x": instruction.x} if isinstance(instruction, _Fused) else {})
            last_read.update(dict.fromkeys(inputs.values(), i))
    ending = defaultdict(list)
    for tensor, i in last_read.items():
        if tensor is not kept:
            ending[i].append(tensor)

    buffer: dict[Tensor, int] = {}
    shapes: list[Tensor] = []
    free: dict[tuple[int, bool], list[int]] = defaultdict(list)
    for i, instruction in enumerate(instructions):
        for out in (op.out for op in members(instruction)):
            if not free[out.width, out.selected]:
                free[out.width, out.selected].append(len(shapes))
                shapes.append(out)
            buffer[out] = free[out.width, out.selected].pop()
        for tensor in ending[i]:
            free[tensor.width, tensor.selected].append(buffer[tensor])
    return buffer, shapes
