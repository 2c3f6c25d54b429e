"""The ops that advance a sequence's recurrent state."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.plan.ops.base import Op, Row, Tensor, wide
from forerun.plan.ops.elementwise import Activation
from forerun.plan.shapes import StateGroup
from forerun.plan.weights import QuantType, Weight

_Wide = NDArray[np.float64]


@dataclass(frozen=True)
class Recurrent(Op):
    """A layer of a state group. Each kind starts with a causal convolution of every channel by itself."""

    layer: int
    mixed: Tensor
    taps: Weight  # [channels * taps] as one vector; a channel's last tap meets the row itself
    group: int = field(default=0, kw_only=True)
    every_row = True

    def reference(self, row: Row) -> NDArray[Any]:
        shape, key = row.cache.states[self.group], (self.group, self.layer)
        past, memory = row.before.get(key) or (
            np.zeros((shape.taps - 1, shape.channels), np.float32),  # the convolution's last inputs
            np.zeros((shape.value_heads, shape.key_size, shape.value_size)),
        )
        recent = np.vstack([past, row[self.mixed]])
        convolved = (wide(recent) * row[self.taps].reshape(-1, shape.taps).T).sum(axis=0)
        out, memory = self._advance(row, shape, convolved, memory)
        row.after[key] = recent[1:], memory
        return out

    def _advance(self, row: Row, shape: StateGroup, convolved: _Wide, memory: _Wide) -> tuple[_Wide, _Wide]:
        """The op's result, and the heads' new matrices."""
        raise NotImplementedError


@dataclass(frozen=True)
class ShortConvolution(Recurrent):
    """The convolution alone, as in LFM2."""

    def _advance(self, row: Row, shape: StateGroup, convolved: _Wide, memory: _Wide) -> tuple[_Wide, _Wide]:
        return convolved, memory


@dataclass(frozen=True)
class DeltaNet(Recurrent):
    """Gated DeltaNet (Yang et al., 2025).

    `mixed` is the heads of q, then k, then v. It passes the convolution and a silu, and each head of q
    and k is divided by sqrt(its sum of squares + 1e-6). Then each value head, with its key head, does:

        S *= exp(rate * softplus(a + bias));  S += k ⊗ sigmoid(b) * (v - kᵀS);  out = qᵀS / sqrt(key_size)

    S is rounded to the state's type after every token, before `out` reads it.
    """

    a: Tensor  # [value_heads]
    b: Tensor
    rates: Weight  # [value_heads], negative
    bias: Weight
    value_size: int

    def width(self) -> int:
        return self.a.width * self.value_size

    def _advance(self, row: Row, shape: StateGroup, convolved: _Wide, memory: _Wide) -> tuple[_Wide, _Wide]:
        q, k, v = _heads(convolved, shape)
        q, k = (x / np.sqrt((x * x).sum(axis=1, keepdims=True) + 1e-6) for x in (q, k))
        fade = np.exp(row[self.rates] * np.logaddexp(0, wide(row[self.a]) + row[self.bias]))
        faded = memory * fade[:, None, None]
        surprise = v - np.einsum("hk,hkv->hv", k, faded)
        memory = _learnt(faded, k, Activation.SIGMOID.of(row[self.b])[:, None] * surprise, shape)
        return np.einsum("hk,hkv->hv", q, memory) / np.sqrt(shape.key_size), memory


@dataclass(frozen=True)
class Mamba2(Recurrent):
    """Mamba-2's state space model (Dao and Gu, 2024). Its C, B and x are q, k and v here, as in DeltaNet.

    `mixed` passes the convolution, `shift` and a silu. Then each value head, with its key head, does:

        step = softplus(a + bias);  S = S * exp(rate * step) + k ⊗ step * v;  out = qᵀS + skip * v
    """

    a: Tensor  # [value_heads]
    rates: Weight  # [value_heads], negative
    bias: Weight
    shift: Weight  # [channels]
    skips: Weight  # [value_heads]
    value_size: int

    def width(self) -> int:
        return self.a.width * self.value_size

    def _advance(self, row: Row, shape: StateGroup, convolved: _Wide, memory: _Wide) -> tuple[_Wide, _Wide]:
        q, k, v = _heads(convolved + row[self.shift], shape)
        step = np.logaddexp(0, wide(row[self.a]) + row[self.bias])
        memory = _learnt(memory * np.exp(row[self.rates] * step)[:, None, None], k, step[:, None] * v, shape)
        return np.einsum("hk,hkv->hv", q, memory) + row[self.skips][:, None] * v, memory


def _heads(convolved: _Wide, shape: StateGroup) -> tuple[_Wide, _Wide, _Wide]:
    """Each value head's q, k and v, after a silu."""
    keys, heads = shape.key_heads * shape.key_size, np.arange(shape.value_heads)
    q, k, v = np.split(Activation.SILU.of(convolved), [keys, 2 * keys])
    owners = heads % shape.key_heads if shape.cyclic else heads // (shape.value_heads // shape.key_heads)
    q, k = (x.reshape(shape.key_heads, -1)[owners] for x in (q, k))
    return q, k, v.reshape(shape.value_heads, -1)


def _learnt(faded: _Wide, k: _Wide, change: _Wide, shape: StateGroup) -> _Wide:
    learnt = faded + k[:, :, None] * change.astype(np.float32)[:, None, :]
    return wide(learnt.astype(np.float16 if shape.form is QuantType.F16 else np.float32))
