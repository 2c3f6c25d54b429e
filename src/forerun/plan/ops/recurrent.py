"""The op that advances a sequence's recurrent state."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.plan.ops.base import Op, Row, Tensor, wide
from forerun.plan.ops.elementwise import Activation
from forerun.plan.weights import QuantType, Weight


@dataclass(frozen=True)
class DeltaNet(Op):
    """Gated DeltaNet (Yang et al., 2025), on the recurrent state of the row's sequence.

    `mixed` is the heads of q, then k, then v. It passes a causal convolution and a silu, and each head of q
    and k is divided by sqrt(its sum of squares + 1e-6). Then each value head, with its key head, does:

        S *= exp(rate * softplus(a + bias));  S += k ⊗ sigmoid(b) * (v - kᵀS);  out = qᵀS / sqrt(key_size)

    S is rounded to the state's type after every token, before `out` reads it.
    """

    mixed: Tensor
    a: Tensor  # [value_heads]
    b: Tensor
    taps: Weight  # [channels * taps] as one vector; a channel's last tap meets the row itself
    rates: Weight  # [value_heads], negative
    bias: Weight
    layer: int  # of the state group
    value_size: int
    every_row = True

    def width(self) -> int:
        return self.a.width * self.value_size

    def reference(self, row: Row) -> NDArray[Any]:
        shape = row.cache.state
        assert shape is not None
        past, memory = row.before.get(self.layer) or (
            np.zeros((shape.taps - 1, shape.channels), np.float32),  # the convolution's last inputs
            np.zeros((shape.value_heads, shape.key_size, shape.value_size), np.float32),
        )
        recent = np.vstack([past, row[self.mixed]])
        convolved = (wide(recent) * row[self.taps].reshape(-1, shape.taps).T).sum(axis=0)
        keys = shape.key_heads * shape.key_size
        q, k, v = np.split(Activation.SILU.of(convolved), [keys, 2 * keys])

        heads = np.arange(shape.value_heads)
        owners = heads % shape.key_heads if shape.cyclic else heads // (shape.value_heads // shape.key_heads)
        q, k = (x.reshape(shape.key_heads, -1)[owners] for x in (q, k))
        q, k = (x / np.sqrt((x * x).sum(axis=1, keepdims=True) + 1e-6) for x in (q, k))

        fade = np.exp(row[self.rates] * np.logaddexp(0, wide(row[self.a]) + row[self.bias]))
        faded = memory * fade[:, None, None]
        surprise = v.reshape(shape.value_heads, -1) - np.einsum("hk,hkv->hv", k, faded)
        change = (Activation.SIGMOID.of(row[self.b])[:, None] * surprise).astype(np.float32)
        learnt = faded + k[:, :, None] * change[:, None, :]
        memory = learnt.astype(np.float16 if shape.form is QuantType.F16 else np.float32).astype(np.float32)
        row.after[self.layer] = recent[1:], memory
        return np.asarray(np.einsum("hk,hkv->hv", q, memory) / np.sqrt(shape.key_size))
