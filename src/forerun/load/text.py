"""Text files as editors on any system write them."""

import json
import os
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from forerun.errors import ForerunError


def read_text(data: bytes, name: str) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, without the byte order mark and with CRLF as LF."""
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        at = error.start + len(data) - len(error.object)  # the codec may have cut off the mark
        raise ForerunError(
            f"{name} is not valid {error.encoding.upper()} text at byte {at}; save it as UTF-8"
        ) from error


def well_formed(text: str) -> str:
    """With U+FFFD for each lone surrogate, which is what remains of an emoji that JavaScript cut in half."""
    return (
        text if text.isascii() else text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    )


def read_file(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ForerunError(f"cannot read {path}: {error.strerror}") from error
    refuse_lfs_pointer(data, path)
    return read_text(data, str(path))


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(read_file(path), str(path))


def parse_json(text: str | bytes, name: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = one_line(error)
        if isinstance(error, json.JSONDecodeError) and "\n" not in error.doc:  # it may be any line of a file
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise ForerunError(f"{name} is not valid JSON: {cause}") from error
    if not isinstance(value, dict):
        raise ForerunError(f"{name} must hold a JSON object")
    return value


def write_atomically(path: Path, text: str, mode: int = 0o666) -> None:
    """Whatever fails, the file holds its old text or the new."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open(draft, "w", encoding="utf-8", newline="", opener=partial(os.open, mode=mode)) as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def leaves_folder(name: str) -> bool:
    """Whether a path that a file names leads out of its folder. Links may, as in the hub's cache."""
    path = PurePath(name)
    return bool(path.anchor) or ".." in path.parts or not name.isprintable()


def refuse_lfs_pointer(head: bytes, path: Path) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise ForerunError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def one_line(error: BaseException) -> str:
    """Another library's error, fit to quote in one of ours."""
    return printable(" ".join(str(error).split())[:300]) or type(error).__name__


def printable(text: str) -> str:
    """A name from a file, which must neither break a message's line nor speak to the terminal."""
    return text if text.isprintable() else repr(text)[1:-1]
