"""EAGLE-3 in torch, on the tensors `w` that `families.write_eagle` wrote."""

import math

import torch
from torch.nn import functional

# What the speculators library trains unless told otherwise, but for a window of 2,048.
SPECULATORS = dict.fromkeys(("norm_before_fc", "norm_before_residual", "norm_output"), True)
SPECULATORS |= {"layer_types": ["sliding_attention"], "sliding_window": 8}


def _norm(w, x, name):
    """Nothing, if the head has no such norm."""
    gain = w.get(f"{name}.weight")
    return x if gain is None else functional.rms_norm(x, gain.shape, gain, 1e-5)


def fused(w, states):
    x = torch.cat([_norm(w, state, f"fc_norm.{number}") for number, state in enumerate(states)], -1)
    return _norm(w, x, "input_norm") @ w["fc.weight"].T


def block(w, settings, embedded, x):
    """The state for the next row, and the logits. Each is [texts, tokens, width]."""
    places = torch.arange(x.shape[1])

    def linear(x, name):
        return x @ w[f"midlayer.{name}_proj.weight"].T

    def turned(heads, name):
        angles = places[:, None] * 10000 ** -(torch.arange(8) / 8)
        z = torch.complex(*_norm(w, heads, f"midlayer.self_attn.{name}_norm").chunk(2, -1))
        z = z * torch.exp(1j * angles)
        return torch.cat([z.real, z.imag], -1)

    h = _norm(w, x, "midlayer.hidden_norm")
    both = torch.cat([_norm(w, embedded, "midlayer.input_layernorm"), h], -1)
    q, k, v = (linear(both, f"self_attn.{name}").unflatten(-1, (-1, 16)).transpose(1, 2) for name in "qkv")
    back = places[:, None] - places
    scores = turned(q, "q") @ turned(k, "k").repeat_interleave(2, 1).mT / 4
    scores = scores.masked_fill((back < 0) | (back >= settings.get("sliding_window", math.inf)), -math.inf)
    attended = (scores.softmax(-1) @ v.repeat_interleave(2, 1)).transpose(1, 2).flatten(2)
    x = (h if settings.get("norm_before_residual") else x) + linear(attended, "self_attn.o")

    h = _norm(w, x, "midlayer.post_attention_layernorm")
    gate = linear(h, "mlp.gate")
    gate = functional.gelu(gate, approximate="tanh") if "hidden_act" in settings else functional.silu(gate)
    x = x + linear(gate * linear(h, "mlp.up"), "mlp.down")
    normed = _norm(w, x, "norm")
    return normed if settings.get("norm_output") else x, normed @ w["lm_head.weight"].T
