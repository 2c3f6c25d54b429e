"""The quantized encodings of GGUF, each read without loss into one description.

The byte layouts are those of ggml (ggml-common.h); PQ2_0 and PTQ1_0 are those of PrismML's fork of it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Small = NDArray[Any]  # bytes that were shifted or masked, which NumPy's stubs take for wider integers

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # twice E2M1's values
_IQ1_LEVELS = (-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0)  # eighths: a trit, and a step up or down


@dataclass(frozen=True)
class Blocks:
    """A weight is (scale * sub_scale) * levels[code] + (minimum * sub_minimum), in float32.

    Each array is [rows, n], and an entry stands for columns / n neighbours: at least 16, but for `codes`.
    An absent factor is 1; without `minima` nothing is added.
    """

    codes: Bytes
    levels: NDArray[np.int8]  # 2 ** bits of them; consecutive integers, but for the IQ types and MXFP4
    scales: Floats  # exact in f16, but for the TERNARY forms and MXFP4, and a codebook's divisor
    sub_scales: NDArray[np.int8] | None = None
    minima: Floats | None = None  # exact in f16
    sub_minima: NDArray[np.int8] | None = None
    indices: NDArray[np.uint16] | None = None  # into the form's codebook, where the codes came from
    signs: Bytes | None = None  # the top bit of each code, if the codebook does not give it

    def floats(self) -> Floats:
        rows, columns = self.codes.shape
        steps = _times(self.scales, self.sub_scales)[..., None]
        values = self.levels[self.codes].reshape(rows, steps.shape[1], columns // steps.shape[1]) * steps
        if self.minima is not None:
            values += _times(self.minima, self.sub_minima)[..., None]
        return np.asarray(values.reshape(rows, columns), np.float32)


def _times(outer: Floats, inner: NDArray[np.int8] | None) -> Floats:
    return outer if inner is None else np.repeat(outer, inner.shape[1] // outer.shape[1], axis=1) * inner


@dataclass(frozen=True)
class Codebook:
    """A table of runs of 4-bit codes, which a form's blocks index. Its sub-scales are odd, up to 31."""

    name: str  # of the type in the gguf package, whose data it is
    divisor: int  # of the stored scale, so that levels and sub-scales are integers
    kept: bool = True  # whether memory holds the indices; if not, packing looks them up

    @cached_property
    def grid(self) -> Bytes:
        """[indices, 4 or 8]: the codes without their signs."""
        from gguf import quants  # slow to import, and few files need it

        kind = getattr(quants, self.name)
        kind.init_grid()
        return np.asarray(np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape)), np.uint8)

    @cached_property
    def entries(self) -> Bytes:
        """What `Blocks.indices` point at. IQ1's grid comes twice: moved up, and then moved down."""
        return np.vstack([self.grid, self.grid | np.uint8(8)]) if self.name == "IQ1_S" else self.grid


# A block a row: codes, then the fields of Blocks from `scales` on. With a codebook: indices, signs, scales
# and sub-scales.
Parts = tuple[NDArray[Any] | None, ...]


@dataclass(frozen=True)
class Encoding:
    block: int  # weights
    stored_bytes: int  # of a block
    packed_bytes: int  # of the same weights in memory, where fields are widened to be quick to read
    span: int  # activations that share a scale when they meet these weights
    levels: range | tuple[int, ...]
    parts: Callable[[Bytes], Parts]
    codebook: Codebook | None = None

    def split(self, raw: Bytes) -> Blocks:
        rows, blocks = len(raw), raw.shape[1] // self.stored_bytes
        parts: list[Any] = [
            None if part is None else part.reshape(rows, blocks * part.shape[1])
            for part in self.parts(raw.reshape(-1, self.stored_bytes))
        ]
        levels = np.array(self.levels, np.int8)
        if self.codebook is None:
            return Blocks(parts[0], levels, *parts[1:])
        indices, signs, scales, sub_scales = parts
        codes = self.codebook.entries[indices].reshape(rows, blocks * self.block)
        if signs is not None:
            codes = _joined(codes, signs, 3)
        return Blocks(codes, levels, scales / self.codebook.divisor, sub_scales, indices=indices, signs=signs)


