"""The ops that a model is made of, and the plan that lists them."""

from dataclasses import dataclass, fields, replace

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ForerunError
from forerun.options import pair
from forerun.plan.weights import GROUP, Form, Weight

PAGE = 64  # positions in a page of the cache, and in a tile of attention


@dataclass(frozen=True, eq=False)
class Tensor:
    """A symbolic f32 activation, [rows, width]. One op writes it."""

    width: int
    selected: bool = False  # holds only the rows that want logits


@dataclass(frozen=True)
class Op:
    out: Tensor

    def inputs(self) -> dict[str, Tensor]:
        values = ((item.name, getattr(self, item.name)) for item in fields(self)[1:])
        return {name: value for name, value in values if isinstance(value, Tensor)}

    def weights(self) -> list[Weight]:
        return [value for value in vars(self).values() if isinstance(value, Weight)]


@dataclass(frozen=True)
class Embed(Op):
    table: Weight


@dataclass(frozen=True)
class Norm(Op):
    """x / sqrt(mean(x²) + eps) * gain"""

    x: Tensor
    gain: Weight
    eps: float


@dataclass(frozen=True)
class Matmul(Op):
    """x @ weightᵀ + residual. Against a quantized weight, x is first quantized to 8 bits in groups."""

    x: Tensor
    weight: Weight
    residual: Tensor | None


@dataclass(frozen=True)
class GatedMatmul(Op):
    """silu(x @ gateᵀ) * (x @ upᵀ)"""

    x: Tensor
    gate: Weight
    up: Weight


@dataclass(frozen=True)
class RopeCache(Op):
    """Rotates q and k, pairing the two halves of each head, and writes k and v to the cache.

    It gives q in an order of the backend's choosing, which only Attention may read.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    layer: int


@dataclass(frozen=True)
class Attention(Op):
    """Each row attends to its own path in the cache, itself included: to all of it, or its last `window`."""

    q: Tensor
    layer: int
    scale: float
    window: int | None


@dataclass(frozen=True)
class Select(Op):
    """Keeps the rows that want logits."""

    x: Tensor


@dataclass(frozen=True)
class CacheShape:
    layers: int
    kv_heads: int
    head_size: int
    keys: Form = Form.F16
    values: Form = Form.F16

    @property
    def page_bytes(self) -> int:
        count = self.layers * self.kv_heads * self.head_size * PAGE
        return self.keys.nbytes(count) + self.values.nbytes(count)

    @property
    def quantizable(self) -> bool:
        return self.head_size % GROUP == 0

    def stored_as(self, kv: str) -> "CacheShape":
        keys, values = map(Form, pair(kv))
        if (keys.quantized or values.quantized) and not self.quantizable:
            raise ForerunError(
                f"kv={kv} needs a head size that is a multiple of {GROUP}, not {self.head_size}; "
                "the one valid type for it is f16"
            )
        return replace(self, keys=keys, values=values)


@dataclass(frozen=True, eq=False)
class Plan:
    """A model's forward pass. The backend ends it with a row softmax and top-k of `logits`."""

    ops: tuple[Op, ...]
    logits: Tensor
    cache: CacheShape
    frequencies: NDArray[np.float64]  # radians a position, [head_size / 2]

    @property
    def vocabulary(self) -> int:
        return self.logits.width

    def with_head(self, head: Weight) -> "Plan":
        """The same plan with another matrix for its logits, which may have fewer rows."""
        logits = Tensor(head.rows, selected=True)
        last = self.ops[-1]
        assert isinstance(last, Matmul)
        return replace(self, ops=(*self.ops[:-1], replace(last, out=logits, weight=head)), logits=logits)

    @property
    def weights(self) -> list[Weight]:
        return list(dict.fromkeys(weight for op in self.ops for weight in op.weights()))

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights)

    @property
    def matrices(self) -> list[Weight]:
        """The weights that every step reads whole."""
        return [weight for op in self.ops if isinstance(op, Matmul | GatedMatmul) for weight in op.weights()]
