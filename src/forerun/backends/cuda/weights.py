"""Weights packed without loss for the one matmul: bit planes and scales, each [groups, outputs, ...]."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from forerun.backends.cuda.gpu import Gpu, divide_up
from forerun.errors import ForerunError
from forerun.plan.weights import GROUP, QuantType, Weight, decode, encode, split

_PIECE = 1 << 22  # weights that a thread packs at a time
_LOADERS = 8
_FLOATS = {QuantType.F32: np.float32, QuantType.F16: np.float16, QuantType.BF16: np.int16}
_ARRAYS = ("codes", "highs", "scales", "sub_scales", "minima", "sub_minima")


class PackedMatrix:
    """One matrix, or a mixture's matrices of one role, each after the last along the axis of groups."""

    def __init__(self, gpu: Gpu, stack: Sequence[Weight]) -> None:
        first = stack[0]
        if any((each.shape, each.form) != (first.shape, first.form) for each in stack):
            raise ForerunError(f"the experts beside {first.name} differ in shape or type; use device=cpu")
        if first.columns % first.form.block:
            raise ForerunError(
                f"{first.name} has {first.columns} inputs, and a GPU needs a multiple of {first.form.block}"
            )
        self.form, self.outputs, self.groups = first.form, first.rows, first.columns // GROUP
        self.padded = divide_up(first.rows, gpu.tiles.outputs) * gpu.tiles.outputs
        self._stack, self._gpu = stack, gpu
        blocks = first.columns // self.form.block
        self._arrays = {
            name: gpu.zeros(len(stack) * blocks * part.size * self.padded, torch.from_numpy(part).dtype).view(
                len(stack), -1, self.padded, part.shape[2]
            )
            for name, part in _one_block(self.form).items()
        }
        uneven = self.form.quantized and (np.diff(_levels(self.form)) != 1).any()
        self._table = gpu.upload(_levels(self.form)) if uneven else None

    def load(self) -> None:
        rows = max(_PIECE // (self.groups * GROUP), 1)
        pieces = [(i, start) for i in range(len(self._stack)) for start in range(0, self.outputs, rows)]

        def pack(piece: tuple[int, int]) -> None:
            index, start = piece
            weight, stop = self._stack[index], min(start + rows, self.outputs)
            arrays = _packed(_converted(weight.read(start, stop), weight), self.form)
            with self._gpu.active():
                for name, array in arrays.items():
                    self._arrays[name][index, :, start:stop] = self._gpu.upload(array)

        with ThreadPoolExecutor(min(os.cpu_count() or 1, _LOADERS)) as loaders:
            list(loaders.map(pack, pieces))

    @property
    def arguments(self) -> tuple[Any, ...]:
        """The tail of a kernel's arguments."""
        codes, highs, *factors = (self._arrays.get(name) for name in _ARRAYS)
        assert codes is not None
        if self.form is QuantType.BF16:
            codes = codes.view(torch.bfloat16)
        scales = _one_block(self.form).get("scales")
        block = 1 if scales is None else self.form.block // GROUP // len(scales)
        lowest = int(_levels(self.form)[0]) if self.form.quantized else 0
        return codes, highs, self._table, *factors, self.padded, self.groups, block, lowest

    @property
    def constants(self) -> dict[str, int]:
        low, high = _planes(self.form)
        inner = _one_block(self.form).get("sub_scales")
        pieces = 1 if inner is None else len(inner) * GROUP // self.form.block
        return {"LOW": low, "HIGH": high, "PIECES": pieces}


class DeviceWeights:
    """What a backend and its companions hold once."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._matrices: dict[tuple[Weight, ...], PackedMatrix] = {}
        self._vectors: dict[Weight, torch.Tensor] = {}

    def matrix(self, *stack: Weight) -> PackedMatrix:
        if stack not in self._matrices:
            packed = PackedMatrix(self._gpu, stack)
            if not self._gpu.abstract:
                packed.load()
            self._matrices[stack] = packed
        return self._matrices[stack]

    def vector(self, weight: Weight) -> torch.Tensor:
        if weight not in self._vectors:
            self._vectors[weight] = self._gpu.upload(weight.floats())
        return self._vectors[weight]


def _converted(raw: NDArray[np.uint8], weight: Weight) -> NDArray[np.uint8]:
    return raw if weight.form is weight.stored else encode(decode(raw, weight.stored), weight.form)


def _zeros(form: QuantType) -> NDArray[np.uint8]:
    return np.zeros((1, form.nbytes(form.block)), np.uint8)


@cache
def _levels(form: QuantType) -> NDArray[np.int8]:
    return split(_zeros(form), form).levels


@cache
def _one_block(form: QuantType) -> dict[str, NDArray[Any]]:
    return _packed(_zeros(form), form)


def _planes(form: QuantType) -> tuple[int, int]:
    """A code's bits, as a power of two and the rest."""
    bits = len(_levels(form)).bit_length() - 1 if form.quantized else 8 * form.nbytes(1)
    low = 1 << bits.bit_length() - 1
    return low, bits - low


def _packed(raw: NDArray[np.uint8], form: QuantType) -> dict[str, NDArray[Any]]:
    """Each array is [groups or blocks, rows, bytes or 1]."""
    rows = len(raw)
    if not form.quantized:
        return {"codes": raw.view(_FLOATS[form]).reshape(rows, -1, GROUP).swapaxes(0, 1)}
    blocks, (low, high) = split(raw, form), _planes(form)
    codes = blocks.codes.reshape(rows, -1, GROUP).swapaxes(0, 1)
    arrays = {"codes": (codes ^ np.uint8(128)).view(np.int8) if low == 8 else _fields(codes, low)}
    if high:
        arrays["highs"] = _fields(codes >> np.uint8(low), high)
    wide = np.float32 if form in (QuantType.TERNARY_64, QuantType.TERNARY_128) else np.float16
    for name, kind in zip(_ARRAYS[2:], (wide, np.int8, np.float16, np.int8), strict=True):
        if (factors := getattr(blocks, name)) is not None:
            arrays[name] = (_exponents(factors) if form is QuantType.MXFP4 else factors.astype(kind)).T[
                ..., None
            ]
    return arrays


def _exponents(scales: NDArray[np.float32]) -> NDArray[np.uint8]:
    """MXFP4's scales as the file has them: 2 ** (byte - 128)."""
    return np.asarray(np.frexp(scales)[1] + 127, np.uint8)


def _fields(codes: NDArray[np.uint8], bits: int) -> NDArray[Any]:
    each = 8 // bits
    packed = np.zeros((*codes.shape[:2], GROUP // each), np.uint8)
    for i in range(each):
        packed |= (codes[..., i::each] & np.uint8(2**bits - 1)) << np.uint8(i * bits)
    return packed