def _half(b: Bytes, at: int) -> Floats:
    return b[:, at : at + 2].copy().view("<f2").astype(np.float32)


def _fields(b: Bytes, bits: int, run: int) -> Bytes:
    """For each `run` bytes: the lowest field of every byte, then the next field of every byte, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = b.reshape(len(b), b.shape[1] // run, 1, run) >> shifts & np.uint8(2**bits - 1)
    return np.asarray(fields.reshape(len(b), b.shape[1] * 8 // bits), np.uint8)


def _trits(b: Bytes, count: int) -> Bytes:
    """A byte is a fraction of 256, and its digits in base 3 are taken as `_fields` takes fields."""
    moved = np.hstack([b * np.uint8(3**digit) for digit in range(count)])
    return (moved.astype(np.uint16) * 3 >> 8).astype(np.uint8)


def _joined(low: Small, high: Small, shift: int = 4) -> Bytes:
    return np.asarray(low | high << np.uint8(shift), np.uint8)


def _five_bits(b: Bytes) -> Bytes:
    return _joined(_fields(b[:, 4:], 4, 16), _fields(b[:, :4], 1, 1))


def _centred(sub_scales: Bytes) -> NDArray[np.int8]:
    return sub_scales.view(np.int8) - np.int8(32)


def _q2_k(b: Bytes) -> Parts:
    both = _fields(b[:, :16], 4, 16).view(np.int8)
    return _fields(b[:, 16:80], 2, 32), _half(b, 80), both[:, :16], -_half(b, 82), both[:, 16:]


def _q3_k(b: Bytes) -> Parts:
    codes = _joined(_fields(b[:, 32:96], 2, 32), _fields(b[:, :32], 1, 32), 2)
    return codes, _half(b, 108), _centred(_joined(_fields(b[:, 96:104], 4, 8), _fields(b[:, 104:108], 2, 4)))


def _with_minima(b: Bytes, codes: Bytes) -> Parts:
    """Q4_K and Q5_K. Of eight 6-bit numbers, the last four keep their top bits above the first four."""
    first, nibbles = b[:, 4:12], _fields(b[:, 12:16], 4, 4)
    early, late = (first & 63).astype(np.int8), (nibbles | first >> 6 << 4).astype(np.int8)
    scales, minima = (np.hstack([early[:, at : at + 4], late[:, at : at + 4]]) for at in (0, 4))
    return codes, _half(b, 0), scales, -_half(b, 2), minima


def _q5_k(b: Bytes) -> Parts:
    return _with_minima(b, _joined(_fields(b[:, 48:], 4, 32), _fields(b[:, 16:48], 1, 32)))


def _q6_k(b: Bytes) -> Parts:
    codes = _joined(_fields(b[:, :128], 4, 64), _fields(b[:, 128:192], 2, 32))
    return codes, _half(b, 208), b[:, 192:208].view(np.int8)


def _iq4_xs(b: Bytes) -> Parts:
    sub_scales = _centred(_joined(_fields(b[:, 4:8], 4, 1), _fields(b[:, 2:4], 2, 1)))
    return _fields(b[:, 8:], 4, 16), _half(b, 0), sub_scales


def _base_three(b: Bytes) -> Parts:
    """TQ1_0, and PTQ1_0, which is half its size."""
    unit = (b.shape[1] - 2) // 13
    first, second, last, _ = np.split(b, [8 * unit, 12 * unit, 13 * unit], axis=1)
    return np.hstack([_trits(first, 5), _trits(second, 5), _trits(last, 4)]), _half(b, 13 * unit)


def _nibbles(b: Bytes) -> Parts:
    return _fields(b[:, 2:], 4, 16), _half(b, 0)


def _mxfp4(b: Bytes) -> Parts:
    return _fields(b[:, 1:], 4, 16), np.ldexp(np.float32(1), b[:, :1].astype(np.int32) - 128)


def _two_bits(b: Bytes) -> Parts:
    return _fields(b[:, 2:], 2, 1), _half(b, 0)


def _ternary(b: Bytes) -> Parts:
    return _fields(b[:, 4:], 2, 1), b[:, :4].copy().view("<f4")


def _bit_fields(b: Bytes, word: str, starts: range, bits: int) -> Bytes:
    """The fields that start at these bits of each little-endian word."""
    words = b.copy().view(word)
    fields = words[..., None] >> np.array(starts, words.dtype) & 2**bits - 1
    return np.asarray(fields.reshape(len(b), words.shape[1] * len(starts)), np.uint8)


def _indices(low: Small, high: Small | None = None) -> NDArray[np.uint16]:
    return np.asarray(low if high is None else high.astype(np.uint16) << 8 | low, np.uint16)


def _odd(numbers: Small) -> NDArray[np.int8]:
    return np.asarray(2 * numbers + 1, np.int8)


def _seven_signs(sevens: Small) -> Bytes:
    """An eighth sign makes the count of minuses even."""
    signs = _fields(sevens, 1, 1).reshape(*sevens.shape, 8)
    signs[..., 7] = signs.sum(axis=2) % 2
    return signs.reshape(len(sevens), 8 * sevens.shape[1])


def _iq1_s(b: Bytes) -> Parts:
    """A group's word has the high bits of its four indices, its sub-scale, and which way its trits move."""
    high, last = _bit_fields(b[:, 34:], "<u2", range(0, 12, 3), 3), b[:, 35::2] >> 4
    high = _joined(high, np.repeat(last >> 3, 4, axis=1), 3)
    return _indices(b[:, 2:34], high), None, _half(b, 0), _odd(last & 7)


