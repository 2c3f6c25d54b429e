"""From a picture's pixels to the patches that a vision tower reads."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from forerun.plan.blocks import Floats

if TYPE_CHECKING:
    from PIL.Image import Image

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's filters, by the numbers that a processor's config uses


@dataclass(frozen=True)
class Pixels:
    """A processor's way with 8-bit RGB. Pillow resizes in integers, and a table gives each level's value."""

    resample: int
    scale: float
    mean: tuple[float, ...]  # by channel
    deviation: tuple[float, ...]

    def resized(self, image: "Image", size: tuple[int, int]) -> "Image":
        """`size` is a width and a height."""
        return image if image.size == size else image.resize(size, self.resample)

    def patches(self, image: "Image", size: tuple[int, int], patch: int, block: int = 1) -> Floats:
        """The picture at this size as [patches, channel * y * x], in `block_order`."""
        rows, columns = (side // (patch * block) for side in size[::-1])
        levels = np.asarray(self.resized(image, size))[: rows * block * patch, : columns * block * patch]
        cut = levels.reshape(rows, block, patch, columns, block, patch, 3).transpose(6, 0, 3, 1, 4, 2, 5)
        scaled = (np.arange(256) * self.scale).astype(np.float32)  # rounded where transformers rounds
        out = np.empty((rows * columns * block**2, 3, patch**2), np.float32)
        for channel, (mean, deviation) in enumerate(zip(self.mean, self.deviation, strict=True)):
            table = (scaled - np.float32(mean)) / np.float32(deviation)
            out[:, channel] = table.take(cut[channel].reshape(len(out), -1))
        return out.reshape(len(out), -1)


def block_order(rows: int, columns: int, block: int) -> NDArray[np.intp]:
    """The patches of a grid, numbered row by row, listed one square of `block` by `block` at a time."""
    numbers = np.arange(rows * columns).reshape(rows // block, block, columns // block, block)
    return numbers.swapaxes(1, 2).ravel()
