"""Functions from a plan to a plan."""

from collections.abc import Sequence
from dataclasses import replace

from forerun.plan.ops import HIDDEN, LOGITS, Concat, Matmul, Op, Plan, Select, Tensor
from forerun.plan.weights import Weight


def narrowed(plan: Plan) -> Plan:
    """Past the last layer that fills the cache no row affects another, so only those with logits go on."""
    if LOGITS not in plan.outputs:
        return plan
    whole = {x for name, x in plan.outputs.items() if name != LOGITS}
    cut = 1 + max(i for i, op in enumerate(plan.ops) if op.every_row or op.out in whole)
    done = list(plan.ops[:cut])
    narrow = {op.out: Tensor(op.out.width, selected=True) for op in plan.ops[cut:]}
    marks = {name: narrow.get(x, x) for name, x in plan.marks.items()}

    def select(x: Tensor) -> Tensor:
        if x not in narrow:
            narrow[x] = Tensor(x.width, selected=True)
            done.append(Select(x, out=narrow[x]))
        return narrow[x]

    for op in plan.ops[cut:]:
        op = op.rewired(narrow[op.out], select)
        done.append(op)
    outputs = {**plan.outputs, LOGITS: select(plan.outputs[LOGITS])}
    return Plan(tuple(done), outputs, plan.cache, marks)


def expose(plan: Plan, names: Sequence[str]) -> Plan:
    """The same plan, which also gives back these marks of every row, side by side, as its output HIDDEN."""
    whole: dict[Tensor, Tensor] = {}
    recorded: list[Op] = []
    for op in plan.ops:
        if isinstance(op, Select):
            whole[op.out] = op.x
        else:
            whole[op.out] = replace(op.out, selected=False) if op.out.selected else op.out
            recorded.append(op.rewired(whole[op.out], whole.__getitem__))
    marks = {name: whole[x] for name, x in plan.marks.items()}
    parts = tuple(marks[name] for name in names)
    exposed = parts[0]
    if len(parts) > 1:
        joined = Concat(parts)
        recorded.insert(1 + max(i for i, op in enumerate(recorded) if op.out in parts), joined)
        exposed = joined.out
    outputs = {name: whole[x] for name, x in plan.outputs.items()} | {HIDDEN: exposed}
    return narrowed(Plan(tuple(recorded), outputs, plan.cache, marks))


def lm_head(plan: Plan) -> Weight:
    """The matrix that gives the logits. Only elementwise ops, such as a cap, come after it."""
    return plan.ops_of(Matmul)[-1].weight


def with_lm_head(plan: Plan, head: Weight) -> Plan:
    """The same plan with another matrix for its logits, which may have fewer rows."""
    last = plan.ops_of(Matmul)[-1]
    place = plan.ops.index(last)
    tail = [replace(last, weight=head), *plan.ops[place + 1 :]]
    cut = {op.out: Tensor(head.rows, selected=True) for op in tail}
    ops = (*plan.ops[:place], *(op.rewired(cut[op.out], lambda x: cut.get(x, x)) for op in tail))
    return replace(plan, ops=ops, outputs={**plan.outputs, LOGITS: ops[-1].out})
