"""Splitting a file's blocks into planes on the card, with no second description of each quantized type.

In most types, each bit of a plane is a bit of the block, or the XOR of a few. So splitting blocks that have
one bit set shows the whole function, and the card can then apply it to the bytes as the file has them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from forerun.backends.cuda.gpu import Gpu

_Splitter = Callable[[NDArray[np.uint8]], dict[str, NDArray[Any]]]


class _PlaneWires(NamedTuple):
    """A byte of the plane is `base`, with `flips` for each of its terms whose bit is set in the block."""

    base: torch.Tensor  # [bytes]
    places: torch.Tensor  # [terms, bytes]: the byte of the block that holds a term's bit
    shifts: torch.Tensor
    flips: torch.Tensor
    dtype: torch.dtype


class BlockWiring:
    def __init__(self, gpu: Gpu, split: _Splitter, block_bytes: int) -> None:
        self._block_bytes, self._planes = block_bytes, {}
        probes = np.packbits(np.eye(8 * block_bytes + 1, 8 * block_bytes, -1, np.uint8), 1, bitorder="little")
        for name, plane in split(probes).items():
            found = np.ascontiguousarray(plane).view(np.uint8)
            flips = found[1:] ^ found[0]
            bits = np.argsort(flips == 0, 0, kind="stable")[: np.count_nonzero(flips, 0).max()]
            parts = found[0], bits // 8, (bits % 8).astype(np.uint8), np.take_along_axis(flips, bits, 0)
            base, places, shifts, flipped = map(gpu.upload, parts)
            self._planes[name] = _PlaneWires(base, places, shifts, flipped, torch.from_numpy(plane).dtype)

    def planes(self, raw: torch.Tensor) -> dict[str, torch.Tensor]:
        """What the function gives for these rows of blocks."""
        blocks, planes = raw.view(-1, self._block_bytes), {}
        for name, wires in self._planes.items():
            plane = wires.base.repeat(len(blocks), 1)
            for places, shifts, flips in zip(wires.places, wires.shifts, wires.flips, strict=True):
                plane ^= (blocks.index_select(1, places) >> shifts & 1) * flips
            planes[name] = plane.view(len(raw), -1).view(wires.dtype)
        return planes
