"""Records a model's function, once, as a plan."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.plan import ops
from forerun.plan.ops import CacheShape, Op, Plan, Tensor
from forerun.plan.weights import Weight


class Recorder:
    """What a model computes with: each method appends an op and returns its symbolic result."""

    def __init__(self, cache: CacheShape, frequencies: NDArray[np.float64]) -> None:
        self._cache = cache
        self._frequencies = frequencies
        self._ops: list[Op] = []

    def embed(self, table: Weight) -> Tensor:
        return self._add(ops.Embed(Tensor(table.columns), table))

    def norm(self, x: Tensor, gain: Weight, eps: float) -> Tensor:
        return self._add(ops.Norm(Tensor(x.width), x, gain, eps))

    def matmul(self, x: Tensor, weight: Weight, residual: Tensor | None = None) -> Tensor:
        return self._add(ops.Matmul(Tensor(weight.rows), x, weight, residual))

    def gated_matmul(self, x: Tensor, gate: Weight, up: Weight) -> Tensor:
        return self._add(ops.GatedMatmul(Tensor(gate.rows), x, gate, up))

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, layer: int, scale: float, window: int | None = None
    ) -> Tensor:
        q = self._add(ops.RopeCache(Tensor(q.width), q, k, v, layer))
        return self._add(ops.Attention(Tensor(q.width), q, layer, scale, window))

    def finish(self, logits: Tensor) -> Plan:
        """Past the last attention no row affects another, so only rows that want logits go on from there."""
        cut = 1 + max(i for i, op in enumerate(self._ops) if isinstance(op, ops.Attention | ops.Embed))
        done = self._ops[:cut]
        selected: dict[Tensor, Tensor] = {}

        def select(x: Tensor) -> Tensor:
            if x not in selected:
                selected[x] = Tensor(x.width, selected=True)
                done.append(ops.Select(selected[x], x))
            return selected[x]

        for op in self._ops[cut:]:
            inputs: dict[str, Any] = {name: select(x) for name, x in op.inputs().items()}
            selected[op.out] = Tensor(op.out.width, selected=True)
            done.append(replace(op, out=selected[op.out], **inputs))
        logits = select(logits)
        return Plan(tuple(done), logits, self._cache, self._frequencies)

    def _add(self, op: Op) -> Tensor:
        self._ops.append(op)
        return op.out