def _iq1_m(b: Bytes) -> Parts:
    """Its scale is the top nibbles of the sub-scales' words."""
    scale = _half(_joined(b[:, 49::4] >> 4, b[:, 51::4] >> 4), 0)
    sub_scales = _odd(_bit_fields(b[:, 48:], "<u2", range(0, 12, 3), 3))
    return _indices(b[:, :32], _fields(b[:, 32:48], 4, 1)), None, scale, sub_scales


def _xxs(b: Bytes, low: Bytes, words: Bytes) -> Parts:
    """A group's word has its signs and its sub-scale."""
    signs = _seven_signs(_bit_fields(words, "<u4", range(0, 28, 7), 7))
    return _indices(low), signs, _half(b, 0), _odd(words[:, 3::4] >> 4)


def _iq2_xxs(b: Bytes) -> Parts:
    groups = b[:, 2:].reshape(len(b), 8, 2, 4)
    return _xxs(b, groups[:, :, 0].reshape(len(b), 32), groups[:, :, 1].reshape(len(b), 32))


def _iq3_xxs(b: Bytes) -> Parts:
    return _xxs(b, b[:, 2:66], b[:, 66:])


def _iq2_xs(b: Bytes) -> Parts:
    low, high = b[:, 2:66:2], b[:, 3:66:2]
    return _indices(low, high & 1), _seven_signs(high >> 1), _half(b, 0), _odd(_fields(b[:, 66:], 4, 1))


def _iq2_s(b: Bytes) -> Parts:
    indices = _indices(b[:, 2:34], _fields(b[:, 66:74], 2, 1))
    return indices, _fields(b[:, 34:66], 1, 1), _half(b, 0), _odd(_fields(b[:, 74:], 4, 1))


def _iq3_s(b: Bytes) -> Parts:
    indices = _indices(b[:, 2:66], _fields(b[:, 66:74], 1, 1))
    return indices, _fields(b[:, 74:106], 1, 1), _half(b, 0), _odd(_fields(b[:, 106:], 4, 1))


def _signed(*sizes: int) -> tuple[int, ...]:
    """Levels whose code is a size in three bits, under a sign."""
    return tuple(sign * size for sign in (1, -1) for size in (*sizes, *[0] * (8 - len(sizes))))


