"""The tensors of safetensors files as they lie there, before any becomes a weight."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ForerunError
from forerun.load.derived import as_matrix
from forerun.load.weight_file import WeightFile
from forerun.plan.weights import QuantType, Weight, decode

FLOATS = ("BF16", "F16", "F32")
_NUMPY_TYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4", "I64": "<i8", "I32": "<i4", "I8": "i1"}
_NUMPY_TYPES |= dict.fromkeys(("U8", "F8_E4M3", "F8_E8M0"), "u1")
_PIECE = 1 << 20  # bytes
_GAP = 16 << 10  # bytes that are cheaper to read than to skip with another call


@dataclass(frozen=True)
class StoredTensor:
    """It reads as a matrix whose rows are its last axis."""

    name: str
    dtype: str  # by safetensors' name
    shape: tuple[int, ...]
    file: WeightFile
    offset: int
    size: int  # in bytes

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    def check_size(self) -> None:
        if self.size != math.prod(self.shape) * np.dtype(_NUMPY_TYPES[self.dtype]).itemsize:
            raise self.file.damaged(f"the size of {self.name!r} does not match its shape")
        self.file.require(self.offset + self.size)

    def misshapen(self, needed: object) -> ForerunError:
        return ForerunError(
            f"{self.file.path}: tensor {self.name!r} has the shape {self.shape}, but must have {needed}"
        )

    def require_shape(self, *shape: int) -> None:
        if self.shape != shape:
            raise self.misshapen(shape)

    def weight(self) -> Weight:
        """A tensor of plain floats."""
        if self.dtype not in FLOATS:
            raise ForerunError(
                f"{self.file.path}: tensor {self.name!r} has type {self.dtype!r}, which is not supported "
                f"unless a quantization_config explains it; use a checkpoint in {', '.join(FLOATS)}"
            )
        self.check_size()
        return self.file.weight(self.name, as_matrix(self.shape), QuantType[self.dtype], self.offset)

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """Rows [start, stop). BF16 comes as float32, and the 8-bit floats as their bytes."""
        return self._typed(self._bytes(start, self.rows if stop is None else stop))

    def pieces(self) -> Iterator[NDArray[Any]]:
        """All the rows, a few at a time."""
        return (self.read(*rows) for rows in self._runs())

    def columns(self, start: int, stop: int) -> NDArray[Any]:
        """Columns [start, stop) of every row."""
        width = self.size // self.rows
        first, last = (width // self.shape[-1] * column for column in (start, stop))
        out = np.empty((self.rows, last - first), np.uint8)
        if width - (last - first) > _GAP:
            for row in range(self.rows):
                out[row] = self.file.read(self.offset + row * width + first, last - first)
        else:
            for top, bottom in self._runs():
                out[top:bottom] = self._bytes(top, bottom)[:, first:last]
        return self._typed(out)

    def _runs(self) -> Iterator[tuple[int, int]]:
        step = max(_PIECE * self.rows // self.size, 1)
        return ((start, min(start + step, self.rows)) for start in range(0, self.rows, step))

    def _bytes(self, start: int, stop: int) -> NDArray[np.uint8]:
        width = self.size // self.rows
        return self.file.read(self.offset + start * width, (stop - start) * width).reshape(-1, width)

    def _typed(self, raw: NDArray[np.uint8]) -> NDArray[Any]:
        return decode(raw, QuantType.BF16) if self.dtype == "BF16" else raw.view(_NUMPY_TYPES[self.dtype])


class TensorTable:
    """A checkpoint's tensors. A quantization method takes out those that it makes its matrices of."""

    def __init__(self, source: str, tensors: dict[str, StoredTensor]) -> None:
        self.source = source  # for messages
        self.left = tensors

    def stems(self, *suffixes: str) -> list[str]:
        """What comes before the suffix, in the names that end in one."""
        found = (name.removesuffix(end) for name in self.left for end in suffixes if name.endswith(end))
        return list(dict.fromkeys(found))

    def take(self, name: str, dtypes: Sequence[str], axes: int | None = None) -> StoredTensor:
        """A tensor that must be there, of one of these types, and not empty."""
        if name not in self.left:
            raise ForerunError(
                f"{self.source}: the tensor {name!r} is missing, and a quantized matrix needs it; "
                "the checkpoint is incomplete"
            )
        tensor = self.left.pop(name)
        if tensor.dtype not in dtypes:
            raise ForerunError(
                f"{tensor.file.path}: tensor {name!r} has type {tensor.dtype!r}, but must have "
                f"{' or '.join(dtypes)}"
            )
        if axes not in (None, len(tensor.shape)):
            raise tensor.misshapen(f"{axes} axes")
        if 0 in tensor.shape:
            raise tensor.misshapen("no empty axis")
        tensor.check_size()
        return tensor
