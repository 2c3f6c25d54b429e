"""The one op for activations, gates, scales, caps and sums."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.plan.ops.base import Op, Row, Tensor, wide

SWIGLU_LIMIT = 7.0


class Activation(Enum):
    """A function of one number, and perhaps of a constant. A backend knows each by its name."""

    SCALE = "scale"
    SOFTCAP = "softcap"
    SILU = "silu"
    GELU = "gelu"  # with tanh
    GELU_ERF = "gelu_erf"  # the exact one
    RELU2 = "relu2"
    SIGMOID = "sigmoid"
    CLAMPED_SWIGLU = "clamped_swiglu"  # gpt-oss's, which also bounds what it gates, and adds 1 to that
    ROOT_SIGMOID = "root_sigmoid"  # the sigmoid of a square root that keeps the sign
    AT_LEAST = "at_least"
    AT_MOST = "at_most"

    def of(
        self, x: NDArray[Any], constant: float = 1.0, times: NDArray[Any] | float = 1.0
    ) -> NDArray[np.float64]:
        if self is Activation.CLAMPED_SWIGLU:
            times = np.clip(times, -SWIGLU_LIMIT, SWIGLU_LIMIT) + 1
        return _MEANINGS[self](wide(x), float(np.float32(constant))) * times


_MEANINGS: dict[Activation, Callable[[NDArray[np.float64], float], NDArray[np.float64]]] = {
    Activation.SCALE: lambda x, c: x * c,
    Activation.SOFTCAP: lambda x, c: c * np.tanh(x / c),
    Activation.SILU: lambda x, c: x / (1 + np.exp(-x)),
    Activation.GELU: lambda x, c: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    Activation.GELU_ERF: lambda x, c: x / 2 * (1 + np.vectorize(math.erf, [float])(x / np.sqrt(2))),
    Activation.RELU2: lambda x, c: np.maximum(x, 0) ** 2,
    Activation.SIGMOID: lambda x, c: 1 / (1 + np.exp(-x)),
    Activation.CLAMPED_SWIGLU: lambda x, c: (y := np.minimum(x, SWIGLU_LIMIT)) / (1 + np.exp(-1.702 * y)),
    Activation.ROOT_SIGMOID: lambda x, c: 1 / (1 + np.exp(-np.sign(x) * np.sqrt(np.maximum(abs(x), 1e-6)))),
    Activation.AT_LEAST: lambda x, c: np.maximum(x, c),
    Activation.AT_MOST: lambda x, c: np.minimum(x, c),
}


@dataclass(frozen=True)
class Elementwise(Op):
    """function(x, constant) * times + plus. Beside `times`, x may have one number for each run of it."""

    x: Tensor
    function: Activation = Activation.SCALE
    constant: float = 1.0
    times: Tensor | None = None
    plus: Tensor | None = None

    def width(self) -> int:
        return (self.times or self.x).width

    def reference(self, row: Row) -> NDArray[Any]:
        x = np.repeat(row[self.x], self.out.width // self.x.width)
        out = self.function.of(x, self.constant, row[self.times] if self.times else 1)
        return out.astype(np.float32) + row[self.plus] if self.plus else out
