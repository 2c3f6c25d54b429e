"""Records a model's function, once, as a plan."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from forerun.plan import ops
from forerun.plan.ops import Activation, Op, Plan, Rope, Tensor
from forerun.plan.shapes import CacheShape
from forerun.plan.weights import Weight


class Recorder:
    """What a model computes with: each method appends an op and returns its symbolic result."""

    def __init__(self, cache: CacheShape, rope: Rope) -> None:
        self._cache = cache
        self._rope = rope
        self._ops: list[Op] = []
        self._marks: dict[str, Tensor] = {}

    def embed(self, table: Weight, scale: float = 1.0) -> Tensor:
        return self.append(ops.Embed(Tensor(table.columns), table, scale))

    def hidden(self, width: int) -> Tensor:
        return self.append(ops.Hidden(Tensor(width)))

    def norm(self, x: Tensor, gain: Weight, eps: float) -> Tensor:
        return self.append(ops.Norm(Tensor(x.width), x, gain, eps))

    def matmul(
        self, x: Tensor, weight: Weight, residual: Tensor | None = None, bias: Weight | None = None
    ) -> Tensor:
        if residual and bias:
            return self.add(residual, self.matmul(x, weight, bias=bias))
        return self.append(ops.Matmul(Tensor(weight.rows), x, weight, residual, bias))

    def gated_matmul(
        self, x: Tensor, gate: Weight, up: Weight, function: Activation = Activation.SILU
    ) -> Tensor:
        return self.append(ops.GatedMatmul(Tensor(gate.rows), x, gate, up, function))

    def experts(
        self,
        x: Tensor,
        scores: Tensor,
        experts: Sequence[tuple[Weight, Weight, Weight]],
        active: int,
        renormalized: bool,
        residual: Tensor,
    ) -> Tensor:
        """An expert is its gate, up and down matrices."""
        gates, ups, downs = zip(*experts, strict=True)
        out = Tensor(residual.width)
        return self.append(ops.Experts(out, x, scores, gates, ups, downs, active, renormalized, residual))

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return self.append(ops.Add(Tensor(a.width), a, b))

    def gated(self, x: Tensor, gate: Tensor, function: Activation) -> Tensor:
        return self.append(ops.Gated(Tensor(x.width), x, gate, function))

    def join(self, *parts: Tensor) -> Tensor:
        return self.append(ops.Join(Tensor(sum(part.width for part in parts)), parts))

    def hadamard(self, x: Tensor, block: int, signs: Weight | None = None, inverse: bool = False) -> Tensor:
        return self.append(ops.Hadamard(Tensor(x.width), x, block, signs, inverse))

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: int,
        scale: float,
        window: int | None = None,
        rope: Rope | None = None,
    ) -> Tensor:
        q = self.append(ops.RopeCache(Tensor(q.width), q, k, v, layer, rope or self._rope))
        return self.append(ops.Attention(Tensor(q.width), q, layer, scale, window))

    def delta_net(
        self, mixed: Tensor, a: Tensor, b: Tensor, taps: Weight, rates: Weight, bias: Weight, layer: int
    ) -> Tensor:
        state = self._cache.state
        assert state is not None
        out = Tensor(state.value_heads * state.value_size)
        return self.append(ops.DeltaNet(out, mixed, a, b, taps, rates, bias, layer))

    def mark(self, name: str, x: Tensor) -> Tensor:
        """Names a tensor that `expose` can hand to a drafter."""
        self._marks[name] = x
        return x

    def append(self, op: Op) -> Tensor:
        self._ops.append(op)
        return op.out

    def finish(self, logits: Tensor) -> Plan:
        return _narrowed(self._ops, logits, self._cache, self._marks, None)


def expose(plan: Plan, names: Sequence[str]) -> Plan:
    """The same plan, which also gives back these marks of every row, side by side."""
    whole: dict[Tensor, Tensor] = {}
    recorded: list[Op] = []
    for op in plan.ops:
        if isinstance(op, ops.Select):
            whole[op.out] = op.x
        else:
            whole[op.out] = replace(op.out, selected=False) if op.out.selected else op.out
            recorded.append(op.rewired(whole[op.out], whole.__getitem__))
    marks = {name: whole[x] for name, x in plan.marks.items()}
    parts = tuple(marks[name] for name in names)
    exposed = parts[0]
    if len(parts) > 1:
        exposed = Tensor(sum(part.width for part in parts))
        place = 1 + max(i for i, op in enumerate(recorded) if op.out in parts)
        recorded.insert(place, ops.Join(exposed, parts))
    return _narrowed(recorded, whole[plan.logits], plan.cache, marks, exposed)


def _narrowed(
    recorded: list[Op], logits: Tensor, cache: CacheShape, marks: Mapping[str, Tensor], exposed: Tensor | None
) -> Plan:
    """Past the last attention no row affects another, so only rows that want logits go on from there."""
    wide = ops.Attention | ops.Choose | ops.DeltaNet | ops.Embed | ops.Hidden
    cut = 1 + max(i for i, op in enumerate(recorded) if isinstance(op, wide) or op.out is exposed)
    done = recorded[:cut]
    selected: dict[Tensor, Tensor] = {}

    def select(x: Tensor) -> Tensor:
        if x not in selected:
            selected[x] = Tensor(x.width, selected=True)
            done.append(ops.Select(selected[x], x))
        return selected[x]

    for op in recorded[cut:]:
        narrow = op.rewired(Tensor(op.out.width, selected=True), select)
        selected[op.out] = narrow.out
        done.append(narrow)
    logits = select(logits)
    narrow_outs = {op.out for op in recorded[cut:]}
    marks = {name: selected[x] if x in narrow_outs else x for name, x in marks.items()}
    return Plan(tuple(done), logits, cache, marks, exposed)
