"""One token of one Gated DeltaNet layer."""

from typing import NamedTuple

import numpy as np

from forerun.backends.reference.ops import Floats, gated
from forerun.plan.ops import Activation
from forerun.plan.shapes import StateShape
from forerun.plan.weights import QuantType


class Layer(NamedTuple):
    past: Floats  # [taps - 1, channels], the convolution's last inputs
    memory: Floats  # [value_heads, key_size, value_size]


State = dict[int, Layer]  # a layer that is missing has seen no text


def delta_net(shape: StateShape, before: Layer | None, *inputs: Floats) -> tuple[Floats, Layer]:
    mixed, a, b, taps, rates, bias = inputs
    past, memory = before or Layer(
        np.zeros((shape.taps - 1, shape.channels), np.float32),
        np.zeros((shape.value_heads, shape.key_size, shape.value_size), np.float32),
    )
    recent = np.vstack([past, mixed])
    convolved = (recent.astype(np.float64) * taps.reshape(-1, shape.taps).T).sum(axis=0)
    keys = shape.key_heads * shape.key_size
    q, k, v = np.split(convolved / (1 + np.exp(-convolved)), [keys, 2 * keys])

    heads = np.arange(shape.value_heads)
    owners = heads % shape.key_heads if shape.cyclic else heads // (shape.value_heads // shape.key_heads)
    q, k = (x.reshape(shape.key_heads, -1)[owners] for x in (q, k))
    q, k = (x / np.sqrt((x * x).sum(axis=1, keepdims=True) + 1e-6) for x in (q, k))

    faded = memory * np.exp(rates * np.logaddexp(0, a.astype(np.float64) + bias))[:, None, None]
    surprise = v.reshape(shape.value_heads, -1) - np.einsum("hk,hkv->hv", k, faded)
    learnt = faded + k[:, :, None] * gated(surprise, b[:, None], Activation.SIGMOID)[:, None, :]
    memory = learnt.astype(np.float16 if shape.form is QuantType.F16 else np.float32).astype(np.float32)
    out = np.einsum("hk,hkv->hv", q, memory) / np.sqrt(shape.key_size)
    return out.reshape(-1).astype(np.float32), Layer(recent[1:], memory)
