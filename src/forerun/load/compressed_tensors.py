"""The integer matrices of compressed-tensors, llm-compressor's format: packed in words, or a byte each."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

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

_ROWS = 256  # of zero points to look through at a time


@dataclass(frozen=True)
class IntegerScheme:
    """How one of the config's groups of layers is quantized."""

    bits: int
    group_size: int  # -1 for a whole row
    symmetric: bool
    indexed: bool  # `weight_g_idx` lists each input's group


def integer_weights(table: TensorTable, schemes: Collection[IntegerScheme]) -> list[Weight]:
    """Each matrix's shapes tell which of the schemes it has."""
    packed = [f"{module}.weight" for module in table.stems(".weight_packed", ".weight_shape")]
    plain = [name for name, x in table.left.items() if x.dtype == "I8" and name.endswith(".weight")]
    return grouped_weights([_matrix(table, name, schemes) for name in dict.fromkeys(packed + plain)])


def _matrix(table: TensorTable, name: str, schemes: Collection[IntegerScheme]) -> GroupedMatrix:
    codes, columns, bits = _codes(table, name, {scheme.bits for scheme in schemes})
    schemes = [scheme for scheme in schemes if scheme.bits == bits] or schemes
    rows, scales = codes.rows, table.take(f"{name}_scale", FLOATS, axes=2)
    count = scales.shape[1]
    scales.require_shape(rows, count)

    index = zeros = None
    if f"{name}_g_idx" in table.left or all(scheme.indexed for scheme in schemes):
        index = table.take(f"{name}_g_idx", ["I32", "I64"])
    if f"{name}_zero_point" in table.left or not any(scheme.symmetric for scheme in schemes):
        zeros = table.take(f"{name}_zero_point", ["I32", "I8"])
        zeros.require_shape(rows if zeros.dtype == "I8" else -(-rows * bits // 32), count)
    groups = column_groups(columns, count, [scheme.group_size for scheme in schemes], scales, index)
    # Packed numbers have this added, to make them unsigned. Bytes are signed, and get it here.
    middle = np.uint8(2 ** (bits - 1))

    def points(start: int, stop: int) -> Bytes:
        if zeros is None:
            return np.full((stop - start, count), middle)
        if zeros.dtype == "I8":
            return zeros.read(start, stop).view(np.uint8) + middle
        together = 32 // bits  # outputs in a word
        words = zeros.read(start // together, -(-stop // together))
        return unpack(words.T, bits).T[start % together :][: stop - start]

    def read(start: int, stop: int) -> Rows:
        found = unpack(codes.read(start, stop), bits)[:, :columns]
        return found + middle if codes.dtype == "I8" else found, points(start, stop), scales.read(start, stop)

    every_point = (points(start, min(start + _ROWS, rows)) for start in range(0, rows, _ROWS))
    form = exact_form(bits, groups(), every_point, scales)
    return GroupedMatrix(name, (rows, columns), bits, form, groups, read)


def _codes(table: TensorTable, name: str, stated: Collection[int]) -> tuple[StoredTensor, int, int]:
    """The tensor, the matrix's columns, and the bits that each takes there."""
    if name in table.left and table.left[name].dtype == "I8":
        codes = table.take(name, ["I8"], axes=2)
        return codes, codes.shape[1], 8
    codes, shape = table.take(f"{name}_packed", ["I32"], axes=2), table.take(f"{name}_shape", ["I64", "I32"])
    shape.require_shape(2)
    rows, columns = shape.read()[0].tolist()
    shapes = {(rows, -(-columns * bits // 32)): bits for bits in sorted(stated)}
    if codes.shape not in shapes:
        raise codes.misshapen(" or ".join(map(str, shapes)))
    return codes, columns, shapes[codes.shape]
