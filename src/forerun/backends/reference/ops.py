"""The arithmetic of one row. Sums are taken in float64; what passes between ops is float32."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forerun.plan.ops import Activation, Rope
from forerun.plan.shapes import CacheShape
from forerun.plan.weights import GROUP, QuantType, Weight, decode, encode

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Matrix:
    values: Floats  # [outputs, inputs], exactly as the weight's form holds them
    form: QuantType

    @classmethod
    def of(cls, weight: Weight) -> "Matrix":
        values = weight.floats()
        if weight.form is not weight.stored:
            values = decode(encode(values, weight.form), weight.form)
        return cls(values, weight.form)


def quantize_groups(groups: Floats) -> tuple[Floats, Floats]:
    """Integers and scales: each group scaled so that its largest is 127, and rounded to even."""
    largest = np.abs(groups).max(axis=1, keepdims=True)
    inverse = np.divide(np.float32(127), largest, out=np.zeros_like(largest), where=largest > 1e-30)
    return np.rint(groups * inverse), largest / np.float32(127)


def quantize(x: Floats, span: int = GROUP) -> NDArray[np.float64]:
    """x as a quantized weight or key meets it."""
    integers, scales = quantize_groups(x.reshape(-1, span))
    return (integers.astype(np.float64) * scales).reshape(x.shape)


def hadamard(heads: Floats) -> Floats:
    """Turns each head, in blocks of the largest power of two that divides it. It is its own inverse."""
    block, x = heads.shape[-1] & -heads.shape[-1], heads
    for level in range(block.bit_length() - 1):
        a, b = x.reshape(-1, 2, 1 << level).swapaxes(0, 1)
        x = np.stack([a + b, a - b], axis=1)
    return np.asarray(x.reshape(heads.shape) * (1 / np.sqrt(np.float32(block))), np.float32)


def matmul(x: Floats, matrix: Matrix) -> Floats:
    seen = quantize(x, matrix.form.span) if matrix.form.quantized else x.astype(np.float64)
    return np.asarray(np.einsum("oi,i->o", matrix.values, seen), np.float32)


def gated(x: Floats, gate: Floats, function: Activation) -> Floats:
    g = gate.astype(np.float64)
    match function:
        case Activation.SILU:
            opened = g / (1 + np.exp(-g))
        case Activation.GELU:
            opened = g / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (g + 0.044715 * g**3)))
        case Activation.RELU2:
            opened = np.maximum(g, 0) ** 2
        case Activation.SIGMOID:
            opened = 1 / (1 + np.exp(-g))
    return np.asarray(opened * x, np.float32)


def gated_matmul(x: Floats, gate: Matrix, up: Matrix, function: Activation) -> Floats:
    return gated(matmul(x, up), matmul(x, gate), function)


def route(scores: Floats, active: int, renormalized: bool) -> list[tuple[int, np.float32]]:
    """The active experts, best first, each with its share."""
    best = top_k(scores, active)
    shares = np.exp(scores[best] - np.float64(log_sum_exp(scores[best] if renormalized else scores)))
    return list(zip(best.tolist(), shares.astype(np.float32), strict=True))


def norm(x: Floats, gain: Floats, eps: float) -> Floats:
    runs = x.reshape(-1, len(gain)).astype(np.float64)
    return np.asarray(
        runs / np.sqrt(np.mean(runs**2, axis=1, keepdims=True) + eps) * gain, np.float32
    ).ravel()


def rope(heads: Floats, position: int, turn: Rope) -> Floats:
    half = len(turn.frequencies)
    first, second, rest = np.split(heads, [half, 2 * half], axis=1)
    cos, sin = ((f(position * turn.frequencies) * turn.scale).astype(np.float32) for f in (np.cos, np.sin))
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=1)


def is_close(guess: Floats, exact: Floats, tolerance: float) -> bool:
    wide = exact.astype(np.float64)
    return bool(np.linalg.norm(guess - wide) <= tolerance * np.linalg.norm(wide))


def attention(q: Floats, keys: Floats, values: Floats, scale: float, shape: CacheShape) -> Floats:
    """q is [heads * head_size]; keys and values are [positions, kv_heads, head_size], as stored."""
    grouped = q.reshape(shape.kv_heads, -1, shape.head_size)
    met = quantize(hadamard(grouped)) if shape.keys.quantized else grouped.astype(np.float64)
    scores = met @ keys.transpose(1, 2, 0) * scale
    shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
    shares /= shares.sum(axis=-1, keepdims=True)
    out = np.asarray(shares @ values.transpose(1, 0, 2), np.float32)
    return (hadamard(out) if shape.values.quantized else out).reshape(-1)


def log_sum_exp(row: Floats) -> float:
    largest = float(row.max())
    return largest + float(np.log(np.exp(row.astype(np.float64) - largest).sum()))


def top_k(row: Floats, k: int) -> NDArray[np.int32]:
    return np.argsort(-row, kind="stable")[:k].astype(np.int32)
