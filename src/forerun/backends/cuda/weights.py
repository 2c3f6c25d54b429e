"""Weights packed without loss for the one matmul: bit planes and scales, each [groups, outputs, ...].

A form that keeps its codebook indices has their low bytes as its codes, and a plane of signs.
"""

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
from forerun.plan.blocks import Blocks
from forerun.plan.weights import GROUP, QuantType, Weight, decode, encode, split

_PIECE = 1 << 22  # weights that a thread packs at a time
_LOADERS = 8
_FLOATS = {QuantType.F32: np.float32, QuantType.F16: np.float16, QuantType.BF16: np.int16}
_ARRAYS = ("codes", "highs", "signs", "scales", "sub_scales", "minima", "sub_minima")


class PackedMatrix:
    """One matrix, or a mixture's matrices of one role, each after the last along the axis of groups."""

    def __init__(self, gpu: Gpu, stack: Sequence[Weight], table: torch.Tensor | None) -> None:
        first = stack[0]
        if any((each.shape, each.form) != (first.shape, first.form) for each in stack):
            raise ForerunError(f"the experts beside {first.name} differ in shape or type; use device=cpu")
        if first.columns % first.form.block:
            raise ForerunError(
                f"{first.name} has {first.columns} inputs, and a GPU needs a multiple of {first.form.block}"
            )
        self.form, self.outputs, self.groups = first.form, first.rows, first.columns // GROUP
        self.padded = divide_up(first.rows, gpu.tiles.outputs) * gpu.tiles.outputs
        self._stack, self._gpu, self._table = stack, gpu, table
        blocks = first.columns // self.form.block
        self._arrays = {
            name: gpu.zeros(len(stack) * blocks * part.size * self.padded, torch.from_numpy(part).dtype).view(
                len(stack), -1, self.padded, part.shape[2]
            )
            for name, part in _one_block(self.form).items()
        }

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
        codes, highs, signs, *factors = (self._arrays.get(name) for name in _ARRAYS)
        assert codes is not None
        if self.form is QuantType.BF16:
            codes = codes.view(torch.bfloat16)
        scales = _one_block(self.form).get("scales")
        block = 1 if scales is None else self.form.block // GROUP // len(scales)
        lowest = int(_levels(self.form)[0]) if self.form.quantized else 0
        return codes, highs, signs, self._table, *factors, self.padded, self.groups, block, lowest

    @property
    def constants(self) -> dict[str, int]:
        low, high = _planes(self.form)
        inner = _zero_block(self.form).sub_scales if self.form.quantized else None
        pieces = 1 if inner is None else inner.size * GROUP // self.form.block
        entries = _kept_entries(self.form)
        entry = 0 if entries is None else entries.shape[1]
        return {"LOW": low, "HIGH": high, "ENTRY": entry, "PIECES": pieces, "DIVISOR": _divisor(self.form)}


