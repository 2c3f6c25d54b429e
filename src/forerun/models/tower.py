"""What vision towers share: layers padded to the sizes that the kernels take, and their batches."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from forerun.load.derived import padded_columns, padded_rows
from forerun.models.encoding import EncoderRecorder
from forerun.models.reader import CheckpointReader
from forerun.plan.batch import Segment
from forerun.plan.blocks import Floats
from forerun.plan.ops import Activation, Rope, Tensor
from forerun.plan.shapes import pages_for
from forerun.plan.weights import GROUP, Weight

PIXELS = "pixels"  # the input that holds a tile's patches

_HEAD_STEP = 16  # a head's size is a multiple of it
_ACTIVATIONS = {"gelu": Activation.GELU_ERF, "gelu_pytorch_tanh": Activation.GELU, "silu": Activation.SILU}


class TowerRecorder(EncoderRecorder):
    """Records a tower, which `plan` ends, or a projector, which `finish` ends. All padding is zeros."""

    def __init__(self, reader: CheckpointReader) -> None:
        super().__init__(bidirectional=True)
        self.reader = reader

    def activation(self, key: str, default: str) -> Activation:
        name = self.reader.config.get(key) or default
        if not isinstance(name, str) or name not in _ACTIVATIONS:
            raise self.reader.refusal(f"forerun lacks {key}={name!r:.40}; it runs {', '.join(_ACTIVATIONS)}")
        return _ACTIVATIONS[name]

    def head_size(self, width: int, heads: int) -> int:
        if width % heads or width // heads > 512:
            raise self.reader.refusal(
                f"its tower's width of {width} does not make {heads} heads of up to 512"
            )
        return width // heads

    def embedded(self, name: str, inputs: int, outputs: int, bias: bool = True) -> Tensor:
        """PIXELS times a matrix, in its stored type: 8 bits would cost a picture its faint detail."""
        weight, added = self.pair(name, outputs, inputs, bias)
        return self.product(self.input(PIXELS, _rounded(inputs)), precise(weight), added)

    def pair(self, name: str, outputs: int, inputs: int, bias: bool = True) -> tuple[Weight, Weight | None]:
        """A module's matrix and bias, as stored."""
        weight = self.reader.unaligned(f"{name}.weight", outputs, inputs)
        return weight, self.reader.weight(f"{name}.bias", outputs) if bias else None

    def product(
        self, x: Tensor, weight: Weight, bias: Weight | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """x may be padded, and the result is padded to whole groups."""
        rows = _rounded(weight.rows)
        weight = padded_rows(padded_columns(weight, x.width), weight.rows, rows)
        return self.matmul(x, weight, residual, bias and padded_rows(bias, bias.columns, rows))

    def linear(
        self,
        x: Tensor,
        name: str,
        outputs: int,
        bias: bool = True,
        residual: Tensor | None = None,
        inputs: int | None = None,
    ) -> Tensor:
        """`inputs` is the width that x has without its padding."""
        return self.product(x, *self.pair(name, outputs, inputs or x.width, bias), residual)

    def gated_linear(self, x: Tensor, gate: str, up: str, outputs: int, function: Activation) -> Tensor:
        stored = (self.reader.weight(f"{name}.weight", outputs, x.width) for name in (gate, up))
        gates, ups = (padded_rows(weight, outputs, _rounded(outputs)) for weight in stored)
        return self.gated_matmul(x, gates, ups, function)

    def normed(self, x: Tensor, name: str, eps: float, size: int | None = None) -> Tensor:
        """LayerNorm, over each run of `size`."""
        gain, bias = (self.reader.weight(f"{name}.{part}", size or x.width) for part in ("weight", "bias"))
        return self.layer_norm(x, gain, eps, bias)

    def heads(self, x: Tensor, weight: Weight, bias: Weight | None, size: int) -> Tensor:
        """Queries, keys or values, with each head of `size` padded at its end."""
        wider = _rounded(size, _HEAD_STEP)
        return self.matmul(x, padded_rows(weight, size, wider), bias=bias and padded_rows(bias, size, wider))

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, size: int, rope: Rope | None = None, scale: float | None = None
    ) -> Tensor:
        """Over the whole tile, with what `heads` gave. The result has no padding."""
        wider = _rounded(size, _HEAD_STEP)
        out = self.attention(q, k, v, wider, scale or 1 / math.sqrt(size), rope)
        return out if wider == size else self.slice(out, 0, size, out.width // wider)

    def pooled(self, x: Tensor, count: int) -> Tensor:
        """The mean of the `count` rows that lie side by side in x."""
        width = x.width // count
        total = self.slice(x, 0, width)
        for start in range(width, x.width, width):
            total = self.add(total, self.slice(x, start, start + width))
        return self.scale(total, 1 / count)


def precise(weight: Weight) -> Weight:
    """In its stored type, whatever type the others get."""
    return replace(weight, form=weight.stored)


def tile(inputs: Mapping[str, Floats], positions: NDArray[np.integer] | None = None) -> Segment:
    """A tower's batch. PIXELS is padded as `embedded` expects. `positions` are [patches, 3], for a rope."""
    patches, width = inputs[PIXELS].shape
    if spare := _rounded(width) - width:
        inputs = {**inputs, PIXELS: np.pad(inputs[PIXELS], ((0, 0), (0, spare)))}
    pages = list(range(pages_for(patches)))
    segment = Segment([0] * patches, 0, pages, [], 0, inputs=inputs, spans=[(0, patches)])
    return segment if positions is None else segment._replace(positions=positions.astype(np.int32))


def _rounded(size: int, step: int = GROUP) -> int:
    return size + -size % step
