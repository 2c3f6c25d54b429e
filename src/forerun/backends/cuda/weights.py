"""Weights packed without loss for the one matmul: [tiles of 16 outputs, records, bytes].

A form that keeps its codebook indices has their low bytes as its codes, and a plane of signs.
"""

import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from forerun.backends.cuda.gpu import Gpu, divide_up
from forerun.backends.cuda.kernels import records
from forerun.backends.cuda.kernels.records import Packing
from forerun.backends.cuda.wiring import BlockWiring
from forerun.errors import ForerunError
from forerun.plan.blocks import Blocks
from forerun.plan.weights import GROUP, QuantType, Weight, decode, encode, split

_TILE = records.TILE.value
_PIECE = 1 << 23  # weights that a thread packs at a time
_LOADERS = 8
_FLOATS = {QuantType.F32: "fp32", QuantType.F16: "fp16", QuantType.BF16: "bf16"}
_SCALES = {1: "uint8", 2: "fp16", 4: "fp32"}  # by their size
_UNWIRED = QuantType.TQ1_0, QuantType.PTQ1_0, QuantType.IQ3_S  # digits in base 3, and a table's entries


class PackedMatrix:
    """One matrix, or a mixture's matrices of one role, each after the last."""

    def __init__(self, gpu: Gpu, stack: Sequence[Weight], levels: torch.Tensor | None) -> None:
        first = stack[0]
        if any((each.shape, each.form) != (first.shape, first.form) for each in stack):
            raise ForerunError(f"the experts beside {first.name} differ in shape or type; use device=cpu")
        if first.columns % first.form.block:
            raise ForerunError(
                f"{first.name} has {first.columns} inputs, and a GPU needs a multiple of {first.form.block}"
            )
        self.form, self.outputs, self.groups = first.form, first.rows, first.columns // GROUP
        self._stack, self._gpu, self.levels, self.packing = stack, gpu, levels, _packing(first.form)
        self.records = divide_up(self.groups, self.packing.groups)
        shape = len(stack), divide_up(first.rows, _TILE), self.records, self.packing.size
        self.data = gpu.zeros(math.prod(shape), torch.uint8).view(shape)

    def load(self, wiring: BlockWiring | None) -> None:
        """With a wiring, the host only reads the bytes."""
        rows = divide_up(_PIECE, self.groups * GROUP * _TILE) * _TILE
        pieces = [(i, start) for i in range(len(self._stack)) for start in range(0, self.outputs, rows)]

        def pack(piece: tuple[int, int]) -> None:
            index, start = piece
            weight = self._stack[index]
            raw = _converted(weight.read(start, min(start + rows, self.outputs)), weight)
            with self._gpu.active():
                if wiring:
                    planes = wiring.planes(self._gpu.upload(raw))
                else:
                    planes = {name: self._gpu.upload(x) for name, x in _planes(raw, self.form).items()}
                packed = torch.cat([*_packed(planes, self.form, self.groups).values()], 2)
                self.data[index, start // _TILE :][: len(packed)] = packed

        with ThreadPoolExecutor(min(os.cpu_count() or 1, _LOADERS)) as loaders:
            list(loaders.map(pack, pieces))


class DeviceWeights:
    """What a backend and its companions hold once."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._matrices: dict[tuple[Weight, ...], PackedMatrix] = {}
        self._vectors: dict[Weight, torch.Tensor] = {}
        self._tables: dict[QuantType, torch.Tensor] = {}
        self._wirings: dict[QuantType, BlockWiring] = {}

    def matrix(self, *stack: Weight) -> PackedMatrix:
        if stack not in self._matrices:
            packed = PackedMatrix(self._gpu, stack, self._table(stack[0].form))
            if not self._gpu.abstract:
                packed.load(self._wiring(packed.form))
            self._matrices[stack] = packed
        return self._matrices[stack]

    def vector(self, weight: Weight) -> torch.Tensor:
        if weight not in self._vectors:
            self._vectors[weight] = self._gpu.upload(weight.floats())
        return self._vectors[weight]

    def _wiring(self, form: QuantType) -> BlockWiring | None:
        if form not in self._wirings and form.quantized and form not in _UNWIRED:
            self._wirings[form] = BlockWiring(self._gpu, partial(_planes, form=form), form.nbytes(form.block))
        return self._wirings.get(form)

    def _table(self, form: QuantType) -> torch.Tensor | None:
        """The levels of each entry of its codebook, if it keeps one."""
        if form not in self._tables and (entries := _kept_entries(form)) is not None:
            self._tables[form] = self._gpu.upload(_levels(form)[entries])
        return self._tables.get(form)


def _converted(raw: NDArray[np.uint8], weight: Weight) -> NDArray[np.uint8]:
    return raw if weight.form is weight.stored else encode(decode(raw, weight.stored), weight.form)


def _zeros(form: QuantType) -> NDArray[np.uint8]:
    return np.zeros((1, form.nbytes(form.block)), np.uint8)


@cache
def _levels(form: QuantType) -> NDArray[np.int8]:
    return split(_zeros(form), form).levels


def _kept_entries(form: QuantType) -> NDArray[np.uint8] | None:
    return form.codebook.entries if form.codebook and form.codebook.kept else None


def _bits(form: QuantType) -> tuple[int, int]:
    """A code's bits, as a power of two and the rest; or an index's, as a byte and the rest."""
    if (entries := _kept_entries(form)) is not None:
        return 8, len(entries).bit_length() - 9
    bits = len(_levels(form)).bit_length() - 1
    low = 1 << bits.bit_length() - 1
    return low, bits - low


def _is_signed(form: QuantType) -> bool:
    """Whether its levels are those of two's complement, which the codes then are."""
    half = len(_levels(form)) // 2
    return np.array_equal(_levels(form), range(-half, half))


def _groups(form: QuantType) -> int:
    """Of a record: whole blocks, and enough to fill the bytes of every plane."""
    return max(form.block // GROUP, *(8 // n for n in _bits(form) if n)) if form.quantized else 1


@cache
def _packing(form: QuantType) -> Packing:
    planes = _planes(_zeros(form), form)
    packed = _packed({name: torch.from_numpy(x) for name, x in planes.items()}, form, form.block // GROUP)
    *starts, size = accumulate(x.shape[2] for x in packed.values())
    if not form.quantized:
        return Packing(1, size, _FLOATS[form], 8 * form.nbytes(1))
    (low, high), levels, entries = _bits(form), _levels(form), _kept_entries(form)
    signed, consecutive, groups = _is_signed(form), (np.diff(levels) == 1).all(), form.block // GROUP
    inner = split(_zeros(form), form).sub_scales
    return Packing(
        _groups(form),
        size,
        _SCALES[planes["scales"].itemsize],
        low,
        high,
        lowest=int(levels[0]) if consecutive and not signed else 0,
        raised=8 - low - high if signed else 0,
        table=() if consecutive or entries is not None else tuple(levels.view("<u4").tolist()),
        entry=0 if entries is None else entries.shape[1],
        block=groups // planes["scales"].size,
        pieces=1 if inner is None else inner.size // groups,
        divisor=form.codebook.divisor if form.codebook else 0,
        **dict(zip(list(packed)[1:], starts, strict=True)),
    )


def _planes(raw: NDArray[np.uint8], form: QuantType) -> dict[str, NDArray[Any]]:
    """Each is [rows, numbers]."""
    if not form.quantized:
        return {"codes": raw.view(f"i{form.nbytes(1)}")}
    blocks = split(raw, form)
    if blocks.indices is None or _kept_entries(form) is None:
        planes = {"codes": blocks.codes, **_factors(blocks, form)}
    else:
        planes = {"codes": blocks.indices.view(np.int16), "signs": blocks.signs, **_factors(blocks, form)}
    return {name: x for name, x in planes.items() if x is not None}


def _factors(blocks: Blocks, form: QuantType) -> dict[str, NDArray[Any] | None]:
    """A scale of one byte is an exponent. Sub-scales have 128 added, or are nibbles, n for 2n + 1."""
    scales: NDArray[Any] = blocks.scales
    if form is QuantType.MXFP4:
        scales = (np.frexp(scales)[1] + 127).astype(np.uint8)
    elif form not in (QuantType.TERNARY_64, QuantType.TERNARY_128):
        scales = (scales * (form.codebook.divisor if form.codebook else 1)).astype(np.float16)
    sub_scales, sub_minima = (
        None if x is None else x.view(np.uint8) ^ np.uint8(128)
        for x in (blocks.sub_scales, blocks.sub_minima)
    )
    if form.codebook and sub_scales is not None:
        halved = sub_scales >> np.uint8(1) & np.uint8(15)
        sub_scales = halved[:, ::2] | halved[:, 1::2] << np.uint8(4)
    minima = None if blocks.minima is None else blocks.minima.astype(np.float16)
    return {"scales": scales, "sub_scales": sub_scales, "minima": minima, "sub_minima": sub_minima}


def _packed(planes: dict[str, torch.Tensor], form: QuantType, groups: int) -> dict[str, torch.Tensor]:
    """Each plane as [tiles, records, bytes], in the order of `kernels.records`. The device does this work."""
    tiles, count = divide_up(len(planes["codes"]), _TILE), divide_up(groups, _groups(form))
    packed = {}
    for name, plane in planes.items():
        columns = plane.shape[1] * count * _groups(form) // groups
        padded = torch.nn.functional.pad(plane, (0, columns - plane.shape[1], 0, tiles * _TILE - len(plane)))
        # Its axes: tile, record, the numbers of an output, g, and output g or g + 8.
        x = padded.view(tiles, 2, 8, count, -1).permute(0, 3, 4, 2, 1)
        if name not in ("codes", "signs"):
            packed[name] = x
        elif not form.quantized:
            near, sheets = 2 if form is QuantType.BF16 else 1, form.nbytes(1)
            packed[name] = torch.unflatten(x, 2, (sheets, -1, 4, near)).permute(0, 1, 2, 6, 4, 3, 7, 5)
        else:
            runs = 1 if x.shape[2] == 4 * _groups(form) else 2
            x = torch.unflatten(x, 2, (_groups(form), 4, runs, -1)).permute(0, 1, 2, 6, 3, 4, 7, 5)
            low, high = _bits(form) if name == "codes" else (1, 0)
            x = x ^ len(_levels(form)) // 2 if _is_signed(form) else x
            packed[name] = _fields(x, low)
            if high:
                packed["highs"] = _fields(x >> low, high)
    return {name: x.reshape(tiles, count, -1).contiguous().view(torch.uint8) for name, x in packed.items()}


def _fields(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Neighbouring groups share a byte, the first lowest."""
    groups = torch.unflatten((codes & 2**bits - 1).to(torch.uint8), 2, (-1, 8 // bits))
    packed = groups[:, :, :, 0]
    for i in range(1, 8 // bits):
        packed = packed | groups[:, :, :, i] << i * bits
    return packed
