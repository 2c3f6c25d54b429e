"""Runs a plan one row at a time, so that no row can depend on its neighbours."""

import numpy as np

from forerun.backends.reference import ops as compute
from forerun.backends.reference.cache import stored
from forerun.backends.reference.ops import Floats, Matrix
from forerun.plan import ops
from forerun.plan.batch import Batch, Capacity, Logits, Segment
from forerun.plan.ops import PAGE, Plan, Tensor


class ReferenceBackend:
    def __init__(self, plan: Plan, capacity: Capacity) -> None:
        self._plan = plan
        self._top_k = min(capacity.top_k, plan.vocabulary)
        self._weights = {weight: Matrix.of(weight) for weight in plan.weights}
        shape = plan.cache
        self._cache = np.empty((0, shape.layers, 2, shape.kv_heads, shape.head_size), np.float32)  # by slot

    def add_pages(self, count: int, layout: str = "tiled") -> None:
        unwritten = np.full((count * PAGE, *self._cache.shape[1:]), np.nan, np.float32)
        self._cache = np.concatenate([self._cache, unwritten])

    def copy_slots(self, sources: list[int], targets: list[int]) -> None:
        for source, target in zip(sources, targets, strict=True):
            self._cache[target] = self._cache[source]

    @np.errstate(all="ignore")  # logits that are not finite are reported by whoever reads them
    def run(self, batch: Batch) -> Logits:
        rows = []
        for segment in batch:
            for i, token in enumerate(segment.tokens):
                wanted = i >= len(segment.tokens) - segment.logits
                values = self._forward(token, _path(segment, segment.start + i), wanted)
                if wanted:
                    rows.append(values[self._plan.logits])
        whole = np.array(rows, np.float32).reshape(len(rows), self._plan.vocabulary)
        ids = np.array([compute.top_k(row, self._top_k) for row in rows], np.int32).reshape(
            len(rows), self._top_k
        )
        log_sums = np.array([compute.log_sum_exp(row) for row in rows])
        return Logits(ids, np.take_along_axis(whole, ids, axis=1), log_sums, whole)

    def _forward(self, token: int, path: list[int], wanted: bool) -> dict[Tensor, Floats]:
        values: dict[Tensor, Floats] = {}
        weights, frequencies, position = self._weights, self._plan.frequencies, len(path) - 1
        shape = self._plan.cache
        for op in self._plan.ops:
            match op:
                case ops.Embed():
                    out = weights[op.table].values[token]
                case ops.Norm():
                    out = compute.norm(values[op.x], weights[op.gain].values, op.eps)
                case ops.Matmul():
                    out = compute.matmul(values[op.x], weights[op.weight])
                    if op.residual is not None:
                        out = out + values[op.residual]
                case ops.GatedMatmul():
                    out = compute.gated_matmul(values[op.x], weights[op.gate], weights[op.up])
                case ops.RopeCache():
                    key = compute.rope(values[op.k], position, frequencies)
                    value = values[op.v].reshape(key.shape)
                    self._cache[path[-1], op.layer] = stored(key, shape.keys), stored(value, shape.values)
                    out = compute.rope(values[op.q], position, frequencies).reshape(-1)
                case ops.Attention():
                    seen = self._cache[path[-(op.window or 0) :], op.layer]
                    out = compute.attention(values[op.q], seen[:, 0], seen[:, 1], op.scale, shape)
                case ops.Select() if wanted:
                    out = values[op.x]
                case ops.Select():
                    break
            values[op.out] = out
        return values


def _path(segment: Segment, slot: int) -> list[int]:
    """The addresses of the slots that the row in `slot` sees, in the order of the text."""
    trunk = segment.start + len(segment.tokens) - len(segment.parents)
    branch: list[int] = []
    while slot >= trunk:
        branch.insert(0, slot)
        slot = trunk + segment.parents[slot - trunk]
    return [segment.pages[seen // PAGE] * PAGE + seen % PAGE for seen in [*range(slot + 1), *branch]]
