"""What every op is, and the plan that lists them."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from forerun.plan.blocks import Floats
from forerun.plan.shapes import CacheShape
from forerun.plan.weights import Weight

LOGITS = "logits"  # the output that a backend ends with a softmax and a top-k
HIDDEN = "hidden"  # the output, and the input, by which one plan reads another's hidden states

_T = TypeVar("_T")


@dataclass(frozen=True, eq=False)
class Tensor:
    """A symbolic f32 activation, [rows, width]. One op writes it. An op with no result gives a width of 0."""

    width: int
    selected: bool = False  # holds only the rows that want logits


@dataclass
class Row:
    """One row of a batch, as an op's reference sees it. `row[x]` is the value of a tensor or a weight."""

    token: int
    position: int
    span: range  # the positions that see each other whole, its own among them
    inputs: Mapping[str, Floats]
    weights: Mapping[Weight, Floats]  # exactly as their types hold them
    cache: CacheShape
    slots: list[Floats]  # by group: [slot, layer, side, KV head, dimension]
    paths: list[list[int]]  # by group: the slot of each position, up to the span's end
    before: dict[Hashable, Any]  # by recurrent layer: the state that the text before it left
    axes: NDArray[np.int32]  # the three positions that a rope turns it by
    stand_in: Floats | None
    after: dict[Hashable, Any] = field(default_factory=dict)
    values: dict[Tensor, Floats] = field(default_factory=dict)

    def __getitem__(self, x: Tensor | Weight) -> Floats:
        return self.values[x] if isinstance(x, Tensor) else self.weights[x]


_UNSET = Tensor(0)


@dataclass(frozen=True)
class Op:
    """One step of a forward pass. Its fields are the tensors and weights that it reads, and constants."""

    out: Tensor = field(default=_UNSET, kw_only=True)

    @property
    def every_row(self) -> bool:
        """Whether it reads the batch or fills the cache, and so cannot run on selected rows."""
        return False

    @property
    def stand_in_width(self) -> int:
        """How far into a row's stand-in it reads."""
        return 0

    def __post_init__(self) -> None:
        if self.out is _UNSET:
            object.__setattr__(self, "out", Tensor(self.width()))

    def width(self) -> int:
        """Of its result. Most ops keep their first input's."""
        return self.inputs()[0].width

    def matrices(self) -> list[Weight]:
        """What it multiplies one row by, which is its cost in bytes and in arithmetic."""
        return []

    def reference(self, row: Row) -> NDArray[Any]:
        """Its meaning, which every kernel is tested against. The result is then rounded to float32."""
        raise NotImplementedError(f"{type(self).__name__} has no meaning on one device")

    def inputs(self) -> list[Tensor]:
        return self._held(Tensor)

    def weights(self) -> list[Weight]:
        return self._held(Weight)

    def rewired(self, out: Tensor, source: Callable[[Tensor], Tensor]) -> "Op":
        """The same op, reading `source(x)` for each of its inputs x."""

        def mapped(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(mapped, value))
            return source(value) if isinstance(value, Tensor) else value

        return replace(self, out=out, **{k: mapped(value) for k, value in vars(self).items() if k != "out"})

    def _held(self, kind: type[_T]) -> list[_T]:
        values = [value for name, value in vars(self).items() if name != "out"]
        return [x for own in values for x in (own if type(own) is tuple else (own,)) if isinstance(x, kind)]


@dataclass(frozen=True, eq=False)
class Plan:
    """A model's forward pass. A plan need have neither a cache nor logits."""

    ops: tuple[Op, ...]
    outputs: Mapping[str, Tensor]  # each comes back for every row, unless it is `selected`
    cache: CacheShape
    marks: Mapping[str, Tensor] = field(default_factory=dict)  # what another plan may ask to see

    @property
    def vocabulary(self) -> int:
        return self.outputs[LOGITS].width if LOGITS in self.outputs else 0

    @property
    def stand_in_width(self) -> int:
        """Of a row that stands in for a token. It is 0 if the plan takes none."""
        return max((op.stand_in_width for op in self.ops), default=0)

    @property
    def weights(self) -> list[Weight]:
        return list(dict.fromkeys(weight for op in self.ops for weight in op.weights()))

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights)

    @property
    def matrices(self) -> list[Weight]:
        """What one row is multiplied by."""
        return [weight for op in self.ops for weight in op.matrices()]

    def ops_of(self, kind: type[_T]) -> list[_T]:
        return [op for op in self.ops if isinstance(op, kind)]


def wide(x: NDArray[Any]) -> NDArray[np.float64]:
    """A reference takes its sums in float64."""
    return x.astype(np.float64)
