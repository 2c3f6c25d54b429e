"""The GGUF container: typed metadata, a table of tensors, then their bytes.

The gguf package's reader makes an array for every string, which takes seconds on a vocabulary.
"""

import math
import re
import struct
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ForerunError
from forerun.load.gguf_types import FORMS, tensor
from forerun.load.weight_file import MAX_HEADER, WeightFile
from forerun.plan.weights import QuantType, Weight

T = TypeVar("T")

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_FLOAT32, _STRING, _ARRAY = 6, 8, 9
_INTEGERS = {26: "<i4", 27: "<i8"}  # types of tensors
_MAX_ITEMS = 1 << 22  # in any list; the largest vocabularies have a tenth as many merges
_CONTESTED = 40  # forks number their own types from here
# Vision, audio, their projectors, and Ollama's form of a head.
_UNREAD = ("v.", "model.vision_tower.", "a.", "mm.", "mtp.")
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)?", re.DOTALL)
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Metadata:
    path: Path
    values: dict[str, Any]

    def get(self, key: str, kind: type[T]) -> T | None:
        value = self.values.get(key)
        if value is None:
            return None
        if type(value) is int and kind in (float, bool):
            value = float(value) if kind is float else bool(value)
        if type(value) is not kind:
            raise ForerunError(f"{self.path}: {key!r} must be one {kind.__name__}, not {value!r:.40}")
        return value

    def need(self, key: str, kind: type[T]) -> T:
        value = self.get(key, kind)
        if value is None:
            raise ForerunError(f"{self.path} lacks {key!r}; convert the model again")
        return value

    def list_of(self, key: str, kind: type[T]) -> list[T]:
        items = self.need(key, list)
        if items and type(items[0]) is not kind:  # a GGUF array has one type
            raise ForerunError(f"{self.path}: {key!r} must be a list of {kind.__name__}")
        return items


@dataclass(frozen=True)
class TensorInfo:
    """A tensor as the table lists it."""

    file: WeightFile
    name: str
    shape: tuple[int, ...]  # outermost first
    type: int
    offset: int  # from the start of the file

    def weight(self, name: str) -> Weight:
        return replace(tensor(self.file, self.name, self.shape, self.type, self.offset), name=name)

    def integers(self) -> NDArray[np.int64]:
        if self.type not in _INTEGERS or len(self.shape) != 1 or not 0 < self.shape[0] <= _MAX_ITEMS:
            raise self.file.damaged(f"{self.name!r} is not a list of integers")
        kind = np.dtype(_INTEGERS[self.type])
        self.file.require(self.offset + self.shape[0] * kind.itemsize)
        return self.file.read(self.offset, self.shape[0] * kind.itemsize).view(kind).astype(np.int64)


def read_gguf(path: Path) -> tuple[Metadata, list[TensorInfo]]:
    """A model's metadata and its language tensors, given any one of its parts."""
    metadata, entries = read_whole_gguf(path)
    return metadata, [entry for entry in entries if not entry.name.startswith(_UNREAD)]


def read_whole_gguf(path: Path) -> tuple[Metadata, list[TensorInfo]]:
    """With the tensors of towers and projectors too."""
    metadata, entries = _read_part(path)
    count = metadata.get("split.count", int) or 1
    if count > 1:
        parts = [_read_part(part) for part in _parts(path, count)]
        metadata = parts[0][0]
        entries = [entry for _, listed in parts for entry in listed]
        if metadata.get("split.tensors.count", int) not in (None, len(entries)):
            raise ForerunError(f"the parts of {path} do not belong together; download them again")
    return metadata, entries


def architecture_in(start: bytes) -> str | None:
    """The architecture that a file's first bytes name. Writers put its key first."""
    key = b"general.architecture"
    rest = start.partition(_LENGTH.pack(len(key)) + key + struct.pack("<I", _STRING))[2]
    end = 8 + int.from_bytes(rest[:8], "little")
    return rest[8:end].decode("utf-8", "replace") if end <= len(rest) else None


def _parts(path: Path, count: int) -> list[Path]:
    match = _PART.fullmatch(path.name)
    if not match or int(match[2]) != count:
        raise ForerunError(
            f"{path} is one of {count} parts; name them NAME-00001-of-{count:05}.gguf and so on"
        )
    parts = [path.with_name(f"{match[1]}-{n:05}-of-{match[2]}{match[3] or ''}") for n in range(1, count + 1)]
    for part in parts:
        if not part.exists():
            raise ForerunError(f"{part} is missing; download all {count} parts into one folder")
    return parts


