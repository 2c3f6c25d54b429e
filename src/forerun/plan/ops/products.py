"""The ops that multiply by matrices. Against a quantized matrix, a row is first quantized to 8 bits."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.plan.blocks import Floats
from forerun.plan.ops.base import Op, Row, Tensor, wide
from forerun.plan.ops.elementwise import Activation
from forerun.plan.rounding import quantize
from forerun.plan.weights import Weight


@dataclass(frozen=True)
class Matmul(Op):
    """x @ weightᵀ, plus a residual or a bias."""

    x: Tensor
    weight: Weight
    residual: Tensor | None = None
    bias: Weight | None = None

    def width(self) -> int:
        assert not (self.residual and self.bias)
        return self.weight.rows

    def matrices(self) -> list[Weight]:
        return [self.weight]

    def reference(self, row: Row) -> NDArray[Any]:
        out, added = _product(row, row[self.x], self.weight), self.bias or self.residual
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
        return _gated(row, row[self.x], self.gate, self.up, self.function)


@dataclass(frozen=True)
class Route(Op):
    """Picks the `active` experts with the highest scores, best first, ties going to the lower number.

    It gives their numbers and then their shares. The shares are the scores' softmax, over all experts or, if
    `renormalized`, over the active ones.
    """

    scores: Tensor
    active: int
    renormalized: bool

    def width(self) -> int:
        return 2 * self.active

    def reference(self, row: Row) -> NDArray[Any]:
        scores = wide(row[self.scores])
        best = np.argsort(-scores, kind="stable")[: self.active]
        odds = np.exp(scores - scores.max())
        return np.concatenate([best, odds[best] / (odds[best] if self.renormalized else odds).sum()])


@dataclass(frozen=True)
class Experts(Op):
    """The gated MLPs that a Route picked, each times its share, added up in its order."""

    x: Tensor
    routes: Tensor
    gates: tuple[Weight, ...]
    ups: tuple[Weight, ...]
    downs: tuple[Weight, ...]
    function: Activation = Activation.SILU

    @property
    def active(self) -> int:
        return self.routes.width // 2

    def matrices(self) -> list[Weight]:
        """The first experts stand for the active ones."""
        return [weight for own in (self.gates, self.ups, self.downs) for weight in own[: self.active]]

    def reference(self, row: Row) -> NDArray[Any]:
        out = np.zeros(self.out.width, np.float32)
        numbers, shares = np.split(row[self.routes], 2)
        for i, share in zip(numbers.astype(int).tolist(), shares, strict=True):
            inner = _gated(row, row[self.x], self.gates[i], self.ups[i], self.function)
            out += share * _product(row, inner, self.downs[i])
        return out


def _product(row: Row, x: Floats, weight: Weight) -> Floats:
    met = quantize(x, weight.form.span) if weight.form.quantized else wide(x)
    return np.asarray(np.einsum("oi,i->o", row[weight], met), np.float32)


def _gated(row: Row, x: Floats, gate: Weight, up: Weight, function: Activation) -> Floats:
    return np.asarray(function.of(_product(row, x, gate)) * _product(row, x, up), np.float32)
