"""The hub's cache, by its documented layout, which we read since importing the client's code takes 0.3 s.

A repository's folder has its files under blobs/, and a folder of links to them for each commit.
"""

import os
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

from forerun.errors import ForerunError
from forerun.load.hub_gguf import RepoListing

if TYPE_CHECKING:
    from filelock import BaseFileLock

_PARTIAL = ".incomplete"  # ends the name of a blob that is being downloaded
_LONGEST_HINT = 160  # characters of a file's name in that of its partial blob, which may have 255
# Files that are of no use without weights.
_BESIDE_WEIGHTS = (".json", ".jinja", ".txt", ".md", ".model", ".gitattributes", ".DS_Store", "LICENSE")


def repositories() -> list[str]:
    return sorted(x.name.removeprefix("models--").replace("--", "/") for x in _root().glob("models--*"))


def repository_folder(name: str) -> Path:
    return _root() / "--".join(["models", *name.split("/")])


def repository_of(path: Path) -> tuple[str, Path] | None:
    """The name and the snapshot of the repository that a path of the cache lies in."""
    for snapshot in (path, *path.parents):
        if snapshot.parent.name == "snapshots" and snapshot.parent.parent.parent == _root():
            return snapshot.parents[1].name.removeprefix("models--").replace("--", "/"), snapshot
    return None


def snapshots(name: str) -> list[Path]:
    """A repository's folders in the cache, the newest first, but for those of other branches and tags."""
    repository = repository_folder(name)
    refs = {x: x.read_text("ascii", "replace").strip() for x in repository.glob("refs/**/*") if x.is_file()}
    main = refs.pop(repository / "refs" / "main", None)
    ours = (x for x in repository.glob("snapshots/*") if x.name == main or x.name not in refs.values())
    return sorted(ours, key=lambda path: -path.stat().st_mtime)


def main_snapshot(name: str) -> Path | None:
    repository = repository_folder(name)
    try:
        return repository / "snapshots" / (repository / "refs" / "main").read_text("ascii").strip()
    except (OSError, ValueError):
        return None


def gguf_files(snapshot: Path) -> list[str]:
    return [x.relative_to(snapshot).as_posix() for x in snapshot.rglob("*.gguf") if x.exists()]


def gguf_listing(name: str) -> RepoListing:
    return RepoListing({file for snapshot in snapshots(name) for file in gguf_files(snapshot)})


def mark_absent(snapshot: Path, file: str) -> None:
    """Records, as the client does, that this commit has no such file."""
    marker = snapshot.parents[1] / ".no_exist" / snapshot.name / file
    marker.parent.mkdir(parents=True, exist_ok=True)
    marker.touch()


def partial_blob(blob: Path, file: str) -> Path:
    """Where a pull gathers a blob. The name has the file's in it, so that `rm` knows whose it is."""
    return blob.with_name(f"{blob.name}.{quote(file, safe='')[-_LONGEST_HINT:]}{_PARTIAL}")


def partial_blobs(name: str) -> dict[Path, str]:
    """Each with the file that it is to become. The client's own downloads do not tell theirs."""
    found = repository_folder(name).glob(f"blobs/*{_PARTIAL}")
    return {path: unquote(path.stem.partition(".")[2]) for path in found}


def blob_lock(blob: Path) -> "BaseFileLock":
    """The client's own, which whoever downloads a blob holds."""
    from filelock import FileLock

    repository = blob.parents[1]
    return FileLock(repository.parent / ".locks" / repository.name / f"{blob.name.partition('.')[0]}.lock")


def delete(name: str, chosen: Callable[[str], bool], unfinished: Collection[Path] = ()) -> None:
    """The chosen files, in each of its `snapshots`, and some partial blobs.

    The repository goes with the last of its weights, unless somebody has put a file of their own in it.
    """
    from filelock import Timeout
    from huggingface_hub import scan_cache_dir

    repository = repository_folder(name)
    gone, kept, ours = list[Path](), list[Path](), snapshots(name)
    for snapshot in repository.glob("snapshots/*"):
        for file in (x for x in snapshot.rglob("*") if not x.is_dir()):
            is_chosen = snapshot in ours and chosen(file.relative_to(snapshot).as_posix())
            (gone if is_chosen else kept).append(file)
    for folder in (file.parent.resolve() for file in gone):
        if not folder.is_relative_to(repository.resolve()):
            raise ForerunError(f"{name} is linked to {folder}, and forerun deletes only in the hub's cache")
    with ExitStack() as locks:
        try:
            for lock in {x.lock_file: x for x in map(blob_lock, unfinished)}.values():
                locks.enter_context(lock.acquire(timeout=0))
        except Timeout:
            raise ForerunError(f"{name} is being downloaded; stop that first") from None
        for blob in unfinished:
            blob.unlink(missing_ok=True)
    blobs = {repository / "blobs" / x for x in set(map(_blob, gone)) - set(map(_blob, kept)) if x}
    # The client does the deleting, since it also knows of the blobs that repositories share.
    nothing = scan_cache_dir(_root()).delete_revisions()
    for file in gone:
        file.unlink()
    replace(nothing, blobs=frozenset(filter(Path.exists, blobs))).execute()
    # Among links, a plain file is one that the client did not put there.
    added = blobs and any(not x.is_symlink() and x.name != ".DS_Store" for x in kept)
    needless = not added and all(x.name.endswith(_BESIDE_WEIGHTS) for x in kept)
    if needless and not partial_blobs(name) and not repository.is_symlink():
        replace(nothing, repos=frozenset([repository])).execute()


def _blob(file: Path) -> str | None:
    return os.path.basename(os.readlink(file)) if file.is_symlink() else None


def _root() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)
