"""Finds the pictures among a message's parts, in any protocol's spelling, and reads their headers."""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from forerun.chat.conversation import is_picture_part
from forerun.chat.history import is_result, text_of
from forerun.chat.template import Messages
from forerun.errors import ForerunError
from forerun.load.picture import Picture
from forerun.load.picture_sources import PictureSources, is_image

MOST_PICTURES = 100  # in a conversation
MOST_PIXELS_IN_ALL = 1_000_000_000
PARTS: Any = object()  # a message's key for its texts and pictures; no client can spell it

_SOURCE_KEYS = ("image_url", "image", "url", "path", "base64", "data", "source")


def picture_parts(messages: object) -> Iterator[tuple[int, Mapping[str, Any], Any]]:
    """Each with its message, and the index of that. What is malformed is left for others to report."""
    for index, message in enumerate(messages if isinstance(messages, list | tuple) else ()):
        if isinstance(message, Mapping) and isinstance(parts := message.get("content"), list | tuple):
            yield from ((index, message, part) for part in parts if _is_picture(part))


def with_pictures_read(messages: Messages, sources: PictureSources) -> Messages:
    """A message that has pictures gets `PARTS` in place of its content. Nothing is decoded."""
    found = list(picture_parts(messages))
    if len(found) > MOST_PICTURES:
        raise ForerunError(f"there are {len(found)} pictures, and the limit is {MOST_PICTURES}; send fewer")
    for index, message, _ in found:
        if message.get("role") != "user" and not is_result(message):
            raise ForerunError(
                f"message {index} has a picture, which only a user's message or a tool's result can hold"
            )
    pictures, pixels = list[Picture](), 0
    for number, (_, _, part) in enumerate(found, 1):
        name = f"picture {number}"
        pictures.append(sources.picture(source_of(part, name), name))
        if (pixels := pixels + pictures[-1].width * pictures[-1].height) > MOST_PIXELS_IN_ALL:
            raise ForerunError(
                f"with {name}, the pictures pass the limit of {MOST_PIXELS_IN_ALL:,} pixels; scale them down"
            )
    result, left = list(messages), iter(pictures)
    for index, message in {index: message for index, message, _ in found}.items():
        parts: list[str | Picture] = []
        for shown, run in groupby(message["content"], _is_picture):
            alike = list(run)
            parts += [next(left) for _ in alike] if shown else [text_of({**message, "content": alike}, index)]
        result[index] = {**message, "content": "", PARTS: parts}
    return result


def source_of(part: Any, name: str) -> Any:
    """The bytes, text, path or Pillow image that a part holds, however its protocol wraps that."""
    for _ in range(2):
        if isinstance(part, Mapping):
            part = next((part[key] for key in _SOURCE_KEYS if part.get(key) is not None), None)
    if part is None:
        raise ForerunError(f"{name} has no data and no URL; there is no store of files for an id to name")
    return part


def texts_in(content: str | Sequence[Any]) -> list[str]:
    """The words of a message's content, without its pictures."""
    parts = [content] if isinstance(content, str) else content
    texts = (part.get("text") if isinstance(part, Mapping) else part for part in parts)
    return [text for text in texts if isinstance(text, str)]


def _is_picture(part: object) -> bool:
    bare = isinstance(part, bytes | bytearray | memoryview | os.PathLike) or is_image(part)
    return bare or is_picture_part(part)
