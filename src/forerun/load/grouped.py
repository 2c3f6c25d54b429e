"""Matrices of small integers with a scale and a zero point for each group of inputs, as GPTQ's and AWQ's."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ForerunError
from forerun.load.stored import StoredTensor
from forerun.load.weight_file import check_rows
from forerun.plan.weights import GROUP, QuantType, Weight

Bytes = NDArray[np.uint8]
Rows = tuple[Bytes, Bytes, NDArray[Any]]  # codes [rows, columns], then zero points and scales [rows, groups]

# From the smallest. A block holds the integers from -n to n - 1, times a scale in f16.
_REACH = {QuantType.Q4: 8, QuantType.Q5_0: 16, QuantType.Q8: 128}
_FORMS = (*_REACH, QuantType.F32)


@dataclass(frozen=True)
class GroupedMatrix:
    """A weight is (code - zero point) * scale."""

    name: str
    shape: tuple[int, int]
    bits: int
    form: QuantType  # the smallest that holds it exactly
    groups: Callable[[], NDArray[np.integer]]  # each column's
    read: Callable[[int, int], Rows]


def grouped_weights(matrices: Sequence[GroupedMatrix]) -> list[Weight]:
    """The experts of a layer are multiplied as one stack, so they take the form that holds them all."""
    stacks = [re.sub(r"(?<=\.experts\.)\d+", "", matrix.name) for matrix in matrices]
    forms: dict[str, QuantType] = {}
    for stack, matrix in zip(stacks, matrices, strict=True):
        forms[stack] = max(forms.get(stack, matrix.form), matrix.form, key=_FORMS.index)
    return [_weight(matrix, forms[stack]) for stack, matrix in zip(stacks, matrices, strict=True)]


def exact_form(
    bits: int, groups: NDArray[np.integer], zeros: Iterable[Bytes], scales: StoredTensor
) -> QuantType:
    """The smallest packed form that loses nothing, or F32. `zeros` are all the zero points, in pieces."""
    if len(groups) % GROUP or np.ptp(groups.reshape(-1, GROUP), axis=1).any():
        return QuantType.F32
    with np.errstate(over="ignore"):
        if scales.dtype != "F16" and any((x.astype(np.float16) != x).any() for x in scales.pieces()):
            return QuantType.F32
    reach = max(max(int(piece.max()), 2**bits - int(piece.min())) for piece in zeros)
    return next((form for form in _REACH if reach <= _REACH[form]), QuantType.F32)


def column_groups(
    columns: int, count: int, sizes: Collection[int], scales: StoredTensor, index: StoredTensor | None
) -> Callable[[], NDArray[np.integer]]:
    """Which of `count` groups each column is in: as `index` lists, or else in runs of one of the `sizes`.

    A size of -1 is a whole row.
    """
    if index:
        index.require_shape(columns)
        listed = index.read()
        if listed.min() < 0 or listed.max() >= count:
            raise ForerunError(
                f"{index.file.path}: tensor {index.name!r} names a group that {scales.name!r} lacks"
            )
        return lambda: index.read()[0]
    counts = {size: -(-columns // size) for size in {min(s, columns) if s > 0 else columns for s in sizes}}
    fitting = [size for size in counts if counts[size] == count]
    if len(fitting) != 1:
        raise scales.misshapen(f"{' or '.join(map(str, sorted(counts.values())))} groups for each output")
    return lambda: np.arange(columns) // fitting[0]


def unpack(words: NDArray[Any], bits: int) -> Bytes:
    """Each row is a stream of `bits`-bit fields, from the lowest bit of its first word."""
    raw = np.ascontiguousarray(words).view(np.uint8)
    count = raw.shape[1] * 8 // bits
    if bits == 8:
        return raw
    if bits == 4:
        wide = raw.astype("<u2")
        return np.asarray((wide | wide << 4) & 0x0F0F, "<u2").view(np.uint8)
    # Eight fields fill `bits` bytes.
    eights = np.zeros((raw.size // bits, 4), np.uint8)
    eights[:, :bits] = raw.reshape(-1, bits)
    fields = eights.view("<u4") >> np.arange(0, 8 * bits, bits, dtype=np.uint32) & 2**bits - 1
    return np.asarray(fields, np.uint8).reshape(len(raw), count)


def _weight(matrix: GroupedMatrix, form: QuantType) -> Weight:
    rows, columns = matrix.shape

    def read(start: int, stop: int) -> Bytes:
        check_rows(matrix.name, rows, start, stop)
        if start == stop:
            return np.empty((0, form.nbytes(columns)), np.uint8)
        codes, zeros, scales = matrix.read(start, stop)
        groups = matrix.groups()[:: GROUP if form.quantized else 1]
        zeros, scales = zeros.take(groups, axis=1), scales.take(groups, axis=1)
        if form.quantized:
            return _blocks(codes, zeros, scales, form).reshape(stop - start, -1)
        with np.errstate(all="ignore"):
            return np.ascontiguousarray((codes.astype(np.float32) - zeros) * scales, "<f4").view(np.uint8)

    origin = None if form.quantized else f"int{matrix.bits}"
    return Weight(matrix.name, matrix.shape, form, form, read, origin)


def _blocks(codes: Bytes, zeros: Bytes, scales: NDArray[Any], form: QuantType) -> Bytes:
    """GGUF's blocks, from a zero point and a scale for each."""
    middle = np.uint8(0 if form is QuantType.Q8 else _REACH[form])  # Q8's codes are signed, and bytes wrap
    moves = middle - zeros
    if np.ptp(moves):
        codes = codes + np.repeat(moves.astype("<u8") * 0x0101010101010101, GROUP // 8, axis=1).view(np.uint8)
    elif moves[0, 0]:
        codes = codes + moves.astype(np.uint8)[0, 0]
    fields = [scales.astype("<f2")]
    if form is QuantType.Q5_0:
        fields.append(np.packbits(codes & 16, bitorder="little"))
        codes = codes & np.uint8(15)
    return join_fields(scales.size, [*fields, codes if form is QuantType.Q8 else nibbles(codes)])


def nibbles(codes: Bytes) -> Bytes:
    """Blocks of 32 codes to GGUF's [blocks, 16], where byte j holds code j, and code j + 16 above it."""
    words = np.ascontiguousarray(codes).view("<u8").reshape(-1, 4)
    return np.stack([words[:, j] | words[:, j + 2] << 4 for j in (0, 1)], axis=1).view(np.uint8)


def join_fields(count: int, fields: Sequence[NDArray[Any]]) -> Bytes:
    """`count` blocks, each with its share of every field. NumPy copies records faster than short rows."""
    kinds = [f"V{field.nbytes // count}" for field in fields]
    blocks = np.empty(count, ",".join(kinds))
    for number, (field, kind) in enumerate(zip(fields, kinds, strict=True)):
        blocks[f"f{number}"] = np.ascontiguousarray(field).reshape(-1).view(kind)
    return blocks.view(np.uint8)