_IQ1_CODEBOOK, _IQ2_LEVELS = Codebook("IQ1_S", 8), _signed(8, 25, 43)
_IQ3_XXS_LEVELS, _IQ3_S_LEVELS = _signed(*range(4, 53, 8), 62), _signed(*range(1, 16, 2))
_TRITS = range(-1, 3)  # two bits also have room for 2, which Q2_0 allows

ENCODINGS = {
    "q8": Encoding(32, 34, 34, 32, range(-128, 128), lambda b: (b[:, 2:] ^ np.uint8(128), _half(b, 0))),
    "q4": Encoding(32, 18, 18, 32, range(-8, 8), _nibbles),
    "q4_1": Encoding(
        32, 20, 20, 32, range(16), lambda b: (_fields(b[:, 4:], 4, 16), _half(b, 0), None, _half(b, 2))
    ),
    "q5_0": Encoding(32, 22, 22, 32, range(-16, 16), lambda b: (_five_bits(b[:, 2:]), _half(b, 0))),
    "q5_1": Encoding(
        32, 24, 24, 32, range(32), lambda b: (_five_bits(b[:, 4:]), _half(b, 0), None, _half(b, 2))
    ),
    "q2_k": Encoding(256, 84, 100, 256, range(4), _q2_k),
    "q3_k": Encoding(256, 110, 114, 256, range(-4, 4), _q3_k),
    "q4_k": Encoding(256, 144, 148, 256, range(16), lambda b: _with_minima(b, _fields(b[:, 16:], 4, 32))),
    "q5_k": Encoding(256, 176, 180, 256, range(32), _q5_k),
    "q6_k": Encoding(256, 210, 210, 256, range(-32, 32), _q6_k),
    "iq4_nl": Encoding(32, 18, 18, 32, _IQ4_LEVELS, _nibbles),
    "iq4_xs": Encoding(256, 136, 138, 256, _IQ4_LEVELS, _iq4_xs),
    "tq1_0": Encoding(256, 54, 68, 128, _TRITS, _base_three),
    "tq2_0": Encoding(256, 66, 68, 128, _TRITS, lambda b: (_fields(b[:, :64], 2, 32), _half(b, 64))),
    "q2_0": Encoding(64, 18, 18, 64, _TRITS, _two_bits),
    "pq2_0": Encoding(128, 34, 34, 128, _TRITS, _two_bits),
    "ptq1_0": Encoding(128, 28, 34, 128, _TRITS, _base_three),
    "ternary_64": Encoding(64, 20, 20, 64, _TRITS, _ternary),
    "ternary_128": Encoding(128, 36, 36, 128, _TRITS, _ternary),
    "mxfp4": Encoding(32, 17, 17, 32, _FP4_LEVELS, _mxfp4),
    "iq1_s": Encoding(256, 50, 54, 256, _IQ1_LEVELS, _iq1_s, _IQ1_CODEBOOK),
    "iq1_m": Encoding(256, 56, 58, 256, _IQ1_LEVELS, _iq1_m, _IQ1_CODEBOOK),
    "iq2_xxs": Encoding(256, 66, 70, 256, _IQ2_LEVELS, _iq2_xxs, Codebook("IQ2_XXS", 8)),
    "iq2_xs": Encoding(256, 74, 78, 256, _IQ2_LEVELS, _iq2_xs, Codebook("IQ2_XS", 8)),
    "iq2_s": Encoding(256, 82, 82, 256, _IQ2_LEVELS, _iq2_s, Codebook("IQ2_S", 8)),
    "iq3_xxs": Encoding(256, 98, 102, 256, _IQ3_XXS_LEVELS, _iq3_xxs, Codebook("IQ3_XXS", 4)),
    "iq3_s": Encoding(256, 110, 134, 256, _IQ3_S_LEVELS, _iq3_s, Codebook("IQ3_S", 1, kept=False)),
}
