"""A picture as people have it, and the upright 8-bit RGB pixels that it shows."""

import hashlib
import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from forerun.errors import ForerunError
from forerun.load.picture_formats import format_of
from forerun.load.text import one_line

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_BYTES = 32 << 20  # in a file
MOST_PIXELS = 80_000_000
LONGEST_SIDE = 65_535  # as in JPEG

_MOST_SCANS = 256  # of a progressive JPEG, which has about ten. Each is a pass over all the pixels.
_ORIENTATION = 0x0112  # EXIF's tag
# By its value, what sets the picture upright. Those from 5 on swap the sides.
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_LARGE = 1 << 22  # pixels
_ONE_LARGE = threading.Lock()  # or each thread that serves requests could hold a gigabyte


class Picture:
    """A file's header is checked at once. Its pixels are decoded when they are asked for, and never kept.

    `name` is what errors call it.
    """

    def __init__(self, source: "bytes | Image", name: str = "the picture") -> None:
        self.name = name
        self._digest: bytes | None = None
        with self._blamed():
            if isinstance(source, bytes):
                check_bytes(len(source), name)
                self.source: bytes | Image = source
                self._orientation, size = self._header(source)
            else:
                self._check_size(*source.size)
                if source.mode == "F":
                    raise ForerunError(f"{name} holds floats, of no known range; convert it to 8 bits")
                source.load()
                self.source = _clean(source, _orientation_of(source)).copy()  # its owner may draw on
                self._orientation, size = 1, self.source.size
        self.width, self.height = self.size = (size[1], size[0]) if self._orientation >= 5 else size

    @property
    def image(self) -> "Image":
        """Decoded anew each time."""
        if not isinstance(self.source, bytes):
            return self.source
        with self._blamed():
            image = self._opened(self.source)
            image.load()
            return _clean(image, self._orientation)

    @property
    def digest(self) -> bytes:
        """Of its pixels, whatever file they came in. A file that was seen lately is not decoded again."""
        if self._digest is None:
            known = (
                _digest_for(hashlib.sha256(self.source).digest()) if isinstance(self.source, bytes) else []
            )
            if not known:
                with _ONE_LARGE if self.width * self.height > _LARGE else nullcontext():
                    known.append(_digest_of(self.image))
            self._digest = known[0]
        return self._digest

    def _opened(self, data: bytes) -> Any:
        """By the one decoder that its first bytes name. `Image.open` would try all of Pillow's."""
        kind = format_of(data, self.name)
        return getattr(import_module(f"PIL.{kind}ImagePlugin"), f"{kind}ImageFile")(io.BytesIO(data))

    def _header(self, data: bytes) -> tuple[int, tuple[int, int]]:
        """Its orientation and stored size. This also finds all the damage that shows without decoding."""
        image = self._opened(data)
        self._check_size(*image.size)
        if image.format == "JPEG":
            end = data.find(b"\xff\xd9", start := image.fp.tell())
            if end < 0:
                raise EOFError("it is cut short")
            if data.count(b"\xff\xda", start, end) > _MOST_SCANS:
                raise ForerunError(f"{self.name} has over {_MOST_SCANS} scans; save it as a plain JPEG")
        found = _orientation_of(image), image.size
        image.verify()  # a PNG's checksums
        return found

    def _check_size(self, width: int, height: int) -> None:
        if width * height > MOST_PIXELS or max(width, height) > LONGEST_SIDE:
            raise ForerunError(
                f"{self.name} has {width:,} by {height:,} pixels, and the limit is {MOST_PIXELS:,} in all "
                f"and {LONGEST_SIDE:,} on a side; scale it down"
            )
        if not width or not height:
            raise ForerunError(f"{self.name} has no pixels")

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except (ForerunError, MemoryError, ImportError):
            raise
        except Exception as error:  # Pillow's decoders raise a dozen kinds
            raise ForerunError(f"{self.name} is damaged ({one_line(error)}); save it again") from error


def check_bytes(count: int, name: str) -> None:
    if count > MOST_BYTES:
        raise ForerunError(f"{name} is over the limit of {MOST_BYTES >> 20} MiB; scale it down")


def _orientation_of(image: "Image") -> int:
    from PIL.Image import Image

    try:
        stated = Image.getexif(image).get(_ORIENTATION)  # PNG's own method would decode the pixels
    except Exception:  # viewers show such a picture as it is stored
        return 1
    return stated if isinstance(stated, int) and stated in _TURNS else 1


def _clean(image: "Image", orientation: int) -> "Image":
    from PIL import Image

    if image.mode.startswith("I"):
        image = _in_8_bits(image)
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    return image.transpose(Image.Transpose[_TURNS[orientation]]) if orientation in _TURNS else image


def _in_8_bits(image: "Image") -> "Image":
    """Pillow would clip grey of 16 bits to white. Its mode I holds either 8 or 16."""
    from PIL import Image

    values = np.asarray(image)
    shift = 0 if image.mode == "I" and values.max() < 256 else 8
    grey = (values >> shift).clip(0, 255).astype(np.uint8)
    if (clear := image.info.get("transparency")) is not None:
        grey[values == clear] = 255
    return Image.fromarray(grey)


@lru_cache(maxsize=4096)
def _digest_for(file_digest: bytes) -> list[bytes]:
    """Empty until the file has been decoded. A chat sends all its pictures again with each question."""
    return []


def _digest_of(image: "Image") -> bytes:
    width, height = image.size
    digest, step = hashlib.sha256(b"%d %d " % image.size), max(_LARGE // width, 1)
    for top in range(0, height, step):
        digest.update(image.crop((0, top, width, min(top + step, height))).tobytes())
    return digest.digest()
