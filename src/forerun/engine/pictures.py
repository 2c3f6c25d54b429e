"""A prompt with pictures: its tokens, and which of them stand for whose rows.

To the cache, each of a picture's rows is a 128-bit digest of all its pixels and of the tower. So two pictures
differ from their first row, and the prefix tree, checkpoints and the disk need to know no more. Samplers and
draft models read the text without those rows.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.cache.table import KEY_BYTES
from forerun.models.vision import PictureLayout, PictureRuns

if TYPE_CHECKING:
    from PIL.Image import Image


class Viewable(Protocol):
    """A picture. Its `image` is read only if it has to be encoded."""

    @property
    def width(self) -> int: ...

    @property
    def height(self) -> int: ...

    @property
    def digest(self) -> str | bytes: ...

    @property
    def image(self) -> "Image": ...


@dataclass(frozen=True)
class PlacedPicture:
    source: Viewable
    runs: tuple[tuple[int, int], ...]  # [start, stop) among the prompt's tokens
    layout: PictureLayout
    key: int  # what the cache knows each of its rows by, in place of a token; no token is negative

    @classmethod
    def of(cls, source: Viewable, place: PictureRuns, tower: str) -> "PlacedPicture":
        """`tower` is the identity of all else that decides its rows."""
        content = repr((tower, source.width, source.height, source.digest)).encode()
        digest = hashlib.blake2b(content, digest_size=KEY_BYTES).digest()
        return cls(source, place.runs, place.layout, ~int.from_bytes(digest, "little"))

    @property
    def start(self) -> int:
        return self.runs[0][0]

    @property
    def stop(self) -> int:
        return self.runs[-1][1]

    def within(self, start: int, stop: int) -> Iterator[tuple[int, slice]]:
        """The parts of its runs that lie in these slots: the first slot, and which of its rows go there."""
        row = 0
        for first, end in self.runs:
            if (low := max(first, start)) < (high := min(end, stop)):
                yield low, slice(row + low - first, row + high - first)
            row += end - first


class PicturePrompt(list[int]):
    """Token ids, with the pictures that some of them stand for. A slice or a sum of it is only ids."""

    def __init__(self, tokens: Iterable[int], pictures: Sequence[PlacedPicture], tower: str) -> None:
        super().__init__(tokens)
        self.pictures = tuple(pictures)  # in order, and at least one
        self.tower = tower

    @property
    def runs(self) -> list[tuple[int, int]]:
        return [run for picture in self.pictures for run in picture.runs]

    def keys(self) -> list[int]:
        """As the cache knows it. Every row names its whole picture, so two pictures share not even a part."""
        keys = list(self)
        for picture in self.pictures:
            for start, stop in picture.runs:
                keys[start:stop] = [picture.key] * (stop - start)
        return keys

    def pictures_in(self, start: int, stop: int) -> list[PlacedPicture]:
        return [x for x in self.pictures if x.start < stop and start < x.stop]

    @property
    def shift(self) -> int:
        """After the last picture, a token's position less its slot. A grid takes only its longer side."""
        return sum(max(x.layout.grid) - x.layout.rows for x in self.pictures if x.layout.grid)

    @cached_property
    def positions(self) -> NDArray[np.int32] | None:
        """[tokens, 3], or None if they are those of a text."""
        if not (grids := [(x, x.layout.grid) for x in self.pictures if x.layout.grid]):
            return None
        steps = np.ones(len(self), np.int32)  # from each token's position to the next one's
        for picture, grid in grids:
            steps[picture.start : picture.stop] = 0
            steps[picture.stop - 1] = max(grid)
        positions = np.repeat((np.cumsum(steps, dtype=np.int32) - steps)[:, None], 3, axis=1)
        for picture, _ in grids:
            positions[picture.start : picture.stop] += picture.layout.offsets()
        return positions
