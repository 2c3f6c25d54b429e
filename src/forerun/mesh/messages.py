"""What rank 0 tells rank 1, and its answers: a JSON header, then the bytes of any arrays."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_TYPES = ("uint8", "int32", "float32", "float64")


def pack(header: Any, arrays: Sequence[NDArray[Any]] = ()) -> bytes:
    shapes = [(_TYPES.index(array.dtype.name), array.shape) for array in arrays]
    return b"".join([json.dumps([header, shapes]).encode(), b"\n", *(array.tobytes() for array in arrays)])


def unpack(message: bytes) -> tuple[Any, list[NDArray[Any]]]:
    at = message.index(b"\n") + 1
    header, shapes = json.loads(message[:at])
    arrays = []
    for kind, shape in shapes:
        arrays.append(np.frombuffer(message, _TYPES[kind], int(np.prod(shape)), at).reshape(shape).copy())
        at += arrays[-1].nbytes
    return header, arrays
