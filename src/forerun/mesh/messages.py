"""What rank 0 tells rank 1, and its answers: a JSON header, then the bytes of any arrays."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.plan.batch import Batch, Segment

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


def batch_as_message(batch: Batch) -> tuple[list[Any], list[NDArray[Any]]]:
    """A header and its arrays. No target's plan takes inputs, so they are left out."""
    header, arrays = [], list[NDArray[Any]]()
    for x in batch:
        text, placed = x[: Segment._fields.index("inputs")], x.positions is not None
        firsts = [first for first, _ in x.stand_ins]
        header.append((text, list(x.windows.items()), x.spans, x.shift, firsts, placed))
        arrays += [rows for _, rows in x.stand_ins] + ([] if x.positions is None else [x.positions])
    return header, arrays


def batch_from(header: list[Any], arrays: list[NDArray[Any]]) -> Batch:
    rest = iter(arrays)
    return [
        Segment(*text)._replace(
            windows=dict(windows),
            spans=spans,
            shift=shift,
            stand_ins=[(first, next(rest)) for first in firsts],
            positions=next(rest) if placed else None,
        )
        for text, windows, spans, shift, firsts, placed in header
    ]
