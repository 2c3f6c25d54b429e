"""Which of a plan's ops run as one instruction."""

from collections import Counter
from dataclasses import dataclass
from itertools import groupby

from forerun.plan import ops
from forerun.plan.ops import Op, Plan, Tensor
from forerun.plan.weights import Weight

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


def count_reads(plan: Plan) -> Counter[Tensor]:
    """By ops, and by the caller. Only a tensor that nothing else reads can be fused away."""
    return Counter([*plan.outputs.values(), *(x for op in plan.ops for x in op.inputs())])


def fuse(plan: Plan) -> list[Op | Fused]:
    reads = count_reads(plan)
    instructions: list[Op | Fused] = []
    for x, run in groupby(plan.ops, key=_shared_input):
        members = list(run)
        products = [op for op in members if isinstance(op, Product)]
        if x is None:
            instructions += [Fused(None, [op]) if isinstance(op, Product) else op for op in members]
        elif any(op.out in other.inputs() for op in products for other in products):
            instructions += [Fused(None, [op]) for op in products]
        elif isinstance(last := instructions[-1], ops.Norm) and last.out is x and reads[x] == len(products):
            instructions[-1] = Fused(last, products)
        else:
            instructions.append(Fused(None, products))
    return instructions


def _shared_input(op: Op) -> Tensor | None:
    return op.x if isinstance(op, Product) and heads_of(op) == 1 else None


def heads_of(op: Product) -> int:
    return op.heads if isinstance(op, ops.Matmul) else 1


def parts_of(op: Product) -> list[tuple[Weight, str, Tensor | Weight]]:
    """Each matrix, what becomes of its product, and the tensor or the bias that this reads."""
    if isinstance(op, ops.GatedMatmul):
        return [(op.gate, "store", op.out), (op.up, op.function.value, op.out)]
    added = op.bias or op.residual
    return [(op.weight, "add", added) if added else (op.weight, "store", op.out)]
