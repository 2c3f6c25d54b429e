"""The GPU's first result, held against the CPU's: a model's own first layers, on a few tokens."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from forerun.backends.cpu import CpuBackend
from forerun.backends.cuda.backend import CudaBackend
from forerun.plan import ops
from forerun.plan.batch import Backend, Capacity, Segment
from forerun.plan.ops import Plan, Tensor
from forerun.plan.weights import Weight

_TOKENS = 40  # so many take the prefill tile
_TOLERANCE = 0.05  # sums in another order flip some roundings to 8 bits; a fault gives errors near 1


def fault(plan: Plan, rows: int, threads: int) -> str | None:
    short, capacity = _first_layers(plan), Capacity(max(rows, _TOKENS), 1)
    expected = _results(CpuBackend(short, capacity, threads), short, [_TOKENS])
    gpu = CudaBackend(short, capacity)
    whole, stepped = _results(gpu, short, [_TOKENS]), _results(gpu, short, [_TOKENS - 1, 1])
    error = np.linalg.norm(whole - expected) / np.linalg.norm(expected)
    if not error <= _TOLERANCE:
        return f"its first result differs from the CPU's by {error:.0%}"
    return (
        None if whole.tobytes() == stepped.tobytes() else "its prefill and its decoding give different bits"
    )


def _results(backend: Backend, plan: Plan, chunks: list[int]) -> NDArray[np.float32]:
    backend.add_pages(1)
    if plan.cache.state:
        backend.add_states(1)
    start = 0
    for count in chunks:
        logits = backend.run([Segment(list(range(start, start + count)), start, [0], [], 1, state=0)])
        start += count
    return np.array(logits.whole[0])


def _first_layers(plan: Plan) -> Plan:
    """Through the first layer with attention, and then some rows of the head."""
    first = next((i for i, op in enumerate(plan.ops) if isinstance(op, ops.Attention)), 0)
    mixers = (
        i for i, op in enumerate(plan.ops) if i > first and isinstance(op, ops.RopeCache | ops.DeltaNet)
    )
    kept = [
        replace(op, table=_first_rows(op.table)) if isinstance(op, ops.Embed) else op
        for op in plan.ops[: next(mixers, -1)]
    ]
    head = plan.ops[-1]
    assert isinstance(head, ops.Matmul)
    x = next(op.out for op in reversed(kept) if op.out.width == head.x.width)
    if not x.selected:
        kept.append(ops.Select(Tensor(x.width, selected=True), x))
        x = kept[-1].out
    weight = _first_rows(head.weight)
    logits = Tensor(weight.rows, selected=True)
    return Plan((*kept, ops.Matmul(logits, x, weight, None)), logits, plan.cache)


def _first_rows(weight: Weight) -> Weight:
    return replace(weight, shape=(min(weight.rows, 256), weight.columns))
