"""One file of the disk cache: some arrays of bytes, under a checksum that also covers the file's name."""

import struct
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import BinaryIO

import numpy as np
import xxhash

from forerun.cache.portable import Bytes

VERSION = 1
_MAGIC = b"FRDC"
_HEADER = struct.Struct("<4sI16s")  # the magic, the version, and the checksum of the name and of all the rest


def write_entry(file: BinaryIO, name: str, parts: Sequence[Bytes]) -> None:
    sizes = np.array([len(parts), *map(len, parts)], "<u8").view(np.uint8)
    file.write(_header(name, [sizes, *parts]))
    for part in (sizes, *parts):
        file.write(part.data)


def parse_entry(content: Bytes, name: str) -> list[Bytes] | None:
    """Its parts, or None unless it is just what was written under this name."""
    body = content[_HEADER.size :]
    if content[: _HEADER.size].tobytes() != _header(name, [body]):
        return None
    (count,) = struct.unpack_from("<Q", body.data)
    ends = accumulate(struct.unpack_from(f"<{count}Q", body.data, 8), initial=8 * (count + 1))
    return [body[start:end] for start, end in pairwise(ends)]


def entry_bytes(parts: Sequence[Bytes]) -> int:
    return _HEADER.size + 8 * (len(parts) + 1) + sum(map(len, parts))


def _header(name: str, body: Sequence[Bytes]) -> bytes:
    checksum = xxhash.xxh3_128(name.encode())
    for part in body:
        checksum.update(part.data)
    return _HEADER.pack(_MAGIC, VERSION, checksum.digest())
