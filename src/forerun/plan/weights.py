"""Weights as a checkpoint holds them: described at load, read only when a backend packs them."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from forerun.plan.blocks import ENCODINGS, Blocks, Codebook

GROUP = 32  # neighbouring inputs that share a scale


class QuantType(Enum):
    """How numbers are encoded, mostly by GGUF's names. Q8 and Q4 are its Q8_0 and Q4_0.

    The TERNARY forms are Q2_0 and PQ2_0 with a scale in f32.
    """

    F32 = "f32"
    F16 = "f16"
    BF16 = "bf16"
    Q8 = "q8"
    Q4 = "q4"
    Q4_1 = "q4_1"
    Q5_0 = "q5_0"
    Q5_1 = "q5_1"
    Q2_K = "q2_k"
    Q3_K = "q3_k"
    Q4_K = "q4_k"
    Q5_K = "q5_k"
    Q6_K = "q6_k"
    IQ4_NL = "iq4_nl"
    IQ4_XS = "iq4_xs"
    TQ1_0 = "tq1_0"
    TQ2_0 = "tq2_0"
    Q2_0 = "q2_0"
    PQ2_0 = "pq2_0"
    PTQ1_0 = "ptq1_0"
    TERNARY_64 = "ternary_64"
    TERNARY_128 = "ternary_128"
    MXFP4 = "mxfp4"
    IQ1_S = "iq1_s"
    IQ1_M = "iq1_m"
    IQ2_XXS = "iq2_xxs"
    IQ2_XS = "iq2_xs"
    IQ2_S = "iq2_s"
    IQ3_XXS = "iq3_xxs"
    IQ3_S = "iq3_s"

    @property
    def quantized(self) -> bool:
        return self.value in ENCODINGS

    @property
    def writable(self) -> bool:
        """Whether a backend can convert to it. The other forms are computed in only where they are stored."""
        return not self.quantized or self in (QuantType.Q8, QuantType.Q5_0, QuantType.Q4)

    @property
    def block(self) -> int:
        """A matrix's rows hold whole blocks of this many weights."""
        return ENCODINGS[self.value].block if self.quantized else GROUP

    @property
    def span(self) -> int:
        """How many activations share a scale when they meet a quantized matrix."""
        return ENCODINGS[self.value].span

    @property
    def codebook(self) -> Codebook | None:
        """The table that a block's indices point into, in the forms that have one."""
        return ENCODINGS[self.value].codebook if self.quantized else None

    @property
    def bits(self) -> float:
        """The memory that a weight takes once packed, with its share of the scales."""
        size = ENCODINGS[self.value].packed_bytes if self.quantized else self.nbytes(self.block)
        return 8 * size / self.block

    def nbytes(self, count: int) -> int:
        """The stored size of `count` numbers; a quantized form holds whole blocks only."""
        if self.quantized:
            return count * ENCODINGS[self.value].stored_bytes // self.block
        return count * (4 if self is QuantType.F32 else 2)


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix [outputs, inputs], or a vector, which reads as one row."""

    name: str
    shape: tuple[int, ...]
    stored: QuantType  # the encoding that `read` returns
    form: QuantType  # the encoding to compute in; a backend converts while it packs
    read: Callable[[int, int], NDArray[np.uint8]]  # rows [start, stop) as contiguous bytes; thread-safe
    origin: str | None = None  # the file's own type, if no form holds it: `read` gives its floats, or q8
    headroom: bool = False  # in q8, it may meet activations that are rounded more coarsely, which is faster

    @property
    def rows(self) -> int:
        return self.shape[0] if len(self.shape) > 1 else 1

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def takes_headroom(self) -> bool:
        return self.headroom and self.form is QuantType.Q8

    @cached_property
    def nbytes(self) -> int:
        """The memory that it takes once packed."""
        return self.rows * int(self.columns * self.form.bits) // 8

    @property
    def stored_bytes(self) -> int:
        """Its size as `read` returns it, before packing."""
        return self.rows * self.stored.nbytes(self.columns)

    def floats(self) -> NDArray[np.float32]:
        """The stored values, whole."""
        return decode(self.read(0, self.rows), self.stored).reshape(self.shape)


def decode(raw: NDArray[np.uint8], form: QuantType) -> NDArray[np.float32]:
    """[rows, bytes] to [rows, columns], exactly."""
    if form.quantized:
        return split(raw, form).floats()
    if form is QuantType.BF16:
        return (raw.view("<u2").astype(np.uint32) << 16).view(np.float32)
    return raw.view("<f2" if form is QuantType.F16 else "<f4").astype(np.float32)


def encode(values: NDArray[np.float32], form: QuantType) -> NDArray[np.uint8]:
    """[rows, columns] to [rows, bytes] of a writable form, rounded as the CPU's packer rounds."""
    import gguf  # slow to import, and the CPU backend does without

    kind = gguf.GGMLQuantizationType[form.name + ("_0" if form in (QuantType.Q8, QuantType.Q4) else "")]
    return np.ascontiguousarray(gguf.quantize(values, kind)).view(np.uint8)


def split(raw: NDArray[np.uint8], form: QuantType) -> Blocks:
    """[rows, bytes] of any quantized form as integers and their scales, exactly."""
    return ENCODINGS[form.value].split(raw)


def ternary(
    name: str, shape: tuple[int, int], trits: Callable[[int, int], NDArray[np.int8]], scale: float
) -> Weight:
    """The matrix `trits` * float32(`scale`), exactly. `trits` gives rows [start, stop) as -1, 0 and 1.

    Columns that are no multiple of 64 fit no 2-bit form, and are held as f32.
    """
    exact = np.float32(scale)
    with np.errstate(over="ignore"):
        short = exact.astype(np.float16)
    if short == exact:
        head, forms = np.frombuffer(short.tobytes(), np.uint8), (QuantType.PQ2_0, QuantType.Q2_0)
    else:
        head, forms = np.frombuffer(exact.tobytes(), np.uint8), (QuantType.TERNARY_128, QuantType.TERNARY_64)
    form = next((form for form in forms if shape[1] % form.block == 0), QuantType.F32)

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        if form is QuantType.F32:
            return np.ascontiguousarray(trits(start, stop) * exact, np.float32).view(np.uint8)
        codes = np.ascontiguousarray(trits(start, stop) + 1, np.uint8)
        fours = codes.view("<u4").reshape(-1, form.block // 4)
        blocks = np.empty((len(fours), form.nbytes(form.block)), np.uint8)
        blocks[:, : len(head)] = head
        blocks[:, len(head) :] = fours * np.uint32(0x01041040) >> 24  # gathers four bytes' low two bits
        return blocks.reshape(stop - start, form.nbytes(shape[1]))

    return Weight(name, shape, form, form, read)
