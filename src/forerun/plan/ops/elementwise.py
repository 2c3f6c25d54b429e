"""The one op for activations, gates, scales, caps and sums."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.plan.ops.base import Op, Row, Tensor, wide


class Activation(Enum):
    """A function of one number, and perhaps of a constant. A backend knows each by its name."""

    SCALE = "scale"
    SOFTCAP = "softcap"
    SILU = "silu"
    GELU = "gelu"  # with tanh
    RELU2 = "relu2"
    SIGMOID = "sigmoid"

    def of(self, x: NDArray[Any], constant: float = 1.0) -> NDArray[np.float64]:
        return _MEANINGS[self](wide(x), float(np.float32(constant)))


_MEANINGS: dict[Activation, Callable[[NDArray[np.float64], float], NDArray[np.float64]]] = {
    Activation.SCALE: lambda x, c: x * c,
    Activation.SOFTCAP: lambda x, c: c * np.tanh(x / c),
    Activation.SILU: lambda x, c: x / (1 + np.exp(-x)),
    Activation.GELU: lambda x, c: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    Activation.RELU2: lambda x, c: np.maximum(x, 0) ** 2,
    Activation.SIGMOID: lambda x, c: 1 / (1 + np.exp(-x)),
}


@dataclass(frozen=True)
class Elementwise(Op):
    """function(x, constant) * times + plus"""

    x: Tensor
    function: Activation = Activation.SCALE
    constant: float = 1.0
    times: Tensor | None = None
    plus: Tensor | None = None

    def reference(self, row: Row) -> NDArray[Any]:
        out = self.function.of(row[self.x], self.constant) * (row[self.times] if self.times else 1)
        return out.astype(np.float32) + row[self.plus] if self.plus else out
