"""The ops that multiply by matrices. Against a quantized matrix, a row is first quantized to 8 bits."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.plan.blocks import Floats
from forerun.plan.ops.base import Op, Row, Tensor, wide
from forerun.plan.ops.elementwise import Activation
from forerun.plan.rounding import quantize, quantize_with_headroom
from forerun.plan.weights import GROUP, Weight


@dataclass(frozen=True)
class Matmul(Op):
    """x @ weightᵀ, plus a residual or a bias.

    With `heads`, x and the matrix's rows are each cut into that many parts, and a part meets only its own.
    """

    x: Tensor
    weight: Weight
    residual: Tensor | None = None
    bias: Weight | None = None
    heads: int = 1

    def width(self) -> int:
        assert not (self.residual and self.bias)
        assert self.heads == 1 or self.weight.rows % (self.heads * GROUP) == 0
        return self.weight.rows

    def matrices(self) -> list[Weight]:
        return [self.weight]

    def reference(self, row: Row) -> NDArray[Any]:
        out, added = _product(row, row[self.x], self.weight, self.heads), self.bias or self.residual
        return out + row[added] if added else out


@dataclass(frozen=True)
class GatedMatmul(Op):
    """function(x @ gateᵀ) * (x @ upᵀ)"""

    x: Tensor
    gate: Weight
    up: Weight
    function: Activation = Activation.SILU

    def width(self) -> int:
        return self.gate.rows

    def matrices(self) -> list[Weight]:
        return [self.gate, self.up]

    def reference(self, row: Row) -> NDArray[Any]:
        gate, up = (_product(row, row[self.x], weight) for weight in (self.gate, self.up))
        return self.function.of(gate, times=up)


@dataclass(frozen=True)
class Route(Op):
    """Picks the `active` experts with the highest scores, best first, ties going to the lower number.

    It gives their numbers and then their shares. The shares are the scores' softmax or their `sigmoid`. If
    `renormalized`, the active ones add up to 1. Each is then multiplied by its expert's entry in `factors`.

    With `sigmoid`, experts are picked by that plus a `bias`. They may lie in `groups` of neighbours, of which
    only the `kept` best compete; a group is as good as the sum of its two best.
    """

    scores: Tensor
    active: int
    renormalized: bool
    factors: Weight | None = None
    sigmoid: bool = False
    bias: Weight | None = None
    groups: int = 1
    kept: int = 1

    def width(self) -> int:
        assert self.sigmoid or (self.bias is None and self.groups == 1)
        return 2 * self.active

    def reference(self, row: Row) -> NDArray[Any]:
        scores = merits = wide(row[self.scores])
        odds = Activation.SIGMOID.of(scores) if self.sigmoid else np.exp(scores - scores.max())
        if self.sigmoid:
            grouped = (odds + (row[self.bias] if self.bias else 0)).reshape(self.groups, -1)
            ranked = np.argsort(-np.sort(grouped)[:, -2:].sum(axis=1), kind="stable")
            grouped[ranked[self.kept :]] = -np.inf
            merits = grouped.ravel()
        best = np.argsort(-merits, kind="stable")[: self.active]
        total = odds[best].sum() if self.renormalized else 1 if self.sigmoid else odds.sum()
        return np.concatenate([best, odds[best] / total * (row[self.factors][best] if self.factors else 1)])


@dataclass(frozen=True)
class Experts(Op):
    """The MLPs that a Route picked, each times its share, added up in its order.

    An expert is down(function(gate(x)) * up(x)), or without `gates`, down(function(up(x))).
    """

    x: Tensor
    routes: Tensor
    gates: tuple[Weight, ...]
    ups: tuple[Weight, ...]
    downs: tuple[Weight, ...]
    function: Activation = Activation.SILU
    biases: tuple[Weight, ...] = ()  # none, or one for each of `stacks`: all its experts' in one vector

    @property
    def active(self) -> int:
        return self.routes.width // 2

    @property
    def stacks(self) -> list[tuple[Weight, ...]]:
        return [stack for stack in (self.gates, self.ups, self.downs) if stack]

    def matrices(self) -> list[Weight]:
        """The first experts stand for the active ones."""
        return [weight for stack in self.stacks for weight in stack[: self.active]]

    def reference(self, row: Row) -> NDArray[Any]:
        def linear(x: Floats, stack: int, expert: int) -> Floats:
            y = _product(row, x, self.stacks[stack][expert])
            return y + row[self.biases[stack]].reshape(-1, len(y))[expert] if self.biases else y

        x, out = row[self.x], np.zeros(self.out.width, np.float32)
        numbers, shares = np.split(row[self.routes], 2)
        for i, share in zip(numbers.astype(int).tolist(), shares, strict=True):
            inner = self.function.of(linear(x, 0, i), times=linear(x, 1, i) if self.gates else 1)
            out += share * linear(inner.astype(np.float32), -1, i)
        return out


def _product(row: Row, x: Floats, weight: Weight, heads: int = 1) -> Floats:
    if weight.takes_headroom:
        met = quantize_with_headroom(x)
    else:
        met = quantize(x, weight.form.span) if weight.form.quantized else wide(x)
    parts = row[weight].reshape(heads, -1, weight.columns), met.reshape(heads, -1)
    return np.concatenate(
        [np.einsum("oi,i->o", *part) for part in zip(*parts, strict=True)], dtype=np.float32
    )
