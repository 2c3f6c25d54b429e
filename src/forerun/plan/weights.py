"""Weights as a checkpoint holds them: described at load, read only when a backend packs them."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

import numpy as np
from numpy.typing import NDArray

GROUP = 32  # neighbouring inputs that share a scale


class Form(Enum):
    """How numbers are encoded. Q8 and Q4 are GGUF's Q8_0 and Q4_0: an f16 scale, then a group's integers."""

    F32 = "f32"
    F16 = "f16"
    BF16 = "bf16"
    Q8 = "q8"
    Q4 = "q4"

    @property
    def quantized(self) -> bool:
        return self in (Form.Q8, Form.Q4)

    def nbytes(self, count: int) -> int:
        """The size of `count` numbers; a quantized form holds whole groups only."""
        return count * _GROUP_BYTES[self] // GROUP


_GROUP_BYTES = {Form.F32: 128, Form.F16: 64, Form.BF16: 64, Form.Q8: 34, Form.Q4: 18}


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix [outputs, inputs], or a vector, which reads as one row."""

    name: str
    shape: tuple[int, ...]
    stored: Form  # the encoding that `read` returns
    form: Form  # the encoding to compute in; a backend converts while it packs
    read: Callable[
        [int, int], NDArray[np.uint8]
    ]  # rows [start, stop) as contiguous [rows, bytes]; thread-safe

    @property
    def rows(self) -> int:
        return self.shape[0] if len(self.shape) > 1 else 1

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def nbytes(self) -> int:
        """The memory that it takes once packed."""
        return self.rows * self.form.nbytes(self.columns)

    def floats(self) -> NDArray[np.float32]:
        """The stored values, whole."""
        return decode(self.read(0, self.rows), self.stored).reshape(self.shape)


def decode(raw: NDArray[np.uint8], form: Form) -> NDArray[np.float32]:
    """[rows, bytes] to [rows, columns], exactly."""
    if form.quantized:
        integers, scales = split_groups(raw, form)
        return (integers * scales[..., None]).reshape(len(raw), -1)
    if form is Form.BF16:
        return (raw.view("<u2").astype(np.uint32) << 16).view(np.float32)
    return raw.view("<f2" if form is Form.F16 else "<f4").astype(np.float32)


def split_groups(raw: NDArray[np.uint8], form: Form) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """A quantized [rows, bytes] as integers [rows, groups, GROUP] and scales [rows, groups]."""
    groups = raw.reshape(len(raw), -1, form.nbytes(GROUP))
    scales = groups[..., :2].copy().view("<f2")[..., 0].astype(np.float32)
    body = groups[..., 2:]
    if form is Form.Q8:
        return body.view(np.int8), scales
    return np.concatenate([body & 15, body >> 4], axis=-1).astype(np.int8) - np.int8(8), scales