def _read_part(path: Path) -> tuple[Metadata, list[TensorInfo]]:
    file = WeightFile(path)
    header = _Header(file)
    if not b"GGUF".startswith(header.take(min(file.size, 4))):
        raise ForerunError(
            f"{path} is not a GGUF file; for safetensors, give the folder that holds config.json"
        )
    version = header.number("I")
    if version not in (2, 3):
        what = "a big-endian GGUF file" if version in (2 << 24, 3 << 24) else f"GGUF version {version}"
        raise ForerunError(f"{path} is {what}, which is not supported; convert the model again")
    tensors, keys = header.count(), header.count()
    metadata = Metadata(path, {header.string(): header.value(header.number("I")) for _ in range(keys)})
    table = [
        (header.string(), header.shape(), header.number("I"), header.number("Q")) for _ in range(tensors)
    ]
    alignment = metadata.get("general.alignment", int)
    if alignment is None:
        alignment = 32
    if alignment.bit_count() != 1 or alignment < 0:
        raise file.damaged(f"its alignment, {alignment}, is not a power of two")
    data = header.position + -header.position % alignment
    entries = [TensorInfo(file, name, shape, kind, data + offset) for name, shape, kind, offset in table]
    _check_extents(entries, alignment)
    return metadata, entries


def _check_extents(entries: list[TensorInfo], alignment: int) -> None:
    """Forks give one number to different types, which shows as a tensor that does not fit its place."""
    for entry, following in pairwise(sorted(entries, key=lambda entry: entry.offset)):
        form, count, room = FORMS.get(entry.type), math.prod(entry.shape), following.offset - entry.offset
        if form is None or (form.quantized and count % form.block):
            continue
        spare, tensor = room - form.nbytes(count), f"{entry.file.path}: tensor {entry.name!r}"
        if form is QuantType.Q2_0 and spare < 0 <= room - QuantType.PQ2_0.nbytes(count):
            raise ForerunError(
                f"{tensor} is an early Q2_0 with groups of 128, which is not supported; "
                "use the model's PQ2_0 file"
            )
        if spare < 0 or (spare >= alignment and entry.type >= _CONTESTED):
            raise ForerunError(
                f"{tensor} has {room:,} bytes, but its type {entry.type} ({form.name}) takes "
                f"{room - spare:,}; the file is damaged, or its maker gives that number to another type"
            )


class _Header:
    """A cursor over the start of a file, which reads ahead because no field gives the header's length."""

    def __init__(self, file: WeightFile) -> None:
        self._file = file
        self._data = b""
        self.position = 0

    def _reach(self, end: int) -> bytes:
        have = len(self._data)
        if end > have:
            if end > MAX_HEADER:
                raise self._file.damaged("a length in its header is impossibly large")
            self._file.require(end)
            ahead = min(max(end, 2 * have, 1 << 20), self._file.size)
            self._data += self._file.read(have, ahead - have).tobytes()
        return self._data

    def take(self, count: int) -> bytes:
        start, self.position = self.position, self.position + count
        return self._reach(self.position)[start : self.position]

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(f"<{code}")))

    def number(self, code: str) -> int:
        return int(self.numbers(code, 1)[0])

    def count(self) -> int:
        count = self.number("Q")
        if count > _MAX_ITEMS:
            raise self._file.damaged(f"its header lists {count:,} items")
        return count

    def shape(self) -> tuple[int, ...]:
        rank = self.number("I")
        if rank > 4:
            raise self._file.damaged(f"a tensor has {rank:,} dimensions")
        return self.numbers("Q", rank)[::-1]

    def string(self) -> str:
        return self.strings(1)[0]

    def strings(self, count: int) -> list[str]:
        # Nearly all of a header passes through this loop, so it makes no method call for a string.
        data, end, out = self._data, self.position, []
        for _ in range(count):
            start = end + 8
            if start > len(data):
                data = self._reach(start)
            end = start + _LENGTH.unpack_from(data, end)[0]
            if end > len(data):
                data = self._reach(end)
            out.append(data[start:end].decode("utf-8", "replace"))
        self.position = end
        return out

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind == _STRING:
            return self.string()
        if kind == _FLOAT32:  # the shortest decimal that rounds to it is what the config said: 1e-05
            return float(str(np.float32(self.numbers("f", 1)[0])))
        if kind in _SCALARS:
            return self.numbers(_SCALARS[kind], 1)[0]
        if kind != _ARRAY or depth > 4:
            raise self._file.damaged(f"its header has a value of unknown type {kind}")
        kind, count = self.number("I"), self.count()
        if kind == _STRING:
            return self.strings(count)
        if kind in _SCALARS:
            return list(self.numbers(_SCALARS[kind], count))
        return [self.value(kind, depth + 1) for _ in range(count)]
