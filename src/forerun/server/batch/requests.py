"""A batch's requests: JSON Lines, read a line at a time and as often as needed."""

import hashlib
import io
import json
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO, Any

from forerun.errors import ForerunError
from forerun.server.errors import ApiError
from forerun.server.limits import ServerLimits
from forerun.server.parsing import check_json, size_without_pictures

Key = str | int  # a request's id as JSON, or else its index
_LIMITS = ServerLimits()
_LONGEST = _LIMITS.body + _LIMITS.pictures  # characters in a line


@dataclass(frozen=True)
class InputLine:
    index: int  # among the lines that are not blank
    line: int
    digest: str  # of the request, whatever its spacing and encoding
    custom_id: str | int | None
    request: dict[str, Any] | ApiError  # or the line's fault

    @property
    def key(self) -> Key:
        return key_of(self.custom_id, self.index)


def key_of(custom_id: str | int | None, index: int) -> Key:
    return index if custom_id is None else json.dumps(custom_id)


def digest_of(value: Any) -> str:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=8).hexdigest()


class Requests:
    def __init__(self, file: IO[bytes], name: str) -> None:
        self.name = name
        self._file = file
        self._opened_as = self._stamp()

    def __iter__(self) -> Iterator[InputLine]:
        first_lines: dict[Key, int] = {}
        for index, (line, text) in enumerate(self._lines()):
            if not index and text in ("[", "[{", "{"):
                raise ForerunError(
                    f"{self.name} is JSON spread over lines; give a request on each, as `jq -c` writes them"
                )
            entry = self._entry(index, line, text)
            if entry.custom_id is not None and (first := first_lines.setdefault(entry.key, line)) != line:
                # With no id of its own, its record cannot be taken for the first one's.
                cause = f"the id {entry.key:.80} is already that of line {first}; give each request its own"
                fault = ApiError(400, cause, code="duplicate_custom_id")
                entry = InputLine(index, line, digest_of([entry.digest, "duplicate"]), None, fault)
            yield entry

    def is_file(self, path: str) -> bool:
        return os.path.samestat(os.fstat(self._file.fileno()), os.stat(path))

    def check_unchanged(self) -> None:
        if self._stamp() != self._opened_as:
            raise ForerunError(f"{self.name} changed during the run; run the command again to go on")

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _lines(self) -> Iterator[tuple[int, str]]:
        os.lseek(self._file.fileno(), 0, os.SEEK_SET)
        encoding = json.detect_encoding(os.read(self._file.fileno(), 4))
        # Either way a bad byte becomes a lone surrogate, and is the fault of its line alone.
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        with open(self._file.fileno(), encoding=encoding, errors=errors, closefd=False) as text:
            text.seek(0)
            number = 0
            try:
                while line := text.readline(_LONGEST + 1):
                    number += 1
                    rest = line
                    while rest and not rest.endswith("\n"):
                        rest = text.readline(io.DEFAULT_BUFFER_SIZE)
                    if len(line) <= _LONGEST:
                        line = line.lstrip("\ufeff").strip()  # joined files have a mark each
                    if line:
                        yield number, line
            except UnicodeError as error:
                cause = f"{self.name} is not valid {encoding.upper()} text; save it as UTF-8"
                raise ForerunError(cause) from error
            except OSError as error:
                raise ForerunError(f"cannot read {self.name}: {error.strerror}") from error

    def _entry(self, index: int, line: int, text: str) -> InputLine:
        custom_id = None
        try:
            request = self._parse(text)
            custom_id = request.get("custom_id", request.get("id"))
            check_json(request, _LIMITS)
        except ApiError as fault:
            return InputLine(index, line, digest_of(text), custom_id, fault)
        return InputLine(index, line, digest_of(request), custom_id, request)

    def _parse(self, text: str) -> dict[str, Any]:
        if len(text) > _LIMITS.body and _is_too_long(text):
            most = f"{_LIMITS.body:,} characters, and {_LIMITS.pictures:,} more for pictures"
            raise ApiError(413, f"the line is longer than {most}; shorten it")
        try:
            value = json.loads(text.encode().decode())  # a byte that was not text fails to encode
        except UnicodeEncodeError as error:
            raise ApiError(400, "the line is not valid Unicode text; save the file as UTF-8") from error
        except json.JSONDecodeError as error:
            cause = (
                f"not valid JSON at column {error.colno} ({error.msg}); give one whole object on each line"
            )
            raise ApiError(400, cause, code="invalid_json") from error
        except (ValueError, RecursionError) as error:
            raise ApiError(400, "the line is nested too deeply, or holds too long a number") from error
        request = {"prompt": value} if isinstance(value, str) else value
        if not isinstance(request, dict):
            raise ApiError(400, 'each line must be one object, such as {"prompt": "Hi"}')
        if type(request.get("custom_id", request.get("id"))) not in (str, int, type(None)):
            raise ApiError(400, "an id must be a string or an integer")
        return request


def _is_too_long(line: str) -> bool:
    return len(line) > _LONGEST or size_without_pictures(line.encode("ascii", "replace")) > _LIMITS.body


@contextmanager
def open_requests(path: str) -> Iterator[Requests]:
    """`path` may be - for standard input."""
    name = "standard input" if path == "-" else path
    with ExitStack() as stack:
        try:
            file: IO[bytes] = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
        except OSError as error:
            raise ForerunError(f"cannot read {path}: {error.strerror}") from error
        # A pipe can be read only once, though on Windows it claims to be seekable.
        if not file.seekable() or stat.S_ISFIFO(os.fstat(file.fileno()).st_mode):
            try:
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile(buffering=0))
                with open(file.fileno(), "wb", closefd=False) as copy:
                    shutil.copyfileobj(pipe, copy)
            except OSError as error:
                cause = f"cannot copy {name} to {tempfile.tempdir or 'a temporary file'}: {error.strerror}"
                raise ForerunError(f"{cause}; make room, or set TMPDIR") from error
        yield Requests(file, name)
