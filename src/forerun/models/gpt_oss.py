"""gpt-oss (OpenAI, 2025): experts with biases and a clamped SwiGLU, and attention with sinks."""

from dataclasses import replace
from typing import Any

import numpy as np

from forerun.load.derived import rearranged, reordered, row_range
from forerun.load.gguf_config import GgufKeys, decoder_config
from forerun.load.gguf_file import Metadata
from forerun.load.gguf_mapping import GgufMapping, bias_names, weight_names
from forerun.load.gguf_vocabulary import PRE_TOKENIZERS
from forerun.models import llama
from forerun.models.architecture import Architecture, PublishedHead
from forerun.models.decoder import Decoder, Layer
from forerun.models.experts import (
    Stack,
    expert_counts,
    expert_names,
    experts_config,
    read_experts,
    read_stack,
)
from forerun.models.reader import CheckpointReader
from forerun.plan.ops import Activation, Plan, Tensor
from forerun.plan.weights import Weight

_HALVES = (slice(0, None, 2), slice(1, None, 2))  # in safetensors, a gate's outputs and its up's alternate


def _plan(reader: CheckpointReader) -> Plan:
    (count, active), inner = expert_counts(reader), reader.whole_groups("intermediate_size")
    period = reader.count("sliding_window_pattern", 2)
    windows = reader.windows(lambda number: (number + 1) % period > 0)
    model = Decoder(reader)
    f = model.f

    def block(x: Tensor, layer: Layer) -> Tensor:
        qkv = layer.qkv(layer.norm(x, "input_layernorm"), bias=True)
        h = layer.attention(qkv, windows[layer.number], sinks=layer.weight("self_attn.sinks", model.heads))
        x = layer.output(h, "self_attn.o_proj", residual=x, bias=True)

        h = layer.norm(x, "post_attention_layernorm")
        routes = f.route(layer.linear(h, "mlp.router", count, bias=True), active, renormalized=True)
        stacks, biases = _stacks(layer, count, inner), _biases(layer.within("mlp.experts"), count, inner)
        return f.add(x, f.experts(h, routes, *stacks, Activation.CLAMPED_SWIGLU, biases))

    return model.record(block)


def _stacks(layer: Layer, count: int, inner: int) -> tuple[Stack, Stack, Stack]:
    experts, width = layer.within("mlp.experts"), layer.model.width
    if layer.model.reader.format == "gguf":
        return read_experts(layer, "mlp.experts", count, inner)
    if experts.has("gate_up_proj.weight"):  # in MXFP4
        both = read_stack(experts, "gate_up_proj.weight", count, 2 * inner, width)
        gates, ups = (tuple(reordered(x, np.arange(2 * inner)[half]) for x in both) for half in _HALVES)
        return gates, ups, read_stack(experts, "down_proj.weight", count, width, inner)

    def transposed(name: str, inputs: int, outputs: int, picked: slice = slice(None)) -> Stack:
        stack, shape = experts.weight(name, count * inputs, outputs), (len(range(outputs)[picked]), inputs)
        each = (row_range(stack, i * inputs, inputs) for i in range(count))
        return tuple(rearranged(x, shape, lambda entries: entries[:, picked].T) for x in each)

    gates, ups = (transposed("gate_up_proj", width, 2 * inner, half) for half in _HALVES)
    return gates, ups, transposed("down_proj", inner, width)


def _biases(experts: Layer, count: int, inner: int) -> tuple[Weight, Weight, Weight]:
    if experts.has("gate_up_proj_bias"):
        both = experts.flat("gate_up_proj_bias", count, 2 * inner)
        gate, up = (reordered(both, np.arange(both.columns)[half]) for half in _HALVES)
    else:
        gate, up = (experts.flat(f"{name}_proj_bias", count, inner) for name in ("gate", "up"))
    return gate, up, experts.flat("down_proj_bias", count, experts.model.width)


def _gguf_config(keys: GgufKeys) -> dict[str, Any]:
    config = decoder_config(keys) | experts_config(keys)
    config["rope_parameters"]["truncate"] = False  # as it was trained; the format has no key for that
    return config | {
        "intermediate_size": config["moe_intermediate_size"],
        "sliding_window": keys.size("attention.sliding_window"),
        "sliding_window_pattern": keys.size("attention.sliding_window_pattern", 2),
    }


def _from_ollama(metadata: Metadata) -> Metadata:
    """Its files give YaRN's factor without naming YaRN."""
    return replace(metadata, values={"gptoss.rope.scaling.type": "yarn"} | metadata.values)


_LAYER_NAMES = {
    **llama.LAYER_NAMES,
    **llama.QKV_BIASES,
    **expert_names("mlp.router", "mlp.experts"),
    **weight_names(post_attention_norm="post_attention_layernorm"),
    **bias_names(attn_output="self_attn.o_proj", ffn_gate_inp="mlp.router"),
    **{f"ffn_{x}_exps.bias": f"mlp.experts.{x}_proj_bias" for x in ("gate", "up", "down")},
    "attn_sinks.weight": "self_attn.sinks",
}
_OLLAMA_NAMES = {
    **weight_names(attn_out="self_attn.o_proj"),
    **bias_names(attn_out="self_attn.o_proj"),
    "attn_sinks": "self_attn.sinks",
}
_GGUF = GgufMapping(
    layer_names=_LAYER_NAMES, config=_gguf_config, pre_tokenizers={"default": PRE_TOKENIZERS["gpt-4o"]}
)

ARCHITECTURE = Architecture(
    model_type="gpt_oss",
    plan=_plan,
    defaults={
        "head_dim": 64,
        "sliding_window": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "num_experts_per_tok": 4,
        "max_position_embeddings": 131072,
    },
    fixed={"attention_bias": True, "swiglu_alpha": 1.702, "swiglu_limit": 7.0, "partial_rotary_factor": 1},
    unquantized=(".mlp.router.weight",),
    gguf={
        "gpt-oss": _GGUF,
        "gptoss": replace(_GGUF, layer_names=_LAYER_NAMES | _OLLAMA_NAMES, restated=_from_ollama),
    },
    heads=(
        PublishedHead("z-lab/gpt-oss-20b-DFlash", "openai/gpt-oss-20b"),
        PublishedHead("z-lab/gpt-oss-120b-DFlash", "openai/gpt-oss-120b"),
        PublishedHead("RedHatAI/gpt-oss-20b-speculator.eagle3", "openai/gpt-oss-20b"),
        PublishedHead("RedHatAI/gpt-oss-120b-speculator.eagle3", "openai/gpt-oss-120b"),
    ),
)
