"""Where a request's pictures may come from: itself, and only if that is allowed, files and the web."""

import base64
import os
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, unquote_to_bytes

from forerun.errors import ForerunError
from forerun.load.picture import MOST_BYTES, Picture, check_bytes
from forerun.load.picture_formats import format_of
from forerun.load.text import printable

if TYPE_CHECKING:
    from forerun.load.picture_fetch import PictureFetcher

_DATA_URL = re.compile(r"\s*data:([^,]{0,256}),", re.IGNORECASE)
_SCHEME = re.compile(r"\s*([a-z][a-z0-9+.-]{1,15})://", re.IGNORECASE)
_BLANKS = b" \t\r\n"
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_SIGNATURES = ("iVBORw0KGg", "/9j/", "_9j_", "UklGR", "R0lGOD")  # how our formats begin, in base64
_INLINE = "send the picture itself, in base64"


class PictureSources:
    """One for each request. It reads a source once, however often the conversation is rendered.

    `paths` is for a caller whose files these are, and `hosts` are those that URLs may name.
    """

    def __init__(self, *, paths: bool = False, hosts: Sequence[str] = ()) -> None:
        self._paths, self._hosts = paths, hosts
        self._fetcher: PictureFetcher | None = None
        self._read: dict[int, tuple[object, Picture]] = {}  # by the id of the source, which is kept alive

    def picture(self, source: Any, name: str) -> Picture:
        """From bytes, a Pillow image, a path, a URL or base64."""
        if id(source) not in self._read:
            if self._paths and (path := _path_in(source)) is not None:
                name = f"{name} ({printable(path):.200})"
                picture = Picture(read_picture_file(path, name), name)
            else:
                picture = Picture(source if is_image(source) else self.data(source, name), name)
            self._read[id(source)] = source, picture
        return self._read[id(source)][1]

    def data(self, source: object, name: str) -> bytes:
        """The file that a source holds or links to."""
        if isinstance(source, bytes | bytearray | memoryview):
            return bytes(source)
        if not isinstance(source, str):
            forms = "a path, bytes or a Pillow image" if self._paths else "a data: URL or base64"
            raise ForerunError(f"{name} must be {forms}, not {type(source).__name__}")
        if start := _DATA_URL.match(source):
            return _of_data_url(start[1], source[start.end() :], name)
        scheme = _SCHEME.match(source)
        if scheme and scheme[1].lower() in ("http", "https"):
            return self._fetch(source.strip(), name)
        try:
            data = _of_base64(source, name)
            format_of(data, name)
        except ForerunError:
            if not _is_like_path(source):
                raise
            raise ForerunError(f"{name} is not base64, and no path is read here; {_INLINE}") from None
        return data

    def _fetch(self, url: str, name: str) -> bytes:
        from forerun.load.picture_fetch import PictureFetcher  # few requests need HTTP's client

        if self._paths:
            raise ForerunError(f"{name} is a URL; download it, and give its path or its bytes")
        self._fetcher = self._fetcher or PictureFetcher(self._hosts)
        return self._fetcher.fetch(url, name)


def is_image(value: object) -> bool:
    """Whether it is one of Pillow's. Until that has been imported, nothing is."""
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def read_picture_file(path: str | os.PathLike[str], name: str) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ForerunError(f"cannot read {name}: {getattr(error, 'strerror', error)}") from error
    check_bytes(len(data), name)
    return data


def data_url(picture: Picture) -> str:
    """Of one that came as a file."""
    data = picture.source
    assert isinstance(data, bytes)
    return f"data:image/{format_of(data, picture.name).lower()};base64,{base64.b64encode(data).decode()}"


def _path_in(source: object) -> str | None:
    if isinstance(source, os.PathLike):
        return os.fsdecode(source)
    if not isinstance(source, str) or _DATA_URL.match(source):
        return None
    if scheme := _SCHEME.match(source):
        if scheme[1].lower() != "file":
            return None
        path = unquote(source[scheme.end() :].removeprefix("localhost"))
        return path[1:] if path[:1] == "/" and os.path.splitdrive(path[1:])[0] else path  # /C:/ on Windows
    return None if source.startswith(_SIGNATURES) or len(source) > 4096 else source


def _is_like_path(text: str) -> bool:
    marked = text.startswith(("/", "~")) or any(mark in text[:4096] for mark in ".:\\")
    return marked and not text.startswith(_SIGNATURES)


def _of_data_url(media: str, rest: str, name: str) -> bytes:
    if media.lower().rstrip().endswith(";base64") or rest.startswith(_SIGNATURES):
        return _of_base64(rest, name)
    check_bytes(len(rest), name)
    return unquote_to_bytes(rest.encode(errors="replace"))


def _of_base64(text: str, name: str) -> bytes:
    """In either alphabet, with line breaks or none, and padded or not."""
    if "%" in text:  # a URL's escapes
        for escape, character in (("%2B", "+"), ("%2F", "/"), ("%3D", "="), ("%0A", ""), ("%0D", "")):
            text = text.replace(escape, character).replace(escape.lower(), character)
    digits = text.encode(errors="replace").translate(_FROM_URL_SAFE, _BLANKS).rstrip(b"=")
    check_bytes(len(digits) * 3 // 4, name)
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise ForerunError(f"{name} is not valid base64; encode the whole file again") from None
