"""An open file of weights. It is read, never mapped, so that its pages do not count as resident memory."""

import math
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ForerunError
from forerun.load.text import refuse_lfs_pointer
from forerun.plan.weights import QuantType, Weight

MAX_HEADER = 256 << 20  # far above any real header; bounds what a damaged length can allocate
_MAX_READ = 1 << 30  # macOS refuses a single read of 2 GiB
_READ: ContextVar["set[WeightFile] | None"] = ContextVar("files read", default=None)


class WeightFile:
    """The descriptor lives as long as any weight made from it."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise ForerunError(f"{path} is not a regular file")
        self.path = path
        self._file = path.open("rb", buffering=0)
        self._seeking = threading.Lock()
        weakref.finalize(self, self._file.close)
        self.size = os.fstat(self._file.fileno()).st_size
        self.opened_as = self.stamp()
        refuse_lfs_pointer(self.read(0, min(self.size, 64)).tobytes(), path)

    def stamp(self) -> tuple[int, ...]:
        """It changes whenever the file's bytes do. No program can set a ctime back, except on Windows."""
        status = os.fstat(self._file.fileno())
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def damaged(self, cause: str) -> ForerunError:
        return ForerunError(f"{self.path} is damaged: {cause}; download it again")

    def require(self, end: int) -> None:
        if end > self.size:
            raise ForerunError(
                f"{self.path} is truncated: it has {self.size:,} bytes and needs at least {end:,}; "
                "download it again"
            )

    def read(self, offset: int, count: int) -> NDArray[np.uint8]:
        if (traced := _READ.get()) is not None:
            traced.add(self)
        self.require(offset + count)
        out = np.empty(count, np.uint8)
        done = 0
        while done < count:
            try:
                got = self._read_into(out.data[done : done + _MAX_READ], offset + done)
            except OSError as error:
                raise ForerunError(f"cannot read {self.path}: {error.strerror}") from error
            if not got:
                raise ForerunError(f"{self.path} shrank while it was being read; load it again")
            done += got
        return out

    def _read_into(self, buffer: memoryview, offset: int) -> int:
        if sys.platform == "win32":
            with self._seeking:
                self._file.seek(offset)
                return self._file.readinto(buffer) or 0
        else:
            return os.preadv(self._file.fileno(), [buffer], offset)

    def weight(
        self,
        name: str,
        shape: tuple[int, ...],
        stored: QuantType,
        offset: int,
        nbytes: Callable[[int], int] | None = None,
    ) -> Weight:
        """The row-major tensor that starts at `offset`. `nbytes` sizes an encoding that is no form."""
        shape = shape or (1,)
        rows = shape[0] if len(shape) > 1 else 1
        row_bytes = (nbytes or stored.nbytes)(math.prod(shape[1:] or shape))
        self.require(offset + rows * row_bytes)

        def read(start: int, stop: int) -> NDArray[np.uint8]:
            check_rows(name, rows, start, stop)
            raw = self.read(offset + start * row_bytes, (stop - start) * row_bytes)
            return raw.reshape(stop - start, row_bytes)

        return Weight(name, shape, stored, stored, read)


@contextmanager
def files_read() -> Iterator[set[WeightFile]]:
    """Gathers the files that this thread reads meanwhile, through however many derived weights."""
    token = _READ.set(files := set[WeightFile]())
    try:
        yield files
    finally:
        _READ.reset(token)


def check_rows(name: str, rows: int, start: int, stop: int) -> None:
    if not 0 <= start <= stop <= rows:
        raise IndexError(f"rows [{start}, {stop}) of {name}, which has {rows}")
