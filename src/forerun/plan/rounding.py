"""The reference for what is rounded on the way: activations that meet quantized weights, and the cache.

Each step is in float32, in the kernels' order, since a number that rounds to the other integer would move a
result far more than the rounding itself.
"""

import numpy as np
from numpy.typing import NDArray

from forerun.plan.blocks import Floats
from forerun.plan.weights import GROUP, QuantType

_GRID = np.float32(512)
_REACHES = np.array([8, 7, 7.5, 8.5, 9], np.float32)  # where a group's peak may fall, the first best winning


def quantize_groups(groups: Floats) -> tuple[Floats, Floats]:
    """Integers and scales: each group scaled so that its largest is 127, and rounded to even."""
    largest = np.abs(groups).max(axis=1, keepdims=True)
    inverse = np.divide(np.float32(127), largest, out=np.zeros_like(largest), where=largest > 1e-30)
    return np.rint(groups * inverse), largest / np.float32(127)


def quantize(x: Floats, span: int = GROUP) -> NDArray[np.float64]:
    """x as a quantized weight or key meets it."""
    integers, scales = quantize_groups(x.reshape(-1, span))
    return (integers.astype(np.float64) * scales).reshape(x.shape)


def quantize_with_headroom(x: Floats) -> NDArray[np.float64]:
    """As `quantize`, with steps so long that the like-signed integers of any quad add up to 128 at most.

    Of each eight inputs, 0, 1, 4 and 5 are one quad and the rest another. A CPU without VNNI can then add a
    quad's products with 8-bit weights in 16 bits. A step is about half as long again.
    """
    groups = x.reshape(-1, GROUP)
    signed = np.maximum(np.stack([groups, -groups], axis=1), 0).reshape(len(groups), -1, 2, 2, 2)
    largest = signed.sum(axis=2).sum(axis=3).max(axis=(1, 2))[:, None]
    inverse = np.divide(np.float32(126), largest, out=np.zeros_like(largest), where=largest > 1e-30)
    steps = (largest / np.float32(126)).astype(np.float64)
    return np.asarray(np.rint(groups * inverse) * steps).reshape(x.shape)


def hadamard(heads: Floats) -> Floats:
    """Turns each head, in blocks of the largest power of two that divides it. It is its own inverse."""
    block, x = heads.shape[-1] & -heads.shape[-1], heads
    for level in range(block.bit_length() - 1):
        a, b = x.reshape(-1, 2, 1 << level).swapaxes(0, 1)
        x = np.stack([a + b, a - b], axis=1)
    return np.asarray(x.reshape(heads.shape) * (1 / np.sqrt(np.float32(block))), np.float32)


def stored(heads: Floats, form: QuantType) -> Floats:
    """[heads, head_size] as it reads back. A quantized head stays in the Hadamard basis."""
    if not form.quantized:
        return heads.astype(np.float16).astype(np.float32)
    groups = hadamard(heads).reshape(-1, GROUP)
    integers, scales = quantize_groups(groups) if form is QuantType.Q8 else _nibbles(groups)
    return (integers * scales.astype(np.float16).astype(np.float32)).reshape(heads.shape)


def _nibbles(groups: Floats) -> tuple[Floats, Floats]:
    """Integers from -8 to 7 that point most nearly along each group, and the scale that leaves an error at
    right angles to it."""
    size = np.abs(groups).max(axis=1, keepdims=True)
    peak = np.where(groups.max(axis=1, keepdims=True) == size, -size, size)
    usable = (size > 1e-30) & np.isfinite(size)
    fine = np.rint(groups * (_GRID / peak))
    tries = np.clip(np.rint(fine * (_REACHES / _GRID)[:, None, None]), -8, 7)
    dots = (tries * fine).sum(axis=2)
    best = np.argmax(dots * dots / (tries * tries).sum(axis=2), axis=0), np.arange(len(groups))
    scales = peak / _GRID * ((fine * fine).sum(axis=1) / dots[best])[:, None]
    return np.where(usable, tries[best], 0), np.where(usable, scales, size - size)
