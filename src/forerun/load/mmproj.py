"""The GGUF file that holds a model's vision tower and projector, which llama.cpp calls its mmproj."""

import math
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from forerun.errors import ForerunError
from forerun.load import hub
from forerun.load.derived import as_matrix
from forerun.load.gguf_file import Metadata, TensorInfo, read_whole_gguf
from forerun.load.hub_cache import gguf_files, repository_of, snapshots
from forerun.load.hub_gguf import ACCESSORY, GgufModel, RepoListing
from forerun.load.side_files import is_subfolder, words

IN_OLLAMA = "in Ollama's form"  # follows the architecture, as the projector type of a whole model's file

_TYPES = ("F16", "BF16", "Q8_0", "F32")  # the best first: exact, and then small
_START = 1 << 16  # bytes of a file, which hold its keys up to the vocabulary
_AUDIO = ("a.", "mm.a.")
_SWAPS = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
_CONFIG = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "layer_norm_eps": "attention.layer_norm_epsilon",
    "image_size": "image_size",
    "patch_size": "patch_size",
}


def mmproj_among(model: str, files: Iterable[str], alone: bool = False) -> str | None:
    """The companion of the model of this name, going by names.

    It has its model's name. Where no other model is among the files, as is so if that one is `alone` in its
    repository, it may leave words out, as in mmproj-F16.gguf.
    """
    listed = [x.files[0] for x in RepoListing(files).everything]
    own = _words(model)
    alone = alone or all(_words(x) >= own for x in listed if not ACCESSORY.search(x))

    def rank(file: str) -> tuple[bool, int]:
        kind = GgufModel((file,)).type
        return _words(file) != own, _TYPES.index(kind) if kind in _TYPES else len(_TYPES)

    companions = [x for x in listed if "mmproj" in PurePosixPath(x).name.lower()]
    suitable = (x for x in companions if _words(x) == own or (alone and _words(x) <= own))
    return min(suitable, key=rank, default=None)


def _words(file: str) -> set[str]:
    name = re.sub(r"-\d{5}-of-\d{5}", "", PurePosixPath(file).name)
    return set(words(name)) - {"mmproj", "model"}


def mmproj_beside(path: Path) -> Path | None:
    """The file on this machine that holds a GGUF model's tower. In Ollama's form, that is its own."""
    with path.open("rb") as stream:
        if b".vision.block_count" in stream.read(_START):
            return path
    if cached := repository_of(path):  # each file lies in the snapshot that was newest at its download
        for folder in (cached[1], *snapshots(cached[0])):
            if found := mmproj_among(path.name, gguf_files(folder), alone=True):
                return folder / found
        return None
    for folder in (path.parent, *([path.parent.parent] if is_subfolder(path.parent.name) else [])):
        if found := mmproj_among(path.name, (x.name for x in folder.glob("*.gguf"))):
            return folder / found
    return None


def fetch_mmproj(path: Path, prefetch: hub.Prefetch | None = None) -> Path | None:
    """As `mmproj_beside`, but that of a file from the hub is downloaded if its repository has one."""
    if (found := mmproj_beside(path)) or not (cached := repository_of(path)):
        return found
    file = mmproj_among(path.name, hub.repository_files(cached[0]), alone=True)
    return hub.fetch_gguf(cached[0], file, lambda kind: None, prefetch) if file else None


def read_mmproj(path: Path) -> tuple[Metadata, list[TensorInfo]]:
    """Its metadata, and its tensors for pictures."""
    metadata, entries = read_whole_gguf(path)
    kind = metadata.need("general.architecture", str)
    if kind != "clip" and f"{kind}.vision.block_count" in metadata.values:
        own = {key.replace(kind, "clip", 1): x for key, x in metadata.values.items() if key.startswith(kind)}
        implied = {"clip.has_vision_encoder": True, "clip.projector_type": f"{kind} {IN_OLLAMA}"}
        metadata = replace(metadata, values=own | implied)
        entries = [x for x in entries if x.name.startswith(("v.", "mm."))]
    elif kind != "clip":
        raise ForerunError(f"{path} is no mmproj file; name the one that was published with the model")
    if not metadata.get("clip.has_vision_encoder", bool):
        raise ForerunError(f"{path} holds no vision tower")
    entries = [replace(x, shape=tower_shape(x.shape)) for x in entries if not x.name.startswith(_AUDIO)]
    # Until May 2025, the converter gave each of these two the other's name.
    down = next((x.shape for x in entries if x.name == "v.blk.0.ffn_down.weight"), (0, 0))
    if down[0] != down[-1] == metadata.get("clip.vision.embedding_length", int):
        entries = [replace(x, name=re.sub("|".join(_SWAPS), lambda m: _SWAPS[m[0]], x.name)) for x in entries]
    return metadata, entries


def projector_type(metadata: Metadata) -> str:
    return metadata.get("clip.vision.projector_type", str) or metadata.need("clip.projector_type", str)


def clip_config(metadata: Metadata) -> tuple[dict[str, Any], dict[str, Any]]:
    """What every mmproj states of the tower and of the processor, under transformers' keys."""
    config = {ours: metadata.values.get(f"clip.vision.{theirs}") for ours, theirs in _CONFIG.items()}
    config["hidden_act"] = "silu" if metadata.get("clip.use_silu", bool) else None
    processor = {key: metadata.values.get(f"clip.vision.{key}") for key in ("image_mean", "image_std")}
    return config, processor


def tower_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A convolution's kernel reads as a row for each output."""
    return (shape[0], math.prod(shape[1:])) if len(shape) > 3 else as_matrix(shape) or (1,)
