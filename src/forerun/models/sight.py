"""Finds the vision half of a checkpoint, and has its family record it."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from forerun.errors import ForerunError
from forerun.load import Checkpoint, hub
from forerun.load.folder import PROCESSOR_FILES, config_section, read_processor
from forerun.load.hub_cache import repository_of
from forerun.load.mmproj import (
    clip_config,
    fetch_mmproj,
    mmproj_beside,
    projector_type,
    read_mmproj,
    tower_shape,
)
from forerun.load.safetensors import new_name, other_tensors
from forerun.load.text import read_json
from forerun.load.weight_file import WeightFile
from forerun.models.reader import CheckpointReader
from forerun.models.registry import vision_families
from forerun.models.vision import MOST_PATCHES, Vision, VisionFamily, VisionSource
from forerun.plan.ops import HIDDEN
from forerun.plan.weights import QuantType, Weight

_Named = str | os.PathLike[str] | None


class _TowerFiles(NamedTuple):
    name: str  # for messages
    family: VisionFamily
    config: dict[str, Any]
    processor: dict[str, Any]
    tensors: list[tuple[WeightFile, Weight]]


def record_vision(
    checkpoint: Checkpoint, weights: str = "auto", mmproj: _Named = None, cached_only: bool = False
) -> Vision:
    """No weight is read. Unless `cached_only`, what the hub's cache lacks for pictures is fetched.

    `mmproj` names the file that holds the tower. A model that cannot see raises an error that says why.
    """
    try:
        found = _tower_of(checkpoint, mmproj, cached_only)
    except OSError as error:
        raise ForerunError(f"cannot read {error.filename or checkpoint.name}: {error.strerror}") from error
    wanted = _form(checkpoint, weights)
    tensors = {x.name: _in_form(x, wanted) for _, x in found.tensors}
    kind = "gguf" if mmproj else checkpoint.format
    tower = replace(checkpoint, name=found.name, config=found.config, tensors=tensors, format=kind)
    reader = CheckpointReader(tower)
    source = VisionSource(reader, CheckpointReader(replace(tower, config=found.processor)), checkpoint)
    vision = found.family.record(source)
    reader.refuse_unused(lambda name: True)
    if vision.most_patches > MOST_PATCHES:
        raise reader.refusal(f"its tiles have {vision.most_patches} patches; forerun takes {MOST_PATCHES}")
    if vision.projector.outputs[HIDDEN].width % source.width:
        raise _of_another_model(found.name, checkpoint)
    stamps = sorted({file.opened_as for file, _ in found.tensors})
    identity = ascii((stamps, wanted, found.config, found.processor))
    return replace(vision, identity=hashlib.sha256(identity.encode()).hexdigest())


def sees_at(path: Path, mmproj: _Named = None) -> bool:
    """Whether this machine has a tower of a known family for the model in this folder or GGUF file."""
    try:
        if not mmproj and path.is_dir():
            _folder_family(read_json(path / "config.json"), str(path))
        elif file := Path(os.path.expanduser(mmproj)) if mmproj else mmproj_beside(path):
            _gguf_family(_projector_in(file, file.stat().st_mtime_ns), str(file))
        else:
            return False
    except (ForerunError, OSError):
        return False
    return True


@lru_cache(maxsize=1024)
def _projector_in(file: Path, modified: int) -> str:
    return projector_type(read_mmproj(file)[0])


def _tower_of(checkpoint: Checkpoint, mmproj: _Named, cached_only: bool) -> _TowerFiles:
    if mmproj:
        return _of_mmproj(Path(os.path.expanduser(mmproj)), checkpoint)
    if checkpoint.folder:
        return _of_folder(checkpoint.folder, checkpoint.name, cached_only)
    cause = "no mmproj file of its name lies beside it; if it is a model that sees, name one with mmproj"
    try:
        if checkpoint.path and (file := (mmproj_beside if cached_only else fetch_mmproj)(checkpoint.path)):
            return _of_mmproj(file, checkpoint)
    except hub.HubError as error:
        cause = f"no mmproj file is in the cache, and none could be fetched: {error}"
    raise _blind(checkpoint.name, cause)


def _of_folder(folder: Path, name: str, cached_only: bool) -> _TowerFiles:
    outer = read_json(folder / "config.json")
    family = _folder_family(outer, name)
    stored = other_tensors(folder, family.renamed)
    if not stored:
        raise _blind(name, "its files hold only its text half")
    # Earlier releases left the processor's files on the hub.
    if not (processor := read_processor(folder)) and not cached_only and (cached := repository_of(folder)):
        processor = read_processor(hub.fetch_files(cached[0], PROCESSOR_FILES, cached[1].name))
    if not processor:
        raise _blind(name, f"it lacks {PROCESSOR_FILES[0]}; copy that from the model that it was made from")
    tensors = [(x.file, replace(x, shape=tower_shape(x.shape)).weight()) for x in stored]
    config = outer | config_section(outer, "vision_config", folder / "config.json")
    return _TowerFiles(name, family, config, processor, tensors)


def _of_mmproj(path: Path, checkpoint: Checkpoint) -> _TowerFiles:
    metadata, entries = read_mmproj(path)
    family = _gguf_family(projector_type(metadata), str(path))
    if metadata.get("clip.vision.projection_dim", int) not in (None, 0, checkpoint.config.get("hidden_size")):
        raise _of_another_model(str(path), checkpoint)
    (config, processor), (own_config, own_processor) = clip_config(metadata), family.gguf_config(metadata)
    tensors = [(x.file, x.weight(name)) for x in entries if (name := new_name(x.name, family.gguf_renamed))]
    return _TowerFiles(str(path), family, config | own_config, processor | own_processor, tensors)


def _folder_family(outer: dict[str, Any], name: str) -> VisionFamily:
    if not outer.get("vision_config"):
        raise _blind(name, "it is a model of text alone")
    return _among([(x, x.model_types) for x in vision_families()], outer.get("model_type"), name)


def _gguf_family(kind: str, name: str) -> VisionFamily:
    return _among([(x, x.projector_types) for x in vision_families()], kind, name)


def _among(families: list[tuple[VisionFamily, Iterable[str]]], kind: Any, name: str) -> VisionFamily:
    known = {own: family for family, kinds in families for own in kinds}
    if not isinstance(kind, str) or kind not in known:
        raise _blind(name, f"forerun lacks the vision tower of {kind!r:.60}; it runs {', '.join(known)}")
    return known[kind]


def _blind(name: str, cause: str) -> ForerunError:
    return ForerunError(f"{name} reads no pictures: {cause}")


def _of_another_model(name: str, checkpoint: Checkpoint) -> ForerunError:
    return _blind(checkpoint.name, f"the tower in {name} was made for a model of another width")


def _form(checkpoint: Checkpoint, weights: str) -> QuantType | None:
    """None is the stored one. A tower is small beside its model, so 4 bits would save little."""
    if weights == "auto" and checkpoint.format == "gguf":
        return QuantType.Q8 if any(x.stored.quantized for x in checkpoint.tensors.values()) else None
    return QuantType.Q8 if weights == "auto" or QuantType(weights).quantized else QuantType(weights)


def _in_form(weight: Weight, wanted: QuantType | None) -> Weight:
    """A tower's time is all arithmetic, so its q8 matrices take the faster, coarser activations."""
    if wanted is None or len(weight.shape) < 2 or (wanted.quantized and weight.stored.quantized):
        wanted = weight.stored
    return replace(weight, form=wanted, headroom=True)
