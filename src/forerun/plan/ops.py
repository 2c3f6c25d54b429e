"""The ops that a model is made of, and the plan that lists them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.plan.shapes import CacheShape
from forerun.plan.weights import Weight


@dataclass(frozen=True, eq=False)
class Tensor:
    """A symbolic f32 activation, [rows, width]. One op writes it. An op with no result gives a width of 0."""

    width: int
    selected: bool = False  # holds only the rows that want logits


class Activation(Enum):
    """A function f, in f(gate) * x."""

    SILU = "silu"
    GELU = "gelu"  # with tanh
    RELU2 = "relu2"
    SIGMOID = "sigmoid"


@dataclass(frozen=True, eq=False)
class Rope:
    """Turns the first `2 * len(frequencies)` dimensions of a head, pairing their two halves."""

    frequencies: NDArray[np.float64]  # radians a position
    scale: float = 1.0  # of the cosines and sines


@dataclass(frozen=True)
class Op:
    out: Tensor

    def inputs(self) -> list[Tensor]:
        return self._held(Tensor)

    def weights(self) -> list[Weight]:
        return self._held(Weight)

    def rewired(self, out: Tensor, source: Callable[[Tensor], Tensor]) -> "Op":
        """The same op, reading `source(x)` for each of its inputs x."""

        def mapped(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(mapped, value))
            return source(value) if isinstance(value, Tensor) else value

        return type(self)(out, *(mapped(getattr(self, item.name)) for item in fields(self)[1:]))

    def _held(self, kind: type) -> list[Any]:
        values = list(vars(self).values())[1:]
        return [
            x for own in values for x in (own if isinstance(own, tuple) else (own,)) if isinstance(x, kind)
        ]


@dataclass(frozen=True)
class Embed(Op):
    """table[token] * scale"""

    table: Weight
    scale: float = 1.0


@dataclass(frozen=True)
class Hidden(Op):
    """The rows of another plan's hidden state that come with the batch."""


@dataclass(frozen=True)
class Norm(Op):
    """x / sqrt(mean(x²) + eps) * gain, over each run of x that is as long as the gain: the row, or a head."""

    x: Tensor
    gain: Weight
    eps: float


@dataclass(frozen=True)
class Matmul(Op):
    """x @ weightᵀ, plus a residual or a bias. Against a quantized weight, x is first quantized to 8 bits."""

    x: Tensor
    weight: Weight
    residual: Tensor | None
    bias: Weight | None = None


@dataclass(frozen=True)
class GatedMatmul(Op):
    """function(x @ gateᵀ) * (x @ upᵀ)"""

    x: Tensor
    gate: Weight
    up: Weight
    function: Activation = Activation.SILU


@dataclass(frozen=True)
class Experts(Op):
    """A mixture of gated MLPs. The `active` with the highest scores run, ties going to the lower number.

    Their outputs are weighted by the scores' softmax, over all experts or, if `renormalized`, over the active
    ones. They are added up best first, and then to the residual.
    """

    x: Tensor
    scores: Tensor  # [experts]
    gates: tuple[Weight, ...]
    ups: tuple[Weight, ...]
    downs: tuple[Weight, ...]
    active: int
    renormalized: bool
    residual: Tensor


@dataclass(frozen=True)
class Add(Op):
    a: Tensor
    b: Tensor


@dataclass(frozen=True)
class Gated(Op):
    """function(gate) * x"""

    x: Tensor
    gate: Tensor
    function: Activation


@dataclass(frozen=True)
class Join(Op):
    """The parts side by side."""

    parts: tuple[Tensor, ...]


@dataclass(frozen=True)
class Hadamard(Op):
    """x * signs, then Sylvester's orthonormal matrix on each `block`. The inverse takes the signs last."""

    x: Tensor
    block: int
    signs: Weight | None
    inverse: bool


@dataclass(frozen=True)
class RopeCache(Op):
    """Rotates q and k, and writes k and v to the cache.

    It gives q in an order of the backend's choosing, which only Attention may read.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    layer: int  # counts the layers with attention
    rope: Rope


@dataclass(frozen=True)
class Attention(Op):
    """Each row attends to its own path in the cache, itself included: to all of it, or its last `window`.

    With `sinks` it also sees that many first positions, and its window reaches back to the start of a page.
    """

    q: Tensor
    layer: int
    scale: float
    window: int | None
    sinks: int = 0


@dataclass(frozen=True)
class Choose(Op):
    """The guess, for each row that may take one and has ‖guess - exact‖ ≤ tolerance * ‖exact‖; else exact.

    In a mesh, the sender sets its skip flag if every row took its guess, and the receiver takes them unseen.
    """

    guess: Tensor
    exact: Tensor
    tolerance: float
    layer: int


@dataclass(frozen=True)
class DeltaNet(Op):
    """Gated DeltaNet (Yang et al., 2025), on the recurrent state of the row's sequence.

    `mixed` is the heads of q, then k, then v. It passes a causal convolution and a silu, and each head of q
    and k is divided by sqrt(its sum of squares + 1e-6). Then each value head, with its key head, does:

        S *= exp(rate * softplus(a + bias));  S += k ⊗ sigmoid(b) * (v - kᵀS);  out = qᵀS / sqrt(key_size)

    S is rounded to the state's form after every token, before `out` reads it.
    """

    mixed: Tensor
    a: Tensor  # [value_heads]
    b: Tensor
    taps: Weight  # [channels * taps] as one vector; a channel's last tap meets the row itself
    rates: Weight  # [value_heads], negative
    bias: Weight
    layer: int  # counts the recurrent layers


@dataclass(frozen=True)
class Select(Op):
    """Keeps the rows that want logits."""

    x: Tensor


@dataclass(frozen=True, eq=False)
class Plan:
    """A model's forward pass. The backend ends it with a row softmax and top-k of `logits`."""

    ops: tuple[Op, ...]
    logits: Tensor
    cache: CacheShape
    marks: Mapping[str, Tensor] = field(default_factory=dict)  # what a drafter may ask to see
    exposed: Tensor | None = None  # comes back for every row, as `Logits.hidden`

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
        """What one row is multiplied by."""
        return [weight for op in self.ops for weight in matrices_of(op)]


def matrices_of(op: Op) -> list[Weight]:
    """What the op multiplies one row by. The first experts stand for the active ones."""
    match op:
        case Matmul():
            return [op.weight]
        case GatedMatmul():
            return [op.gate, op.up]
        case Experts():
            return [weight for own in (op.gates, op.ups, op.downs) for weight in own[: op.active]]
    return []
