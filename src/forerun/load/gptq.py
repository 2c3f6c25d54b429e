"""GPTQ's and AWQ's matrices. Both are stored transposed, as `qweight`, `qzeros` and `scales`."""

import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.load.grouped import (
    Bytes,
    GroupedMatrix,
    Rows,
    column_groups,
    exact_form,
    grouped_weights,
    unpack,
)
from forerun.load.stored import FLOATS, StoredTensor, TensorTable
from forerun.plan.weights import Weight

_BAND_BYTES = 8 << 20  # of codes
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # which nibble of a word holds each of eight outputs

Band = tuple[NDArray[Any], ...]


@dataclass(frozen=True)
class GptqSettings:
    bits: Collection[int]  # several if layers differ; each matrix's shapes tell which it has
    group_sizes: Collection[int]
    awq: bool = False  # its words hold neighbouring outputs, where GPTQ's hold neighbouring inputs
    zeros_less_one: bool = False  # GPTQ's first format
    desc_act: bool = False  # inputs were grouped by their activations' size, as `g_idx` lists


class BandCache:
    """The band of outputs that each thread is reading.

    A few outputs are a few bytes of every line in the file, so reading each piece by itself would go over
    the whole tensor again and again.
    """

    def __init__(self) -> None:
        self._local = threading.local()

    def get(self, name: str, first: int, read: Callable[[int], Band]) -> Band:
        if getattr(self._local, "key", None) != (name, first):
            self.drop()
            self._local.band = read(first)
            self._local.key = name, first
        band: Band = self._local.band
        return band

    def drop(self) -> None:
        self._local.key = self._local.band = None


def gptq_weights(table: TensorTable, settings: GptqSettings) -> list[Weight]:
    bands, modules = BandCache(), table.stems(".qweight", ".qzeros")
    for module in modules:
        # AutoGPTQ long gave every layer a bias, of zeros where the model has none.
        bias = table.left.get(f"{module}.bias")
        if bias and not settings.awq and not bias.weight().floats().any():
            del table.left[bias.name]
    return grouped_weights([_matrix(table, module, settings, bands) for module in modules])


def _matrix(table: TensorTable, module: str, settings: GptqSettings, bands: BandCache) -> GroupedMatrix:
    codes, zeros = (table.take(f"{module}.{part}", ["I32"], axes=2) for part in ("qweight", "qzeros"))
    scales = table.take(f"{module}.scales", FLOATS, axes=2)
    indexed = settings.desc_act or f"{module}.g_idx" in table.left
    index = table.take(f"{module}.g_idx", ["I32", "I64"]) if indexed else None

    count, rows = scales.shape[0], codes.shape[1] * (8 if settings.awq else 1)
    scales.require_shape(count, rows)
    bits = next((bits for bits in settings.bits if rows * bits == 32 * zeros.shape[1]), None)
    if bits is None or zeros.shape[0] != count:
        raise zeros.misshapen(" or ".join(f"({count}, {rows * bits / 32:g})" for bits in settings.bits))
    if not settings.awq and codes.shape[0] * 32 % bits:
        raise codes.misshapen(f"whole {bits}-bit codes")
    columns = codes.shape[0] if settings.awq else codes.shape[0] * 32 // bits
    groups = column_groups(columns, count, settings.group_sizes, scales, index)
    form = exact_form(bits, groups(), (_zeros(x, bits, settings) for x in zeros.pieces()), scales)
    read = _reader(codes, zeros, scales, bits, settings, bands)
    return GroupedMatrix(f"{module}.weight", (rows, columns), bits, form, groups, read)


def _reader(
    codes: StoredTensor,
    zeros: StoredTensor,
    scales: StoredTensor,
    bits: int,
    settings: GptqSettings,
    bands: BandCache,
) -> Callable[[int, int], Rows]:
    rows = scales.shape[1]
    height = max(_BAND_BYTES * rows // codes.size // 64, 1) * 64
    together = 8 if settings.awq else 1  # outputs in a word of codes

    def band(first: int) -> Band:
        last = min(first + height, rows)
        points = _zeros(zeros.columns(first * bits // 32, last * bits // 32), bits, settings)
        return codes.columns(first // together, last // together), points.T, scales.columns(first, last).T

    def parts(start: int, stop: int) -> Iterator[Rows]:
        for first in range(start - start % height, stop, height):
            words, points, steps = bands.get(codes.name, first, band)
            top, bottom = max(start - first, 0), min(stop - first, height)
            if bottom == len(steps):
                bands.drop()
            found = (
                _awq_codes(words, top, bottom) if settings.awq else unpack(_turned(words, top, bottom), bits)
            )
            yield found, points[top:bottom], steps[top:bottom]

    def read(start: int, stop: int) -> Rows:
        found, points, steps = (np.concatenate(part) for part in zip(*parts(start, stop), strict=True))
        return found, points, steps

    return read


def _turned(words: NDArray[np.int32], start: int, stop: int) -> NDArray[np.int32]:
    """These columns as rows. The first copy is small, so the second stays in the CPU's cache."""
    return np.ascontiguousarray(words[:, start:stop].copy().T)


def _awq_codes(words: NDArray[np.int32], start: int, stop: int) -> Bytes:
    turned = _turned(words, start // 8, -(-stop // 8))
    out = np.empty((len(turned), 8, len(words)), np.uint8)
    for output, place in enumerate(_AWQ_PLACES):
        out[:, output] = turned >> 4 * place
    out &= 15
    return out.reshape(-1, len(words))[start % 8 :][: stop - start]


def _zeros(words: NDArray[np.int32], bits: int, settings: GptqSettings) -> Bytes:
    """[groups, words] to [groups, outputs]."""
    if settings.awq:
        return unpack(words, bits).reshape(-1, 8)[:, _AWQ_PLACES].reshape(len(words), -1)
    if not settings.zeros_less_one:
        return unpack(words, bits)
    if bits == 3:
        return unpack(words, bits) + np.uint8(1) & np.uint8(7)
    # GPTQModel subtracts from whole words, so a zero point of 0 has borrowed from its neighbour.
    return unpack(words.view("<u4") + np.uint32(0xFFFFFFFF // (2**bits - 1)), bits)
