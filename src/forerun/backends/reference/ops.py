"""The arithmetic of one row. Sums are taken in float64; what passes between ops is float32."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forerun.plan.weights import GROUP, Form, Weight, decode

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Matrix:
    values: Floats  # [outputs, inputs], exactly as the weight's form holds them
    quantized: bool

    @classmethod
    def of(cls, weight: Weight) -> "Matrix":
        values = weight.floats()
        return cls(
            values if weight.form is weight.stored else _convert(values, weight.form), weight.form.quantized
        )


def _convert(values: Floats, form: Form) -> Floats:
    import gguf  # slow to import, and only this backend needs it

    kind = gguf.GGMLQuantizationType[form.name + ("_0" if form.quantized else "")]
    return decode(gguf.quantize(values, kind).view(np.uint8), form)


def quantize(x: Floats) -> NDArray[np.float64]:
    """x as a quantized weight meets it: each group scaled so that its largest is 127, and rounded to even."""
    groups = x.reshape(-1, GROUP)
    largest = np.abs(groups).max(axis=1, keepdims=True)
    inverse = np.divide(np.float32(127), largest, out=np.zeros_like(largest), where=largest > 1e-30)
    rounded: NDArray[np.float64] = np.rint(groups * inverse).astype(np.float64) * (largest / np.float32(127))
    return rounded.reshape(-1)


def matmul(x: Floats, matrix: Matrix) -> Floats:
    seen = quantize(x) if matrix.quantized else x.astype(np.float64)
    return np.asarray(np.einsum("oi,i->o", matrix.values, seen), np.float32)


def gated_matmul(x: Floats, gate: Matrix, up: Matrix) -> Floats:
    opened = matmul(x, gate).astype(np.float64)
    return np.asarray(opened / (1 + np.exp(-opened)) * matmul(x, up), np.float32)


def norm(x: Floats, gain: Floats, eps: float) -> Floats:
    return np.asarray(x / np.sqrt(np.mean(x.astype(np.float64) ** 2) + eps) * gain, np.float32)


def rope(x: Floats, position: int, frequencies: NDArray[np.float64]) -> Floats:
    """[heads * head_size] to [heads, head_size]"""
    first, second = np.split(x.reshape(-1, 2 * len(frequencies)), 2, axis=1)
    cos, sin = np.cos(position * frequencies), np.sin(position * frequencies)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=1).astype(np.float32)


def attention(q: Floats, keys: NDArray[np.float16], values: NDArray[np.float16], scale: float) -> Floats:
    """q is [heads * head_size]; keys and values are [positions, kv_heads, head_size]."""
    _, kv_heads, head_size = keys.shape
    grouped = q.astype(np.float64).reshape(kv_heads, -1, head_size)
    scores = np.einsum("kgd,pkd->kgp", grouped, keys.astype(np.float64)) * scale
    shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
    shares /= shares.sum(axis=-1, keepdims=True)
    return np.asarray(np.einsum("kgp,pkd->kgd", shares, values.astype(np.float64)), np.float32).reshape(-1)


def log_sum_exp(row: Floats) -> float:
    largest = float(row.max())
    return largest + float(np.log(np.exp(row.astype(np.float64) - largest).sum()))


def top_k(row: Floats, k: int) -> NDArray[np.int32]:
    return np.argsort(-row, kind="stable")[:k].astype(np.int32)
