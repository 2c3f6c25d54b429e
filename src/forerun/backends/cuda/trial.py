"""The GPU's first result, held against the CPU's: a model's own first layers, on a few tokens."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from forerun.backends.cpu import CpuBackend
from forerun.backends.cuda.backend import CudaBackend
from forerun.backends.cuda.relay import RelayBackend
from forerun.backends.split import SplitBackend
from forerun.plan import ops
from forerun.plan.batch import Backend, Capacity, Logits, Segment
from forerun.plan.ops import LOGITS, Plan, Tensor
from forerun.plan.split import Division
from forerun.plan.weights import Weight

_TOKENS = 40  # so many take the prefill tile
_BEST = 8
_TOLERANCE = 0.05  # sums in another order flip some roundings to 8 bits; a fault gives errors near 1


def fault(plan: Plan, rows: int, threads: int, split: bool = False) -> str | None:
    """With `split`, the embedding and the experts stay on the CPU, which tries the crossings too."""
    short, capacity = _first_layers(plan), Capacity(max(rows, _TOKENS), _BEST)
    *trunk, last = range(_TOKENS)
    text = Segment([*trunk, last], 0, [0], [], 1, state=0)
    expected = _row(_run(CpuBackend(short, capacity, threads), short, [text]))
    if split:
        division = Division.with_ops(short, (op for op in short.ops if not isinstance(op, ops.Experts)))
        gpu: Backend = SplitBackend.of(short, capacity, division, threads, RelayBackend.of)
    else:
        gpu = CudaBackend(short, capacity)
    whole = _row(found := _run(gpu, short, [text]))
    error = np.linalg.norm(whole - expected) / np.linalg.norm(expected)
    if not error <= _TOLERANCE:
        return f"its first result differs from the CPU's by {error:.0%}"
    best, log_sum = np.argsort(-whole, kind="stable")[:_BEST], np.logaddexp.reduce(whole.astype(np.float64))
    if not (
        np.array_equal(found.top_ids[0], best)
        and np.array_equal(found.top_values[0], whole[best])
        and np.isclose(found.log_sums[0], log_sum, atol=1e-4)
    ):
        return "it ranks its logits wrongly"
    # The last token again, as a draft's guess off the main line of its tree.
    steps = [text._replace(tokens=trunk), Segment([0, last], last, [0], [-1, -1], 1, state=0)]
    if _row(_run(gpu, short, steps)).tobytes() != whole.tobytes():
        return "its prefill and its decoding give different bits"
    return None


def _run(backend: Backend, plan: Plan, steps: list[Segment]) -> Logits:
    backend.add_pages(1)
    if plan.cache.state:
        backend.add_states(1)
    return [backend.run([segment]) for segment in steps][-1]


def _row(logits: Logits) -> NDArray[np.float32]:
    return np.array(logits.whole[0])


def _first_layers(plan: Plan) -> Plan:
    """Through the first layer of each shape of cache, and then some rows of the head."""
    shapes = [replace(group, layers=1, window=None) for group in plan.cache.paged]
    firsts = {shapes[op.cache.group]: plan.ops.index(op) for op in reversed(plan.ops_of(ops.Attention))}
    first, head = max(firsts.values(), default=0), plan.ops_of(ops.Matmul)[-1]
    later = enumerate(plan.ops[first + 1 :], first + 1)
    mixers = (i for i, op in later if isinstance(op, ops.RopeCache | ops.Recurrent))
    kept = [
        replace(op, table=_first_rows(op.table)) if isinstance(op, ops.Embed) else op
        for op in plan.ops[: next(mixers, plan.ops.index(head))]
    ]
    x = next(op.out for op in reversed(kept) if op.out.width == head.x.width)
    if not x.selected:
        kept.append(ops.Select(x, out=Tensor(x.width, selected=True)))
        x = kept[-1].out
    weight = _first_rows(head.weight)
    logits = Tensor(weight.rows, selected=True)
    return Plan((*kept, ops.Matmul(x, weight, out=logits)), {LOGITS: logits}, plan.cache)


def _first_rows(weight: Weight) -> Weight:
    return replace(weight, shape=(min(weight.rows, 256), weight.columns))
