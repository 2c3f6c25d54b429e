"""Safetensors files: a length, a JSON table of tensors, then their bytes."""

import math
import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from forerun.errors import ForerunError
from forerun.load.derived import vector
from forerun.load.quantization import unpacker
from forerun.load.stored import StoredTensor, TensorTable
from forerun.load.text import leaves_folder, parse_json, read_json
from forerun.load.weight_file import MAX_HEADER, WeightFile
from forerun.plan.weights import Weight

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"

_NOT_TEXT = re.compile(
    r"(model\.)?(vision_\w+|visual|audio_tower|multi_modal_projector|mm_projector|connector|image_newline)\b"
    r"|(model\.)?embed_(vision|audio)\.|.*\.inv_freq$"
)
_WRAPPER = re.compile(r"^language_model\.|(?<=^model\.)(language_model|text_model)\.")
_MOST_CONSTANTS = 4096

# From a pattern in a tensor's name to what replaces it, each in turn. None leaves the tensor unread.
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
        if leaves_folder(name):
            raise ForerunError(f"{index} names {name!r}, which is outside the model's folder")
        if not name.endswith(".safetensors"):
            raise ForerunError(f"{index} names {name!r}, which is not a safetensors file")
    return names


def read_tensors(
    folder: Path,
    renamed: Renames,
    quantization: Mapping[str, Any] | None = None,
    integers: Container[str] = (),
) -> dict[str, Weight]:
    """The language model's tensors, from every shard.

    `quantization` is the quantization_config. The tensors named in `integers` hold token ids.
    """
    table = TensorTable(str(folder), {})
    for shard in shard_names(folder):
        if not (folder / shard).exists():
            raise _missing(folder, shard)
        for tensor in _entries(WeightFile(folder / shard), renamed):
            if table.left.setdefault(tensor.name, tensor) is not tensor:
                raise tensor.file.damaged(f"it holds a second copy of {tensor.name!r}")
    weights = unpacker(quantization, str(folder))(table) if quantization else []
    weights += [_integers(x) if x.name in integers else x.weight() for x in table.left.values()]

    # Renaming comes last, so that a family's patterns need not know a quantized matrix's parts.
    tensors: dict[str, Weight] = {}
    for weight in weights:
        if (name := new_name(weight.name, renamed)) is None:
            continue
        if name in tensors:
            raise ForerunError(f"{folder} holds a second copy of {name!r}; download it again")
        tensors[name] = replace(weight, name=name)
    return tensors


def other_tensors(folder: Path, renamed: Renames) -> list[StoredTensor]:
    """Those that are no part of the language model, renamed from their names less "model."."""
    found = []
    for shard in shard_names(folder):
        file = WeightFile(folder / shard)
        for stated, entry, data in _header(file):
            name = _NOT_TEXT.match(stated) and new_name(stated.removeprefix("model."), renamed)
            if name and not name.endswith(".inv_freq"):
                found.append(_stored(file, name, entry, data))
    return found


def read_constants(folder: Path, pattern: str) -> dict[str, list[int]]:
    """The short lists of integers whose names match, which floats would not hold exactly."""
    constants = {}
    for shard in shard_names(folder):
        for tensor in _entries(WeightFile(folder / shard), {}):
            if re.search(pattern, tensor.name):
                if (
                    tensor.dtype != "I64"
                    or len(tensor.shape) != 1
                    or not 0 < tensor.shape[0] <= _MOST_CONSTANTS
                ):
                    raise tensor.file.damaged(f"{tensor.name!r} is not a short list of 64-bit integers")
                tensor.check_size()
                constants[tensor.name] = tensor.read().ravel().tolist()
    return constants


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


def all_tensors(file: WeightFile) -> list[StoredTensor]:
    """Under the names that the file states."""
    return [_stored(file, name, entry, data) for name, entry, data in _header(file)]


def tensor_name(stated: str, renamed: Renames) -> str | None:
    """What `read_tensors` calls a tensor. None if it is no part of the language model."""
    return None if _NOT_TEXT.match(stated) else new_name(_WRAPPER.sub("", stated), renamed)


def _entries(file: WeightFile, renamed: Renames) -> Iterator[StoredTensor]:
    """The language model's, without the prefix that a multimodal checkpoint gives them."""
    for stated, entry, data in _header(file):
        if tensor_name(stated, renamed) is not None:
            yield _stored(file, _WRAPPER.sub("", stated), entry, data)


def _header(file: WeightFile) -> list[tuple[str, Any, int]]:
    """Each tensor's name and entry, and where the offsets count from."""
    length = int.from_bytes(file.read(0, 8).tobytes(), "little")
    if length > MAX_HEADER:
        raise file.damaged("it does not start with a safetensors header")
    table = parse_json(file.read(8, length).tobytes(), f"the header of {file.path}")
    table.pop("__metadata__", None)
    return [(name, entry, 8 + length) for name, entry in table.items()]


def _stored(file: WeightFile, name: str, entry: Any, data: int) -> StoredTensor:
    if not _well_formed(entry):
        raise file.damaged(f"the entry for {name!r} is malformed")
    start, end = entry["data_offsets"]
    return StoredTensor(name, entry["dtype"], tuple(entry["shape"]), file, data + start, end - start)


def new_name(name: str, renamed: Renames) -> str | None:
    for pattern, new in renamed.items():
        if new is not None:
            name = re.sub(pattern, new, name)
        elif re.search(pattern, name):
            return None
    return name


def _integers(tensor: StoredTensor) -> Weight:
    """As floats, which hold any token's id exactly."""
    if tensor.dtype not in ("I64", "I32"):
        return tensor.weight()
    tensor.check_size()
    return vector(tensor.name, math.prod(tensor.shape), lambda: tensor.read().astype(np.float32))


def _well_formed(entry: Any) -> bool:
    match entry:
        case {"dtype": str(), "shape": list(shape), "data_offsets": [start, end]} if len(shape) <= 8:
            return all(type(number) is int and 0 <= number < 1 << 63 for number in (*shape, start, end))
    return False
