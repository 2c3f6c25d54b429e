"""The ops that bring rows into a plan, and those that work on each row by itself."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.plan.ops.base import Op, Row, Tensor, wide
from forerun.plan.rounding import hadamard
from forerun.plan.weights import Weight


@dataclass(frozen=True)
class Embed(Op):
    """table[token] * scale. For a row that has a stand-in, `stand_in_token` may replace the token."""

    table: Weight
    scale: float = 1.0
    stand_in_token: int | None = None
    every_row = True

    def width(self) -> int:
        return self.table.columns

    def reference(self, row: Row) -> NDArray[Any]:
        own = row.stand_in is None or self.stand_in_token is None
        return np.asarray(row[self.table][row.token if own else self.stand_in_token] * np.float32(self.scale))


@dataclass(frozen=True)
class StandIn(Op):
    """Lets in the rows that a segment gives in place of tokens, such as a picture's. Other rows pass.

    A stand-in is made of parts as wide as x. Part 0 replaces x, and a later part is added to x.
    """

    x: Tensor
    part: int = 0

    @property
    def stand_in_width(self) -> int:
        return (self.part + 1) * self.x.width

    def reference(self, row: Row) -> NDArray[Any]:
        if row.stand_in is None:
            return row[self.x]
        given = row.stand_in[self.part * self.x.width : self.stand_in_width]
        return row[self.x] + given if self.part else given.copy()


@dataclass(frozen=True)
class Input(Op):
    """The rows that come with the batch under this name, such as another plan's hidden states."""

    name: str
    size: int
    every_row = True

    def width(self) -> int:
        return self.size

    def reference(self, row: Row) -> NDArray[Any]:
        return row.inputs[self.name].copy()


@dataclass(frozen=True)
class Select(Op):
    """Keeps the rows that want logits."""

    x: Tensor

    def reference(self, row: Row) -> NDArray[Any]:
        return row[self.x]


@dataclass(frozen=True)
class Norm(Op):
    """RMSNorm, over each run of x that is as long as the gain: the row, or a head.

    With `groups`, each such run is normed in that many parts.
    """

    x: Tensor
    gain: Weight
    eps: float
    groups: int = 1

    def reference(self, row: Row) -> NDArray[Any]:
        parts = wide(row[self.x]).reshape(-1, self.gain.columns // self.groups)
        return _normed(parts, self.eps).reshape(-1, self.gain.columns) * row[self.gain]


@dataclass(frozen=True)
class LayerNorm(Op):
    """As Norm, but each run first loses its mean, and a bias is added last."""

    x: Tensor
    gain: Weight
    eps: float
    bias: Weight | None = None

    def reference(self, row: Row) -> NDArray[Any]:
        runs = wide(row[self.x]).reshape(-1, self.gain.columns)
        out = _normed(runs - runs.mean(axis=1, keepdims=True), self.eps) * row[self.gain]
        return out + row[self.bias] if self.bias else out


def _normed(runs: NDArray[np.float64], eps: float) -> NDArray[np.float64]:
    return np.asarray(runs / np.sqrt(np.mean(runs**2, axis=1, keepdims=True) + eps))


@dataclass(frozen=True)
class Concat(Op):
    """The parts side by side. With `heads`, their first heads come first, then their second, and so on."""

    parts: tuple[Tensor, ...]
    heads: int = 1

    def width(self) -> int:
        return sum(part.width for part in self.parts)

    def reference(self, row: Row) -> NDArray[Any]:
        return np.hstack([row[part].reshape(self.heads, -1) for part in self.parts])


@dataclass(frozen=True)
class Slice(Op):
    """Columns `start` to `stop` of each of x's `heads`, side by side."""

    x: Tensor
    start: int
    stop: int
    heads: int = 1

    def width(self) -> int:
        assert self.x.width % self.heads == 0
        assert 0 <= self.start < self.stop <= self.x.width // self.heads
        return self.heads * (self.stop - self.start)

    def reference(self, row: Row) -> NDArray[Any]:
        return row[self.x].reshape(self.heads, -1)[:, self.start : self.stop]


@dataclass(frozen=True)
class Hadamard(Op):
    """x * signs, then Sylvester's orthonormal matrix on each `block`. The inverse takes the signs last."""

    x: Tensor
    block: int
    signs: Weight | None = None
    inverse: bool = False

    def reference(self, row: Row) -> NDArray[Any]:
        signs = row[self.signs] if self.signs else np.float32(1)
        x = row[self.x] if self.inverse else row[self.x] * signs
        out = hadamard(x.reshape(-1, self.block)).reshape(-1)
        return out * signs if self.inverse else out
