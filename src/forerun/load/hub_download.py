"""Downloads weights into the hub's cache so that a later run goes on where this one stopped.

The hub's client throws a partial file away. It does take a blob that is already there, and links it.
"""

import hashlib
import io
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import Timeout

from forerun.load.hub import HubError
from forerun.load.hub_cache import blob_lock, partial_blob, repository_folder
from forerun.load.text import one_line
from forerun.options import format_size

_SHA256 = re.compile(r"[0-9a-f]{64}")  # a large file's ETag; a small one has git's hash
_POLL_SECONDS = 0.5


class PullCancelledError(HubError):
    """Whoever asked for a download no longer waits for it."""


@dataclass(frozen=True)
class Blob:
    """A file of a repository, and its place in the cache."""

    file: str
    url: str
    size: int
    path: Path  # named by its SHA-256
    link: Path  # in the snapshot

    @property
    def is_copied(self) -> bool:
        """Where links are not allowed, as on Windows by default, the client makes a copy in place of one."""
        return self.link.exists() and not self.link.is_symlink()

    @property
    def partial(self) -> Path:
        return partial_blob(self.path, self.file)

    def present(self) -> int:
        for path in (self.path, self.partial):
            with suppress(FileNotFoundError):
                return min(path.stat().st_size, self.size)
        return 0


@dataclass(frozen=True)
class ResumingDownload:
    report: Callable[[Blob, int], None]  # is given the bytes that have come
    cancelled: Callable[[], bool]

    def __call__(self, name: str, revision: str, files: Sequence[str]) -> None:
        blobs = [blob for file in files if (blob := _describe(name, revision, file)) and not blob.is_copied]
        folder = repository_folder(name) / "blobs"
        folder.mkdir(parents=True, exist_ok=True)
        needed, free = sum(x.size - x.present() for x in blobs), shutil.disk_usage(folder).free
        if needed > free:
            raise HubError(
                f"{name} needs {format_size(needed)} more, and {format_size(free)} are free in "
                f"{folder.parents[1]}; make room, or set HF_HOME to another disk"
            )
        for blob in blobs:
            with self._locked(blob):
                self._tell(blob, blob.present())
                if not blob.path.exists():
                    self._complete(name, blob)
                    self._verify(name, blob)
                    blob.partial.replace(blob.path)

    def _tell(self, blob: Blob, count: int) -> None:
        self.report(blob, count)
        self._check_cancelled()

    def _check_cancelled(self) -> None:
        if self.cancelled():
            raise PullCancelledError("the pull was cancelled; pull again to go on")

    @contextmanager
    def _locked(self, blob: Blob) -> Iterator[None]:
        """While another pull holds the lock, that one's progress is reported."""
        lock = blob_lock(blob.path)
        while not lock.is_locked:
            try:
                lock.acquire(_POLL_SECONDS)
            except Timeout:
                self._tell(blob, blob.present())
        try:
            yield
        finally:
            lock.release()

    def _complete(self, name: str, blob: Blob) -> None:
        from huggingface_hub.file_download import http_get
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        while (start := blob.present()) < blob.size:
            try:
                with _WatchedFile(blob.partial, lambda count: self._tell(blob, count)) as file:
                    http_get(blob.url, file, resume_size=start, headers=build_hf_headers())
                    if not start or file.tell() <= blob.size:
                        return
                    file.truncate(0)  # an old client appends the whole file, if the server ignores a range
            except HubError:
                raise
            except Exception as error:  # the HTTP library's errors differ between the client's versions
                # An old client gives up when the connection drops, even while bytes keep coming.
                if blob.present() <= start or getattr(error, "response", None) is not None:
                    raise HubError(
                        f"the download of {name} broke off ({one_line(error)}); pull again to go on"
                    ) from error

    def _verify(self, name: str, blob: Blob) -> None:
        digest = hashlib.sha256()
        with blob.partial.open("rb") as file:
            while chunk := file.read(1 << 22):
                digest.update(chunk)
                self._check_cancelled()
        if digest.hexdigest() != blob.path.name:
            blob.partial.unlink()
            raise HubError(f"{blob.file} of {name} arrived damaged, and was deleted; pull again")


class _WatchedFile(io.BufferedWriter):
    """Appends, and tells its length after each write."""

    def __init__(self, path: Path, tell: Callable[[int], None]) -> None:
        super().__init__(io.FileIO(path, "a"))
        self._tell = tell

    def write(self, data: Any, /) -> int:
        count = super().write(data)
        self._tell(self.tell())
        return count


def _describe(name: str, revision: str, file: str) -> Blob | None:
    """None for a file that is absent, or too small to have a SHA-256. Those are the client's affair."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    try:
        found = get_hf_file_metadata(hf_hub_url(name, file, revision=revision))
    except errors.EntryNotFoundError:
        return None
    if not (found.size and found.etag and _SHA256.fullmatch(found.etag)):
        return None
    url = hf_hub_url(name, file, revision=found.commit_hash)  # and not where it led, which expires
    folder = repository_folder(name)
    link = folder / "snapshots" / (found.commit_hash or revision) / file
    return Blob(file, url, found.size, folder / "blobs" / found.etag, link)
