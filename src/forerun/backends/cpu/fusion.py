"""Which of a plan's ops run as one instruction, and the memory that the instructions work in."""

from collections import Counter
from dataclasses import dataclass
from itertools import groupby

from forerun.backends.buffers import assign_buffers
from forerun.options import MAX_GUESSES
from forerun.plan import ops
from forerun.plan.batch import Capacity
from forerun.plan.ops import Op, Plan, Tensor

Product = ops.Matmul | ops.GatedMatmul


@dataclass
class Fused:
    """Matmuls in a row that read one input, with the norm that made it if nothing else reads that."""

    norm: ops.Norm | None
    products: list[Product]

    @property
    def x(self) -> Tensor:
        return self.norm.x if self.norm else self.products[0].x

    def inputs(self) -> list[Tensor]:
        return [self.x, *(op.residual for op in self.products if isinstance(op, ops.Matmul) and op.residual)]


def activation_bytes(plan: Plan, capacity: Capacity) -> int:
    """The most that a full batch touches: the buffers, and what ops hold beside them."""
    _, shapes = buffers_of(fuse(plan), plan)
    staged = max((weight.columns for weight in plan.matrices), default=0)
    chosen = max((3 * op.active * max(op.gates[0].shape) for op in plan.ops_of(ops.Experts)), default=0)
    state = plan.cache.state
    logged = state.channels * (capacity.rows + state.layers * MAX_GUESSES) if state else 0
    return 4 * (capacity.rows * (sum(shape.width for shape in shapes) + staged + chosen) + logged)


def fuse(plan: Plan) -> list[Op | Fused]:
    reads = Counter([*plan.outputs.values(), *(x for op in plan.ops for x in op.inputs())])
    instructions: list[Op | Fused] = []
    for x, run in groupby(plan.ops, key=lambda op: op.x if isinstance(op, Product) else None):
        members = list(run)
        products = [op for op in members if isinstance(op, Product)]
        if x is None:
            instructions += members
        elif any(op.out in other.inputs() for op in products for other in products):
            instructions += [Fused(None, [op]) for op in products]
        elif isinstance(last := instructions[-1], ops.Norm) and last.out is x and reads[x] == len(products):
            instructions[-1] = Fused(last, products)
        else:
            instructions.append(Fused(None, products))
    return instructions


def buffers_of(instructions: list[Op | Fused], plan: Plan) -> tuple[dict[Tensor, int], list[Tensor]]:
    steps = [
        (each.inputs(), [op.out for op in each.products] if isinstance(each, Fused) else [each.out])
        for each in instructions
    ]
    return assign_buffers(steps, plan.outputs.values())
