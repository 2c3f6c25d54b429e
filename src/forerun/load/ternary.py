"""The formats of ternary matrices: transformers' quantization method `bitnet`, and GGUF's type I2_S."""

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ForerunError
from forerun.load.gguf_file import TensorInfo
from forerun.load.stored import StoredTensor, TensorTable
from forerun.load.weight_file import WeightFile, check_rows
from forerun.plan.weights import Weight, decode, ternary

I2_S = 36  # bitnet.cpp's type in GGUF
_I2_S_BLOCK = 128
_ROWS = 256  # to read at a time


@dataclass(frozen=True)
class PackedTrits:
    """transformers' bytes: bits 2i and 2i + 1 hold the i-th quarter of the rows, plus one."""

    name: str
    file: WeightFile
    offset: int
    shape: tuple[int, int]  # of the matrix

    def trits(self, start: int, stop: int) -> NDArray[np.int8]:
        check_rows(self.name, self.shape[0], start, stop)
        quarter, columns = self.shape[0] // 4, self.shape[1]
        out = np.empty((stop - start, columns), np.int8)
        for i in range(4):
            first, last = max(start, i * quarter), min(stop, (i + 1) * quarter)
            if first < last:
                raw = self.file.read(self.offset + (first - i * quarter) * columns, (last - first) * columns)
                out[first - start : last - start] = (raw >> 2 * i & 3).reshape(-1, columns)
        return out - np.int8(1)


def ternary_weights(table: TensorTable, online: bool, divides: bool) -> list[Weight]:
    """Every tensor. `online` matrices are yet to be rounded; the others' scale `divides` or multiplies."""
    source = table.source
    found = {name: _packed_or_plain(tensor) for name, tensor in table.left.items()}
    table.left.clear()

    tensors = {}
    for name, tensor in found.items():
        scale = found.get(f"{name}_scale")
        if isinstance(scale, Weight) and scale.shape == (1,) and len(tensor.shape) == 2 and not online:
            value = float(scale.floats()[0])
            tensors[name] = _scaled(tensor, 1 / value if value and divides else value, source)
        elif isinstance(tensor, PackedTrits):
            raise ForerunError(
                f"{source}: the packed tensor {name!r} needs one weight_scale, and offline mode"
            )
        elif online and name.endswith("_proj.weight") and len(tensor.shape) == 2:
            tensors[name] = _rounded(tensor, source)
        elif online or not name.endswith(".weight_scale"):
            tensors[name] = tensor
    return list(tensors.values())


def _packed_or_plain(tensor: StoredTensor) -> Weight | PackedTrits:
    if tensor.dtype != "U8" or len(tensor.shape) != 2 or 0 in tensor.shape:
        return tensor.weight()
    tensor.check_size()
    return PackedTrits(tensor.name, tensor.file, tensor.offset, (4 * tensor.shape[0], tensor.shape[1]))


def i2_s(entry: TensorInfo, name: str) -> Weight:
    """A byte holds weights j, j + 32, j + 64 and j + 96 of a block, from the top. One scale comes last."""
    if len(entry.shape) != 2 or 0 in entry.shape or entry.shape[1] % _I2_S_BLOCK:
        raise entry.file.damaged(f"tensor {entry.name!r} has the impossible shape {entry.shape}")
    rows, columns = entry.shape
    size, shifts = columns // 4, np.array([[6], [4], [2], [0]], np.uint8)

    def trits(start: int, stop: int) -> NDArray[np.int8]:
        check_rows(name, rows, start, stop)
        raw = entry.file.read(entry.offset + start * size, (stop - start) * size)
        codes = raw.reshape(-1, 1, _I2_S_BLOCK // 4) >> shifts & 3
        return codes.reshape(-1, columns).astype(np.int8) - np.int8(1)

    return ternary(
        name, (rows, columns), trits, float(entry.file.read(entry.offset + rows * size, 4).view("<f4")[0])
    )


def _scaled(tensor: Weight | PackedTrits, scale: float, source: str) -> Weight:
    if isinstance(tensor, PackedTrits):
        return ternary(tensor.name, tensor.shape, tensor.trits, scale)

    def trits(start: int, stop: int) -> NDArray[np.int8]:
        values = decode(tensor.read(start, stop), tensor.stored)
        if not np.array_equal(values, np.sign(values)):
            raise ForerunError(f"{source}: {tensor.name!r} has a weight_scale, but is not ternary")
        return values.astype(np.int8)

    return ternary(tensor.name, (tensor.rows, tensor.columns), trits, scale)


def _rounded(weight: Weight, source: str) -> Weight:
    """Training's own weights, divided by their mean size and rounded. That mean is kept in f16."""
    shape = weight.rows, weight.columns

    @cache
    def mean() -> np.float32:
        # Sums down the columns are elementwise, so they have the same bits on every CPU.
        totals = np.zeros(weight.columns)
        for start in range(0, weight.rows, _ROWS):
            rows = decode(weight.read(start, min(start + _ROWS, weight.rows)), weight.stored)
            totals += np.abs(rows).sum(axis=0, dtype=np.float64)
        size = math.fsum(totals) / max(math.prod(shape), 1)
        if not size < 65504:
            raise ForerunError(f"{source}: {weight.name!r} is out of range; the checkpoint is damaged")
        return np.float32(max(size, 1e-5))

    def trits(start: int, stop: int) -> NDArray[np.int8]:
        scaled = decode(weight.read(start, stop), weight.stored) * (np.float32(1) / mean())
        return np.asarray(np.rint(scaled).clip(-1, 1), np.int8)

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        return ternary(weight.name, shape, trits, float(np.float16(mean()))).read(start, stop)

    return replace(ternary(weight.name, shape, trits, 1.0), read=read)
