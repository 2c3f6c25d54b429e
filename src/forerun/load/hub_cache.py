"""The hub's cache, by its documented layout, which we read since importing the client's code takes 0.3 s.

A repository's folder has its files under blobs/, and a folder of links to them for each commit.
"""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from forerun.load.hub_gguf import RepoListing

PARTIAL = ".incomplete"  # ends the name of a blob that is being downloaded
_TEXT = (".json", ".jinja", ".txt", ".md", "")  # files that are of no use without weights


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
    """A repository's folders in the cache, the newest first."""
    return sorted(repository_folder(name).glob("snapshots/*"), key=lambda path: -path.stat().st_mtime)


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


def partial_blobs(name: str) -> list[Path]:
    return list(repository_folder(name).glob(f"blobs/*{PARTIAL}"))


def delete(name: str, chosen: Callable[[str], bool]) -> None:
    """The chosen files, in every snapshot. The repository goes with the last of its weights."""
    from huggingface_hub import scan_cache_dir

    repository = repository_folder(name)
    gone, kept = list[Path](), list[Path]()
    for snapshot in snapshots(name):
        for file in (x for x in snapshot.rglob("*") if not x.is_dir()):
            (gone if chosen(file.relative_to(snapshot).as_posix()) else kept).append(file)
    blobs = set(map(_blob, gone)) - set(map(_blob, kept))
    # The client does the deleting, since it also knows of the blobs that repositories share.
    nothing = scan_cache_dir(_root()).delete_revisions()
    for file in gone:
        file.unlink()
    if partial_blobs(name) or any(file.suffix not in _TEXT for file in kept):
        own = (repository / "blobs" / blob for blob in blobs if blob)
        replace(nothing, blobs=frozenset(filter(Path.exists, own))).execute()
    else:
        replace(nothing, repos=frozenset([repository])).execute()


def _blob(file: Path) -> str | None:
    return os.path.basename(os.readlink(file)) if file.is_symlink() else None


def _root() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)
