"""The shapes of published models, as the tensors and the keys of their GGUF files."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    width: int
    inner: int  # of the MLP, or of an expert
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    tied: bool
    key_heads: int = 0  # of DeltaNet; a hybrid also has an MTP head
    value_heads: int = 0
    hadamard: int = 0  # the size of a block
    experts: int = 0
    active: int = 0


SHAPES = {
    "qwen3-0.6b": Shape("qwen3", 28, 1024, 3072, 16, 8, 128, 151936, 40960, True),
    "qwen3-8b": Shape("qwen3", 36, 4096, 12288, 32, 8, 128, 151936, 40960, False),
    "bitnet-2b": Shape("bitnet-b1.58", 30, 2560, 6912, 20, 5, 128, 128256, 4096, True),
    "qwen3.5-2b": Shape("qwen35", 24, 2048, 6144, 8, 2, 256, 248320, 262144, True, 16, 16),
    "bonsai-2-27b": Shape("qwen35", 64, 5120, 17408, 24, 4, 256, 248320, 262144, False, 16, 48, 1024),
    "qwen3-30b-a3b": Shape(
        "qwen3moe", 48, 2048, 768, 32, 4, 128, 151936, 40960, False, experts=128, active=8
    ),
    "qwen3.6-35b-a3b": Shape(
        "qwen35moe", 40, 2048, 512, 16, 2, 256, 248320, 262144, False, 16, 32, 0, 256, 8
    ),
    "gpt-oss-20b": Shape("gpt-oss", 24, 2880, 2880, 64, 8, 64, 201088, 131072, False, experts=32, active=4),
    "gemma-4-e4b": Shape("gemma4", 42, 2560, 10240, 8, 2, 256, 262144, 131072, True),
    "small": Shape("qwen35", 4, 256, 512, 2, 1, 256, 1024, 4096, False, 1, 2, 256),
}
_STATE, _TAPS = 128, 4  # of DeltaNet
_PERIOD, _OWN_INPUT, _SHARING = 6, 256, 18 / 42  # of Gemma 4: its global layers, embeddings and shared caches

Tensor = tuple[int, ...] | NDArray[np.floating]  # the shape of a quantized matrix, or values to keep in f32


def tensors(shape: Shape, rng: np.random.Generator) -> Iterator[tuple[str, Tensor]]:
    width, hybrid = shape.width, bool(shape.key_heads)
    yield "token_embd.weight", (shape.vocabulary, width)
    # With one sign throughout, a tied head would favour the very token that came in.
    yield "output_norm.weight", rng.choice([-2.0, 2.0], width)
    if not shape.tied:
        yield "output.weight", (shape.vocabulary, width)
    if shape.architecture == "gemma4":
        yield "per_layer_token_embd.weight", (shape.vocabulary, shape.layers * _OWN_INPUT)
        yield "per_layer_model_proj.weight", (shape.layers * _OWN_INPUT, width)
        yield "per_layer_proj_norm.weight", np.ones(_OWN_INPUT)
        yield "rope_freqs.weight", np.where(np.arange(shape.head_size) < shape.head_size // 4, 1, 1e30)
    for layer in range(shape.layers + hybrid):
        recurrent = hybrid and layer < shape.layers and layer % 4 < 3
        own = _delta_net(shape, rng) if recurrent else _attention(shape, layer)
        own |= _mlp(shape, rng) | _others(shape, rng)
        if layer == shape.layers:
            own |= {f"nextn.{name}": np.ones(width) for name in ("enorm", "hnorm", "shared_head_norm")}
            own["nextn.eh_proj"] = (width, 2 * width)
        for name, tensor in own.items():
            yield f"blk.{layer}.{name}" + ("" if name.endswith(("ssm_a", ".bias")) else ".weight"), tensor


def _attention(shape: Shape, layer: int) -> dict[str, Tensor]:
    width, gated = shape.width, bool(shape.key_heads)
    size = shape.head_size * (2 if shape.architecture == "gemma4" and not _slides(layer) else 1)
    own: dict[str, Tensor] = {"attn_q": ((1 + gated) * shape.heads * size, width)}
    own |= {f"attn_{x}": (shape.kv_heads * size, width) for x in "kv"}
    if shape.architecture == "gpt-oss":
        own |= {f"attn_{x}.bias": np.zeros(shape.kv_heads * size) for x in "kv"}
        own |= {"attn_q.bias": np.zeros(shape.heads * size), "attn_output.bias": np.zeros(width)}
        own["attn_sinks"] = np.zeros(shape.heads)
    elif shape.architecture != "bitnet-b1.58":
        gain = size**-0.25 if shape.architecture == "gemma4" else 1.0  # which does not scale its scores
        own |= {f"attn_{x}_norm": np.full(size, gain) for x in "qk"}
    return own | {"attn_output": (width, shape.heads * size)}


def _slides(layer: int) -> bool:
    return (layer + 1) % _PERIOD > 0


def _delta_net(shape: Shape, rng: np.random.Generator) -> dict[str, Tensor]:
    width, heads = shape.width, shape.value_heads
    channels = (2 * shape.key_heads + heads) * _STATE
    return {
        "attn_qkv": (channels, width),
        "attn_gate": (heads * _STATE, width),
        "ssm_alpha": rng.normal(0, width**-0.5, (heads, width)),
        "ssm_beta": rng.normal(0, width**-0.5, (heads, width)),
        "ssm_conv1d": rng.normal(0, 0.5, (channels, _TAPS)),
        "ssm_a": -rng.uniform(0.01, 1, heads),
        "ssm_dt.bias": rng.normal(0, 1, heads),
        "ssm_norm": np.ones(_STATE),
        "ssm_out": (width, heads * _STATE),
    }


def _mlp(shape: Shape, rng: np.random.Generator) -> dict[str, Tensor]:
    width, inner, experts = shape.width, shape.inner, shape.experts
    dense = {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    if not experts:
        return dict(dense)
    own: dict[str, Tensor] = {f"{name}_exps": (experts, *sizes) for name, sizes in dense.items()}
    own["ffn_gate_inp"] = rng.normal(0, width**-0.5, (experts, width))
    if shape.architecture == "qwen35moe":
        own |= {f"{name}_shexp": sizes for name, sizes in dense.items()}
        own["ffn_gate_inp_shexp"] = rng.normal(0, width**-0.5, width)
    if shape.architecture == "gpt-oss":
        own |= {f"{name}_exps.bias": np.zeros((experts, rows)) for name, (rows, _) in dense.items()}
        own["ffn_gate_inp.bias"] = np.zeros(experts)
    return own


def _others(shape: Shape, rng: np.random.Generator) -> dict[str, Tensor]:
    ones = np.ones(shape.width)
    match shape.architecture:
        case "bitnet-b1.58":
            own: dict[str, Tensor] = {"attn_sub_norm": ones, "ffn_sub_norm": np.ones(shape.inner)}
            return own | {"attn_norm": ones, "ffn_norm": ones}
        case "qwen3" | "qwen3moe":
            return {"attn_norm": ones, "ffn_norm": ones}
        case "gemma4":
            own = {"inp_gate": (_OWN_INPUT, shape.width), "proj": (shape.width, _OWN_INPUT)}
            own["layer_output_scale"] = rng.uniform(0.5, 1, 1)
            return own | {f"{x}_norm": ones for x in ("attn", "post_attention", "ffn", "post_ffw", "post")}
    return {"attn_norm": ones, "post_attention_norm": ones}


def model_keys(shape: Shape) -> dict[str, Any]:
    size = shape.head_size * (2 if shape.architecture == "gemma4" else 1)
    keys: dict[str, Any] = {
        "block_count": shape.layers + bool(shape.key_heads),
        "context_length": shape.context,
        "embedding_length": shape.width,
        "feed_forward_length": shape.inner,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7 if shape.key_heads else 5e5,
    }
    if shape.key_heads:
        keys |= {"nextn_predict_layers": 1, "full_attention_interval": 4, "ssm.conv_kernel": _TAPS}
        keys |= {"ssm.group_count": shape.key_heads, "ssm.time_step_rank": shape.value_heads}
        keys |= {"ssm.state_size": _STATE, "ssm.inner_size": shape.value_heads * _STATE}
        keys |= {"rope.dimension_count": size // 4, "rope.dimension_sections": [11, 11, 10, 0]}
    if shape.experts:
        keys |= {"expert_count": shape.experts, "expert_used_count": shape.active}
        keys["expert_feed_forward_length"] = shape.inner
    if shape.architecture == "gpt-oss":
        keys["attention.sliding_window"] = 128
    if shape.architecture == "gemma4":
        keys |= {f"attention.{x}_length_swa": shape.head_size for x in ("key", "value")}
        keys |= {"rope.dimension_count": size, "rope.dimension_count_swa": shape.head_size}
        keys |= {"attention.sliding_window": 512, "rope.freq_base_swa": 1e4, "final_logit_softcapping": 30.0}
        keys["attention.sliding_window_pattern"] = [_slides(layer) for layer in range(shape.layers)]
        keys["attention.shared_kv_layers"] = int(shape.layers * _SHARING) // _PERIOD * _PERIOD
        keys["embedding_length_per_layer_input"] = _OWN_INPUT
    return keys
