"""From the name that a user gives to the reader that suits it."""

import os
import re
from pathlib import Path

from forerun.errors import ForerunError
from forerun.load.checkpoint import Checkpoint
from forerun.load.folder import is_head, open_folder, open_head_folder
from forerun.load.gguf import open_gguf
from forerun.load.hub import fetch, fetch_gguf

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_HUB_GGUF = re.compile(r"(\w[\w.-]*/\w[\w.-]*):(\w[\w./-]*)", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".bin", ".json", ".pt", ".pth")


def open_checkpoint(model: str | os.PathLike[str], target: Checkpoint | None = None) -> Checkpoint:
    """Describe a hub model, a folder of safetensors or a GGUF file. No weight is read.

    As a draft for `target` it may be an EAGLE-3 head, whose model_type is then "eagle3". A draft's
    tokenizer spells ids, and may be unable to encode.
    """
    if not isinstance(model, str | os.PathLike):
        raise ForerunError(f"a model is a hub name, a folder or a GGUF file, not {model!r}")
    name = os.fspath(model)
    if not name:
        raise ForerunError("the model's name is empty; give a hub name, a folder or a GGUF file")
    path = os.path.expanduser(name)
    try:
        if os.path.isdir(path):
            return _open(Path(path), name, target)
        if os.path.exists(path):
            return open_gguf(Path(path), name)
        if isinstance(model, str) and (tagged := _HUB_GGUF.fullmatch(name)):
            return open_gguf(fetch_gguf(tagged[1], tagged[2]), name)
        if isinstance(model, str) and _HUB_NAME.fullmatch(name) and not name.lower().endswith(_FILE_SUFFIXES):
            return _open(fetch(name), name, target)
    except OSError as error:
        raise ForerunError(f"cannot read {error.filename or name}: {error.strerror}") from error
    raise ForerunError(
        f"{name}: no such file or folder; give a hub name (owner/model), a folder or a GGUF file"
    )


def _open(folder: Path, name: str, target: Checkpoint | None) -> Checkpoint:
    if not is_head(folder):
        return open_folder(folder, name, as_draft=target is not None)
    if target is None:
        raise ForerunError(f"{name} is an EAGLE-3 head, not a model; give it as the draft of its target")
    return open_head_folder(folder, name, target)
