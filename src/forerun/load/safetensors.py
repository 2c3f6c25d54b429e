"""Safetensors files: a length, a JSON table of tensors, then their bytes."""

import math
import re
from collections.abc import Container, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from forerun.errors import ForerunError
from forerun.load.derived import as_matrix, vector
from forerun.load.ternary import PackedTrits, ternary_weights
from forerun.load.text import parse_json, read_json
from forerun.load.weight_file import MAX_HEADER, WeightFile
from forerun.plan.weights import QuantType, Weight

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"

_FORMS = {"BF16": QuantType.BF16, "F16": QuantType.F16, "F32": QuantType.F32}
_INTEGERS = {"I64": "<i8", "I32": "<i4"}
_NOT_TEXT = re.compile(
    r"(model\.)?(vision_\w+|visual|audio_tower|multi_modal_projector|mm_projector|connector|image_newline)\b"
    r"|.*\.inv_freq$"
)
_WRAPPER = re.compile(r"^language_model\.|(?<=^model\.)(language_model|text_model)\.")

# From a pattern in a tensor's name to what replaces it. None leaves the tensor unread.
Renames = Mapping[str, str | None]


def shard_names(folder: Path) -> list[str]:
    """The files that hold a folder's weights, whether or not they are there."""
    index = folder / INDEX
    if (folder / SINGLE).exists() or not index.exists():
        return [SINGLE]
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards or not all(isinstance(s, str) for s in shards.values()):
        raise ForerunError(f"{index} has no weight_map from tensors to files")
    names = sorted(set(shards.values()))
    for name in names:
        # By spelling, not by resolving: the hub's cache is made of links that leave the folder.
        if name.startswith("/") or ".." in PurePosixPath(name).parts or not name.isprintable():
            raise ForerunError(f"{index} names {name!r}, which is outside the model's folder")
        if not name.endswith(".safetensors"):
            raise ForerunError(f"{index} names {name!r}, which is not a safetensors file")
    return names


def read_tensors(
    folder: Path, renamed: Renames, bitnet: Mapping[str, Any] | None = None, integers: Container[str] = ()
) -> dict[str, Weight]:
    """The language model's tensors, from every shard.

    `bitnet` is the quantization_config of a ternary model. The tensors named in `integers` hold token ids.
    """
    tensors: dict[str, Weight | PackedTrits] = {}
    for shard in shard_names(folder):
        if not (folder / shard).exists():
            raise _missing(folder, shard)
        file = WeightFile(folder / shard)
        for weight in _weights(file, renamed, integers, packs=bool(bitnet)):
            if tensors.setdefault(weight.name, weight) is not weight:
                raise file.damaged(f"it holds a second copy of {weight.name!r}")
    if bitnet:
        return ternary_weights(tensors, bitnet, str(folder))
    return {name: tensor for name, tensor in tensors.items() if isinstance(tensor, Weight)}


def _missing(folder: Path, shard: str) -> ForerunError:
    if shard != SINGLE:
        return ForerunError(f"{folder / shard} is missing, though {INDEX} names it; download it")
    if any(folder.glob("model*-of-*.safetensors")):
        return ForerunError(f"{folder / INDEX} is missing, and the shards need it; download it")
    pickles = sorted(path.name for path in folder.iterdir() if path.suffix in (".bin", ".pt", ".pth"))
    if pickles:
        return ForerunError(
            f"{folder} has only pickled weights ({pickles[0]}), which can run code; use safetensors"
        )
    return ForerunError(f"{folder / SINGLE} is missing; only safetensors and GGUF weights are loaded")


def _weights(
    file: WeightFile, renamed: Renames, integers: Container[str], packs: bool
) -> Iterator[Weight | PackedTrits]:
    length = int.from_bytes(file.read(0, 8).tobytes(), "little")
    if length > MAX_HEADER:
        raise file.damaged("it does not start with a safetensors header")
    table = parse_json(file.read(8, length).tobytes(), f"the header of {file.path}")
    table.pop("__metadata__", None)
    for stated, entry in table.items():
        if (name := _text_name(stated, renamed)) is None:
            continue
        if not _well_formed(entry):
            raise file.damaged(f"the entry for {name!r} is malformed")
        start, end = entry["data_offsets"]
        if name in integers and entry["dtype"] in _INTEGERS:
            yield _integers(file, name, _INTEGERS[entry["dtype"]], 8 + length + start, end - start)
            continue
        shape = entry["shape"]
        if packs and entry["dtype"] == "U8" and len(shape) == 2 and 0 < math.prod(shape) == end - start:
            file.require(8 + length + end)
            yield PackedTrits(name, file, 8 + length + start, (4 * shape[0], shape[1]))
            continue
        stored = _FORMS.get(entry["dtype"])
        if stored is None:
            raise ForerunError(
                f"{file.path}: tensor {name!r} has type {entry['dtype']!r}, which is not supported; "
                f"use a checkpoint in {', '.join(_FORMS)}"
            )
        if end - start != stored.nbytes(math.prod(shape)):
            raise file.damaged(f"the size of {name!r} does not match its shape")
        yield file.weight(name, as_matrix(shape), stored, 8 + length + start)


def _text_name(name: str, renamed: Renames) -> str | None:
    """What the language model calls a tensor, if it is one of its own."""
    if _NOT_TEXT.match(name):
        return None
    name = _WRAPPER.sub("", name)
    for pattern, new in renamed.items():
        if re.search(pattern, name):
            return None if new is None else re.sub(pattern, new, name)
    return name


def _integers(file: WeightFile, name: str, kind: str, offset: int, size: int) -> Weight:
    """As floats, which hold any token's id exactly."""
    count = max(size, 0) // np.dtype(kind).itemsize
    size = count * np.dtype(kind).itemsize
    file.require(offset + size)
    return vector(name, count, lambda: file.read(offset, size).view(kind).astype(np.float32))


def _well_formed(entry: Any) -> bool:
    match entry:
        case {"dtype": str(), "shape": list(shape), "data_offsets": [start, end]} if len(shape) <= 8:
            return all(type(number) is int and 0 <= number < 1 << 63 for number in (*shape, start, end))
    return False
