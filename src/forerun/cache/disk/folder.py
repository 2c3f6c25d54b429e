"""The disk cache's folder, which all of a user's models and processes share.

Writers take turns under a lock, and an entry appears by a rename. Readers take no lock: an entry that has
gone or is damaged is only a miss. A file's modification time is when it was last of use.
"""

import errno
import os
import re
import stat
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import platformdirs

from forerun.cache.disk.entries import entry_bytes, parse_entry, write_entry
from forerun.cache.portable import Bytes
from forerun.load.home import home_or

_BLOCK = 4096
_LOCK_SECONDS = 10
_REFILL = 0.9  # of the limit is left by an eviction, since each one lists the whole cache
_OURS = re.compile("[0-9a-f]{32}")  # nothing outside such folders is ever evicted


def cache_home() -> Path:
    """Where forerun keeps what it can make again."""
    return home_or(platformdirs.user_cache_path("forerun"))


class DiskFolder:
    """An entry's name is "folder/file". Only the methods that take the lock raise OSError."""

    def __init__(self, path: Path, limit: int) -> None:
        self.path, self.limit = path, limit
        self._incoming, self._ledger = path / "incoming", path / "usage"

    def make_private(self) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        if sys.platform != "win32":  # where the folder has the access list of the user's profile
            status = self.path.stat()
            if status.st_uid != os.geteuid():
                raise PermissionError(errno.EPERM, "it belongs to another user")
            if stat.S_IMODE(status.st_mode) & 0o077:
                self.path.chmod(0o700)

    def has(self, name: str) -> bool:
        return os.path.exists(f"{self.path}/{name}")

    def files(self, folder: str) -> list[str]:
        try:
            return os.listdir(self.path / folder)
        except OSError:
            return []

    def read(self, name: str) -> list[Bytes] | None:
        """A damaged entry is removed."""
        try:
            with open(self.path / name, "rb") as file:
                size = os.fstat(file.fileno()).st_size
                content = np.empty(size if size <= self.limit else 0, np.uint8)
                content = content[: file.readinto(content.data)]
        except (OSError, MemoryError):
            return None
        if (parts := parse_entry(content, name)) is None:
            self.remove(name)
        return parts

    def remove(self, name: str) -> None:
        with suppress(OSError):
            os.unlink(self.path / name)

    def touch(self, stamps: Mapping[str, int]) -> None:
        for name, stamp in stamps.items():
            with suppress(OSError):
                os.utime(f"{self.path}/{name}", ns=(stamp, stamp))

    def write(self, name: str, parts: Sequence[Bytes], stamp: int) -> bool:
        """False if there is room for it only in place of entries that were used after `stamp`."""
        size, path = charge(entry_bytes(parts)), self.path / name
        if size > self.limit:
            return False
        with self._locked():
            used = self._recorded()
            if used is None or used + size > self.limit:
                used = self._evict(self.limit - size, stamp)
            fits = used + size <= self.limit
            self._record(used + size * fits)  # first, so that a kill leaves it too high and never too low
            if not fits:
                return False
            try:
                with open(self._incoming, "wb", opener=_private) as file:
                    write_entry(file, name, parts)
                os.utime(self._incoming, ns=(stamp, stamp))
                path.parent.mkdir(0o700, exist_ok=True)
                os.replace(self._incoming, path)
            finally:
                self.remove(self._incoming.name)
        return True

    def trim(self) -> None:
        """Counts the entries afresh, and brings them under the limit."""
        with self._locked():
            self._record(self._evict(self.limit, time.time_ns()))

    @contextmanager
    def _locked(self) -> Iterator[None]:
        from filelock import FileLock  # slow to import, and only the disk cache needs it

        self.make_private()  # the user may have deleted it
        with FileLock(self.path / "lock", mode=0o600).acquire(_LOCK_SECONDS, poll_interval=0.005):
            yield

    def _recorded(self) -> int | None:
        """No less than the entries take, or None if that is not known."""
        with suppress(FileNotFoundError):
            if re.fullmatch(rb"\d{20}\n", text := self._ledger.read_bytes()):
                return int(text)
        return None

    def _record(self, used: int) -> None:
        """In place, so that it takes no new block of a full disk."""
        with open(_private(self._ledger, os.O_WRONLY | os.O_CREAT), "wb") as file:
            file.write(b"%020d\n" % used)
            file.truncate()

    def _evict(self, most: int, before: int) -> int:
        """If the entries take more than `most`, removes the oldest of those used `before`. Gives the rest."""
        self.remove(self._incoming.name)
        entries = sorted(self._entries())
        used = sum(size for _, size, _ in entries)
        goal = used if used <= most else min(most, int(self.limit * _REFILL))
        for stamp, size, path in entries:
            if used <= goal or stamp > before:
                break
            try:
                Path(path).unlink(missing_ok=True)
            except PermissionError:
                if sys.platform != "win32":
                    raise
                continue  # it is being read
            _remove_if_empty(os.path.dirname(path))
            used -= size
        return used

    def _entries(self) -> Iterator[tuple[int, int, str]]:
        """The stamp, the charge and the path of each. One from a clock that ran ahead counts as oldest."""
        for folder in list(os.scandir(self.path)):
            if _OURS.fullmatch(folder.name) and folder.is_dir(follow_symlinks=False):
                files = [x for x in os.scandir(folder) if not x.is_dir(follow_symlinks=False)]
                if not files:
                    _remove_if_empty(folder.path)
                for file in files:
                    with suppress(FileNotFoundError):
                        status = file.stat(follow_symlinks=False)
                        stamp = status.st_mtime_ns if status.st_mtime_ns <= time.time_ns() else 0
                        yield stamp, charge(status.st_size), file.path


def charge(size: int) -> int:
    """What a file takes of a disk: whole blocks, and one more for its folder."""
    return (-(-size // _BLOCK) + 1) * _BLOCK


def _private(path: str | Path, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0), 0o600)


def _remove_if_empty(folder: str) -> None:
    with suppress(OSError):
        os.rmdir(folder)
