"""Folds the norms of each head's query and key into the instruction that turns them."""

from dataclasses import dataclass
from itertools import takewhile

from forerun.backends.fusion import Fused, count_reads
from forerun.plan.ops import Norm, Op, Plan, RopeCache, Tensor


@dataclass(frozen=True)
class NormedRope:
    rope: RopeCache
    q: Norm | None
    k: Norm | None

    @property
    def out(self) -> Tensor:
        return self.rope.out

    def inputs(self) -> list[Tensor]:
        before = {norm.out: norm.x for norm in (self.q, self.k) if norm}
        return [before.get(x, x) for x in self.rope.inputs()]


Instruction = Op | Fused | NormedRope


def fuse_head_norms(instructions: list[Op | Fused], plan: Plan) -> list[Instruction]:
    """Takes the norms that come just before a rope, if nothing else reads their results."""
    reads = count_reads(plan)
    fused: list[Instruction] = []
    for each in instructions:
        if not isinstance(each, RopeCache):
            fused.append(each)
            continue
        size = plan.cache.paged[each.cache.group].head_size
        last = [*takewhile(lambda op: isinstance(op, Norm), reversed(fused))][::-1]
        norms: dict[Tensor | None, Norm] = {
            op.out: op
            for op in last
            if isinstance(op, Norm) and reads[op.out] == 1 and not size % op.gain.columns
        }
        rope = NormedRope(each, norms.get(each.q), norms.get(each.k))
        fused[len(fused) - len(last) :] = [op for op in last if op is not rope.q and op is not rope.k]
        fused.append(rope)
    return fused
