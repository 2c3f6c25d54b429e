"""The Mamba-2 mixer (Dao and Gu, 2024), as Granite's and Nemotron's hybrids have it."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from forerun import _native
from forerun.load.derived import reordered, vector
from forerun.load.gguf_config import GgufKeys
from forerun.load.gguf_mapping import bias_names, weight_names
from forerun.models.decoder import Layer
from forerun.models.reader import MOST_PARTS, CheckpointReader
from forerun.plan.ops import Activation, Tensor
from forerun.plan.shapes import StateGroup
from forerun.plan.weights import Weight

_NO_LIMIT = (None, [0, math.inf], [0, {"__float__": "Infinity"}])  # as JSON has it


class MambaKeys(NamedTuple):
    """What a family's config calls each size."""

    groups: str
    heads: str
    state_size: str
    head_size: str
    taps: str

    def state(self, reader: CheckpointReader) -> StateGroup:
        for key in ("time_step_limit", "mamba_dt_limit"):
            if reader.config.get(key) not in _NO_LIMIT:
                raise reader.refusal(f"forerun lacks {key}={reader.config[key]!r:.40}; it runs with no limit")
        groups, heads = (reader.count(key, most=MOST_PARTS) for key in (self.groups, self.heads))
        if heads % groups:
            raise reader.refusal(f"its {heads} Mamba heads do not divide among {groups} groups")
        sizes = reader.head_size(self.state_size), reader.head_size(self.head_size)
        return StateGroup(1, groups, heads, *sizes, reader.count(self.taps, least=2, most=8))

    def gguf_config(self, keys: GgufKeys) -> dict[str, Any]:
        heads = keys.size("ssm.time_step_rank")
        return {
            self.groups: keys.size("ssm.group_count"),
            self.heads: heads,
            self.state_size: keys.size("ssm.state_size"),
            self.head_size: keys.size("ssm.inner_size") // heads,
            self.taps: keys.size("ssm.conv_kernel"),
        }


def mamba2(x: Tensor, mixer: Layer, state: StateGroup, residual: Tensor | None = None) -> Tensor:
    f, groups, heads = mixer.model.f, state.key_heads, state.value_heads
    inner, keys = heads * state.value_size, groups * state.key_size
    gate, channels, steps = mixer.cut("in_proj", [inner, state.channels, heads], x.width)
    kernel = mixer.flat("conv1d.weight", state.channels, state.taps)
    shift = mixer.weight("conv1d.bias", state.channels)

    # The checkpoint's channels are x, B, C. The op's are C, B, x.
    order = np.concatenate(np.split(np.arange(state.channels), [inner, inner + keys])[::-1])
    taps = reordered(kernel, (order[:, None] * state.taps + np.arange(state.taps)).ravel())
    z, mixed = f.matmul(x, gate), f.matmul(x, reordered(channels, order))
    a = f.matmul(x, steps if steps.stored.quantized else replace(steps, form=steps.stored))  # sensitive
    rates, bias, skips = decay_rates(mixer, heads), mixer.weight("dt_bias", heads), mixer.flat("D", heads, 1)
    layer = f.recurrent_layer(state)
    h = f.mamba2(layer, mixed, taps, a, rates, bias, reordered(shift, order), skips, state.value_size)
    gain = mixer.flat("norm.weight", groups, inner // groups)
    h = f.norm(f.gated(h, z, Activation.SILU), gain, mixer.model.eps, groups)
    return mixer.output(h, "out_proj", residual)


def decay_rates(mixer: Layer, heads: int) -> Weight:
    """GGUF holds them ready. Our exponential has the same bits on every machine."""
    if mixer.model.reader.format == "gguf":
        return mixer.flat("A", heads, 1)
    logs = mixer.weight("A_log", heads)
    return vector(logs.name, heads, lambda: -np.array([_native.exp(x) for x in logs.floats().tolist()]))


def mamba_names(module: str) -> dict[str, str]:
    names = weight_names(ssm_in="in_proj", ssm_conv1d="conv1d", ssm_norm="norm", ssm_out="out_proj")
    names |= bias_names(ssm_conv1d="conv1d") | {"ssm_a": "A", "ssm_d": "D", "ssm_dt.bias": "dt_bias"}
    return {theirs: f"{module}.{ours}" for theirs, ours in names.items()}
