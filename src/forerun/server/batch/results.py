"""A batch's results: a file that is only appended to, and is its own record of what is done."""

import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any

from forerun.errors import ForerunError
from forerun.server.batch.requests import InputLine, Key, key_of
from forerun.server.lazy_json import BlockEncoder

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

VERSION = 1
_START = b'{"forerun": '  # of every record, so that a torn one can be told from another program's text
_SYNC_SECONDS = 1.0
_LOCKED_BYTE = 1 << 40  # past any file's end, since Windows keeps readers from the bytes that are locked
_ENCODER = BlockEncoder(allow_nan=False)


@dataclass(frozen=True, slots=True)
class Done:
    digest: str
    failed: bool


class Results:
    """Holds the file's lock until it is closed or the process dies. Opening it changes nothing in it."""

    def __init__(self, path: str, settings: str) -> None:
        self.name = path
        self._path = os.path.realpath(path)
        self._settings = settings
        self._existed = os.path.exists(self._path)
        self._file = self._locked()
        self._end = 0  # of the last whole record
        self._synced = time.monotonic()

    def close(self) -> None:
        if self._file.closed:  # by a rewrite that failed
            return
        with self._writing(), self._file:
            if not self._existed and not os.fstat(self._file.fileno()).st_size:
                self._let_go()
                with suppress(OSError):
                    os.unlink(self._path)
            else:
                os.fsync(self._file.fileno())

    def read(self) -> dict[Key, Done]:
        return {key: done for key, done, _ in self._records()}

    def resume(self, without: Collection[Key]) -> None:
        """After `read`: takes out a torn last line and these records."""
        with self._writing():
            if without:
                self._rewrite(without)
            elif self._end < os.fstat(self._file.fileno()).st_size:
                self._file.truncate(self._end)
            elif self._end:
                self._file.seek(self._end - 1)
                if self._file.read(1) != b"\n":
                    self._write(b"\n")

    def append(self, entry: InputLine, outcome: dict[str, Any]) -> None:
        mark = {"version": VERSION, "request": entry.digest, "settings": self._settings}
        record = {"forerun": mark, "index": entry.index, "custom_id": entry.custom_id, **outcome}
        with self._writing():
            start = os.fstat(self._file.fileno()).st_size
            try:
                for text, last in _ENCODER.blocks(record):
                    self._write(text.encode() + b"\n" * last)
            except OSError:
                with suppress(OSError):  # or a record that finds room again would follow the torn one
                    self._file.truncate(start)
                raise
            if time.monotonic() - self._synced > _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()

    def _write(self, data: bytes) -> None:
        while data:
            data = data[os.write(self._file.fileno(), data) :]

    def _let_go(self) -> None:
        """Windows neither deletes nor replaces an open file. That also guards one that another run opens."""
        if sys.platform == "win32":
            self._file.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = f"cannot write {self.name}: {error.strerror}; the same command goes on from here"
            raise ForerunError(cause) from error

    def _locked(self) -> IO[bytes]:
        if self._existed and not os.path.isfile(self._path):
            raise ForerunError(
                f"{self.name} is not a regular file, which the results need in order to resume"
            )
        try:
            file = open(self._path, "a+b", buffering=0)  # noqa: SIM115 (closed by `close`)
        except OSError as error:
            raise ForerunError(f"cannot write {self.name}: {error.strerror}") from error
        try:
            _lock(file)
            if os.path.samestat(os.fstat(file.fileno()), os.stat(self._path)):  # not replaced meanwhile
                return file
        except (BlockingIOError, PermissionError, FileNotFoundError):
            pass
        file.close()
        raise ForerunError(f"another run is writing {self.name}; wait for it, or name another file")

    def _records(self) -> Iterator[tuple[Key, Done, bytes]]:
        self._end = 0
        with open(self._file.fileno(), "rb", closefd=False) as lines:
            lines.seek(0)
            for number, line in enumerate(lines, 1):
                if line.strip():
                    try:
                        record = json.loads(line)
                    except (ValueError, RecursionError):
                        head = line.rstrip(b"\0")[: len(_START)]  # a crash can leave zeros at the end
                        if not line.endswith(b"\n") and _START.startswith(head) and (head or number > 1):
                            return
                        record = None
                    yield *self._understood(record, number), line
                self._end += len(line)

    def _understood(self, record: Any, number: int) -> tuple[Key, Done]:
        match record:
            case {"forerun": {"version": int(version)}} if version != VERSION:
                raise ForerunError(
                    f"{self.name} was written by a later forerun; upgrade, or name another file"
                )
            case {
                "forerun": {"request": str(digest), "settings": settings},
                "index": int(index),
                "custom_id": str() | int() | None as custom_id,
                "error": error,
            }:
                if settings != self._settings and error is None:
                    raise ForerunError(
                        f"{self.name} holds results of another model or other sampling flags; "
                        "repeat the first run's, or name another file"
                    )
                # A failure under other settings says nothing of these, so it matches no request.
                done = Done(digest if settings == self._settings else "", error is not None)
                return key_of(custom_id, index), done
        raise ForerunError(
            f"line {number} of {self.name} is not a result of `forerun batch`; "
            "the file is untouched, so name another, or remove that line"
        )

    def _rewrite(self, without: Collection[Key]) -> None:
        folder, name = os.path.split(self._path)
        descriptor, temporary = tempfile.mkstemp(dir=folder, prefix=f".{name}.")
        fresh = open(temporary, "a+b", buffering=0)  # noqa: SIM115 (it takes the old file's place)
        try:
            _lock(fresh)
            with open(descriptor, "wb") as copy:
                copy.writelines(
                    line.rstrip() + b"\n" for key, _, line in self._records() if key not in without
                )
            shutil.copymode(self._path, temporary)
            os.fsync(fresh.fileno())
            if sys.platform == "win32":
                fresh.close()
            self._let_go()
            os.replace(temporary, self._path)
        except BaseException:
            fresh.close()
            with suppress(OSError):
                os.unlink(temporary)
            raise
        self._file.close()
        self._file = self._locked() if fresh.closed else fresh


def _lock(file: IO[bytes]) -> None:
    """Until it is closed. Raises BlockingIOError, or on Windows PermissionError, if another has the lock."""
    if sys.platform == "win32":
        file.seek(_LOCKED_BYTE)
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