class DeviceWeights:
    """What a backend and its companions hold once."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._matrices: dict[tuple[Weight, ...], PackedMatrix] = {}
        self._vectors: dict[Weight, torch.Tensor] = {}
        self._tables: dict[QuantType, torch.Tensor] = {}

    def matrix(self, *stack: Weight) -> PackedMatrix:
        if stack not in self._matrices:
            packed = PackedMatrix(self._gpu, stack, self._table(stack[0].form))
            if not self._gpu.abstract:
                packed.load()
            self._matrices[stack] = packed
        return self._matrices[stack]

    def vector(self, weight: Weight) -> torch.Tensor:
        if weight not in self._vectors:
            self._vectors[weight] = self._gpu.upload(weight.floats())
        return self._vectors[weight]

    def _table(self, form: QuantType) -> torch.Tensor | None:
        """The levels of each code, or of each codebook entry. Consecutive levels need none."""
        if form not in self._tables and form.quantized and (np.diff(_levels(form)) != 1).any():
            entries = _kept_entries(form)
            self._tables[form] = self._gpu.upload(
                _levels(form) if entries is None else _levels(form)[entries]
            )
        return self._tables.get(form)


def _converted(raw: NDArray[np.uint8], weight: Weight) -> NDArray[np.uint8]:
    return raw if weight.form is weight.stored else encode(decode(raw, weight.stored), weight.form)


def _zeros(form: QuantType) -> NDArray[np.uint8]:
    return np.zeros((1, form.nbytes(form.block)), np.uint8)


@cache
def _zero_block(form: QuantType) -> Blocks:
    return split(_zeros(form), form)


def _levels(form: QuantType) -> NDArray[np.int8]:
    return _zero_block(form).levels


def _kept_entries(form: QuantType) -> NDArray[np.uint8] | None:
    return form.codebook.entries if form.codebook and form.codebook.kept else None


def _divisor(form: QuantType) -> int:
    return form.codebook.divisor if form.codebook else 1


@cache
def _one_block(form: QuantType) -> dict[str, NDArray[Any]]:
    return _packed(_zeros(form), form)


def _planes(form: QuantType) -> tuple[int, int]:
    """A code's bits, as a power of two and the rest; or an index's, as a byte and the rest."""
    if (entries := _kept_entries(form)) is not None:
        return 8, len(entries).bit_length() - 9
    bits = len(_levels(form)).bit_length() - 1 if form.quantized else 8 * form.nbytes(1)
    low = 1 << bits.bit_length() - 1
    return low, bits - low


def _packed(raw: NDArray[np.uint8], form: QuantType) -> dict[str, NDArray[Any]]:
    """Each array is [groups or blocks, rows, bytes or 1]."""
    rows = len(raw)
    if not form.quantized:
        return {"codes": raw.view(_FLOATS[form]).reshape(rows, -1, GROUP).swapaxes(0, 1)}
    blocks, (low, high) = split(raw, form), _planes(form)

    def by_group(values: NDArray[Any], together: int = 1) -> NDArray[Any]:
        return values.reshape(rows, blocks.codes.shape[1] // GROUP // together, -1).swapaxes(0, 1)

    if blocks.indices is None or _kept_entries(form) is None:
        codes = by_group(blocks.codes)
        arrays = {"codes": (codes ^ np.uint8(128)).view(np.int8) if low == 8 else _fields(codes, low)}
    else:
        arrays = {"codes": by_group(blocks.indices).astype(np.uint8)}
        if blocks.signs is not None:
            arrays["signs"] = _fields(by_group(blocks.signs), 1)
        codes = by_group(blocks.indices, 2 if high == 1 else 1)  # so that their high bits fill a byte
    if high:
        arrays["highs"] = _fields((codes >> low).astype(np.uint8, copy=False), high)
    return arrays | {name: x.T[..., None] for name, x in _factors(blocks, form).items() if x is not None}


def _factors(blocks: Blocks, form: QuantType) -> dict[str, NDArray[Any] | None]:
    """Unsigned scales are exponents. Unsigned sub-scales are pairs of nibbles, n for 2n + 1."""
    scales: NDArray[Any] = blocks.scales
    if form is QuantType.MXFP4:
        scales = (np.frexp(scales)[1] + 127).astype(np.uint8)
    elif form not in (QuantType.TERNARY_64, QuantType.TERNARY_128):
        scales = (scales * _divisor(form)).astype(np.float16)
    sub_scales: NDArray[Any] | None = blocks.sub_scales
    if form.codebook and sub_scales is not None:
        sub_scales = _fields(sub_scales.view(np.uint8) >> np.uint8(1), 4)
    minima = None if blocks.minima is None else blocks.minima.astype(np.float16)
    return {"scales": scales, "sub_scales": sub_scales, "minima": minima, "sub_minima": blocks.sub_minima}


def _fields(codes: NDArray[np.uint8], bits: int) -> NDArray[Any]:
    each = 8 // bits
    packed = np.zeros((*codes.shape[:-1], codes.shape[-1] // each), np.uint8)
    for i in range(each):
        packed |= (codes[..., i::each] & np.uint8(2**bits - 1)) << np.uint8(i * bits)
    return packed
