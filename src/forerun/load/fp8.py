"""Matrices of 8-bit floats (E4M3) with a scale for the whole, for each row or for each block."""

import math
import re
from collections.abc import Collection
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ForerunError
from forerun.load.derived import as_matrix
from forerun.load.stored import FLOATS, StoredTensor, TensorTable
from forerun.load.weight_file import check_rows
from forerun.plan.weights import QuantType, Weight

Block = tuple[int, int]  # the rows and the columns that share a scale

_EXPONENTS = ("F8_E8M0", "U8")  # scales that are powers of two
_SHARD = re.compile(r"\.shard_\d+\.weight$")


def _e4m3() -> NDArray[np.float32]:
    """The value of each byte. There is no infinity, and one NaN of each sign."""
    exponent, fraction = np.divmod(np.arange(128), 8)
    sizes = np.ldexp(fraction + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10)
    sizes[-1] = np.nan
    return np.concatenate([sizes, -sizes]).astype(np.float32)


@cache
def _pairs() -> NDArray[np.uint64]:
    """The values of every two bytes. Looking them up is most of the work, and this halves it."""
    return _e4m3()[np.arange(1 << 16, dtype="<u2").view(np.uint8)].view(np.uint64)


def _decoded(raw: NDArray[np.uint8]) -> NDArray[np.float32]:
    if raw.shape[1] % 2:
        return _e4m3()[raw]
    return _pairs().take(raw.view("<u2"), mode="wrap").view(np.float32)


def fp8_weights(table: TensorTable, blocks: Collection[Block]) -> list[Weight]:
    """Every FP8 matrix, as float32. `blocks` are the sizes that the config states."""
    _share_scales(table)
    weights = []
    for name in [name for name, tensor in table.left.items() if tensor.dtype.startswith("F8_E")]:
        if name not in table.left or name.endswith(("_scale", "_scale_inv", "_zero_point")):
            continue
        matrix = table.take(name, ["F8_E4M3"])
        if len(matrix.shape) not in (2, 3):
            raise matrix.misshapen("2 or 3 axes")
        # Both multiply: the "inverse" is that of the factor that quantized the matrix.
        suffix = "_scale" if f"{name}_scale" in table.left else "_scale_inv"
        scales = table.take(name + suffix, FLOATS + _EXPONENTS)
        if f"{name}_zero_point" in table.left:
            zeros = table.take(f"{name}_zero_point", [*FLOATS, "F8_E4M3"])
            if any(piece.any() for piece in zeros.pieces()):
                raise ForerunError(f"{table.source}: forerun lacks FP8 with zero points, as {name!r} has")
        weights.append(_scaled(matrix, *_grid(matrix, scales, blocks)))
    return weights


def _share_scales(table: TensorTable) -> None:
    """A table that is cut into shards, as Qwen's of n-grams is, may have one scale for them all."""
    shards = (name for name, x in table.left.items() if x.dtype == "F8_E4M3" and _SHARD.search(name))
    wholes = {name: _SHARD.sub(".weight_scale", name) for name in shards}
    scales = {whole: table.left.pop(whole) for whole in set(wholes.values()) if whole in table.left}
    table.left |= {f"{name}_scale": scales[whole] for name, whole in wholes.items() if whole in scales}


def _grid(
    matrix: StoredTensor, scales: StoredTensor, blocks: Collection[Block]
) -> tuple[StoredTensor, Block]:
    """The scales as [experts, down, across], and the block that each stands for."""
    *stack, rows, columns = matrix.shape

    def grid(block: Block) -> tuple[int, ...]:
        return *stack, -(-rows // block[0]), -(-columns // block[1])

    def squeezed(shape: tuple[int, ...]) -> list[int]:
        return [size for size in shape if size != 1]

    stated = sorted({(min(down, rows), min(across, columns)) for down, across in blocks})
    fitting = [block for block in stated if grid(block) == scales.shape]
    if not fitting:
        # Files leave out these scales' axes of one. A stack of gates above ups may have one for each half.
        heights = {rows, 1, -(-rows // 2) if stack else 1}
        fitting = [(h, columns) for h in heights if squeezed(grid((h, columns))) == squeezed(scales.shape)]
    if len(fitting) != 1:
        shapes = [f"{grid(block)}, " for block in stated]
        raise scales.misshapen(f"{''.join(shapes)}one scale a row, or one a matrix")
    return replace(scales, shape=(math.prod(stack), *grid(fitting[0])[-2:])), fitting[0]


def _scaled(matrix: StoredTensor, scales: StoredTensor, block: Block) -> Weight:
    height, columns = matrix.shape[-2:]

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        check_rows(matrix.name, matrix.rows, start, stop)
        values = _decoded(matrix.read(start, stop))
        if start < stop:
            expert, row = np.divmod(np.arange(start, stop), height)  # each expert's blocks start afresh
            lines = expert * scales.shape[1] + row // block[0]
            factors = scales.read(int(lines[0]), int(lines[-1]) + 1)
            with np.errstate(all="ignore"):
                if scales.dtype in _EXPONENTS:
                    factors = np.ldexp(np.float32(1), factors.astype(np.int32) - 127)
                factors = np.repeat(factors.astype(np.float32), block[1], axis=1)[:, :columns]
                values *= factors if len(factors) in (1, len(lines)) else factors[lines - lines[0]]
        return values.view(np.uint8)

    return Weight(matrix.name, as_matrix(matrix.shape), QuantType.F32, QuantType.F32, read, origin="fp8")
