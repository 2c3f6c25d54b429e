"""Finds the heads that were published for a model: on disk beside it, and on the hub."""

import os
from contextlib import suppress
from pathlib import Path

from forerun.errors import ForerunError
from forerun.load import Checkpoint, hub
from forerun.load.gguf_file import architecture_in
from forerun.load.hub_gguf import GGUF_TYPE, GgufModel
from forerun.load.side_files import heads_of, is_subfolder, words
from forerun.models.locate import head_format_of
from forerun.models.registry import architecture_of, head_formats

_START = 4096  # bytes of a GGUF file, which hold its architecture


def heads_beside(checkpoint: Checkpoint) -> list[Path]:
    """The files and folders on disk that are named as this model's heads, the best first."""
    found: list[Path] = []
    if repository := _repository(checkpoint):
        for snapshot in hub.snapshots(repository):
            found += _within(snapshot, _model_in(checkpoint, repository))
    elif checkpoint.path:
        file = checkpoint.path.absolute()
        typed = GGUF_TYPE.search(file.parent.name.upper())  # as the parts of a split model often lie
        for folder in file.parents[: 2 if typed else 1]:
            found += _within(folder, GgufModel((file.name,)).name)
    else:
        folder = _folder(checkpoint)
        found = _within(folder, _title(checkpoint)) + _within(folder.parent, folder.name, alone=False)
    return [path for path in dict.fromkeys(found) if _is_head(path)]


def heads_on_hub(checkpoint: Checkpoint) -> list[str]:
    """The side files in the model's own repository, and then `listed_heads`. It asks the hub.

    If the hub does not answer and none is listed, it raises HubError, since nothing is known then.
    """
    repository, listed = _repository(checkpoint), listed_heads(checkpoint)
    try:
        files = hub.repository_files(repository) if repository else []
    except hub.HubError:
        if not listed:
            raise
        return listed
    sides = heads_of(_model_in(checkpoint, repository), files) if repository else []
    return [f"{repository}:{file}" for file in sides] + listed


def listed_heads(checkpoint: Checkpoint) -> list[str]:
    """Those of its family's heads that were trained for a model of its name, the best first."""
    own = words(_title(checkpoint))

    def suits(target: str) -> bool:
        owner, name = map(words, target.split("/"))
        return own[-len(name) :] == name and set(own[: -len(name)]) <= set(owner)  # as in Qwen_Qwen3-8B

    return [x.name for x in architecture_of(checkpoint.config, checkpoint.name).heads if suits(x.target)]


def _repository(checkpoint: Checkpoint) -> str | None:
    return None if os.path.exists(os.path.expanduser(checkpoint.name)) else checkpoint.name.partition(":")[0]


def _folder(checkpoint: Checkpoint) -> Path:
    return Path(os.path.abspath(os.path.expanduser(checkpoint.name)))


def _model_in(checkpoint: Checkpoint, repository: str) -> str:
    return GgufModel((checkpoint.path.name,)).name if checkpoint.path else repository.rpartition("/")[2]


def _title(checkpoint: Checkpoint) -> str:
    """A repository's name comes before a file's, which may be that of the model that it was tuned from."""
    if repository := _repository(checkpoint):
        return repository.rpartition("/")[2]
    path = _folder(checkpoint)
    cached = [x.parent.name for x in path.parents if x.name == "snapshots"]
    if cached and cached[0].startswith("models--"):
        return cached[0].rpartition("--")[2]
    return GgufModel((path.name,)).name


def _within(root: Path, model: str, alone: bool = True) -> list[Path]:
    files, folders = list[str](), list[str]()
    for name in _names(root):
        if name.endswith(".gguf"):
            files.append(name)
        elif os.path.exists(root / name / "config.json"):
            folders.append(name)
        elif is_subfolder(name):
            files += [f"{name}/{inner}" for inner in _names(root / name)]
    return [root / name for name in heads_of(model, files, folders, alone)]


def _names(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def _is_head(path: Path) -> bool:
    """A whole model may be called an assistant. An MTP file has its model's architecture, so is believed."""
    with suppress(OSError, ForerunError):
        if path.is_dir():
            return head_format_of(path) is not None
        if path.is_file():
            with path.open("rb") as file:
                kind = architecture_in(file.read(_START))
            named_mtp = path.name.lower().startswith("mtp") or path.parent.name.lower() == "mtp"
            return named_mtp or any(kind in x.gguf for x in head_formats().values())
    return False
