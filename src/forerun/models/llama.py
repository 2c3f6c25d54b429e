"""Llama (Touvron et al., 2023), and the models that share its shape, such as SmolLM2."""

from dataclasses import replace
from typing import Any

import numpy as np

from forerun.load import Checkpoint
from forerun.load.derived import reordered
from forerun.load.gguf_config import GgufKeys, decoder_config
from forerun.load.gguf_mapping import GgufMapping, bias_names, weight_names
from forerun.models.architecture import Architecture, PublishedDraft, PublishedHead
from forerun.models.decoder import Decoder, Layer
from forerun.models.reader import CheckpointReader
from forerun.models.rope import pairs_in_halves
from forerun.plan.ops import Plan, Tensor


def _plan(reader: CheckpointReader) -> Plan:
    return Decoder(reader).record(block)


def block(
    x: Tensor, layer: Layer, window: int | None = None, *, rope: bool = True, bias: bool = False
) -> Tensor:
    """The options are where its descendants differ."""
    h = layer.attention(layer.qkv(layer.norm(x, "input_layernorm"), bias), window, rope)
    return layer.swiglu(layer.output(h, "self_attn.o_proj", residual=x))


def _gguf_config(keys: GgufKeys) -> dict[str, Any]:
    window = keys.count("attention.sliding_window")
    return decoder_config(keys) | ({"model_type": "mistral", "sliding_window": window} if window else {})


def _in_halves(checkpoint: Checkpoint) -> Checkpoint:
    """The file's rope pairs neighbouring rows of q and k, where transformers' pairs a head's two halves."""
    config, tensors = checkpoint.config, dict(checkpoint.tensors)
    size = config["head_dim"]
    for name, weight in checkpoint.tensors.items():
        if name.endswith(("q_proj.weight", "k_proj.weight", "qkv_proj.weight")):
            turned = weight.rows - name.endswith("qkv_proj.weight") * config["num_key_value_heads"] * size
            if size % 2 or turned % size or turned < 0:
                cause = f"the {weight.rows} rows of {name!r} are not heads of {size}"
                raise CheckpointReader(checkpoint).refusal(cause)
            order = np.concatenate([pairs_in_halves(turned // size, size), np.arange(turned, weight.rows)])
            tensors[name] = reordered(weight, order)
    return replace(checkpoint, tensors=tensors)


LAYER_NAMES = weight_names(
    attn_norm="input_layernorm",
    attn_q="self_attn.q_proj",
    attn_k="self_attn.k_proj",
    attn_v="self_attn.v_proj",
    attn_qkv="self_attn.qkv_proj",
    attn_output="self_attn.o_proj",
    ffn_norm="post_attention_layernorm",
    ffn_gate="mlp.gate_proj",
    ffn_up="mlp.up_proj",
    ffn_down="mlp.down_proj",
)
QKV_BIASES = bias_names(**{f"attn_{x}": f"self_attn.{x}_proj" for x in ("q", "k", "v", "qkv")})
GGUF = GgufMapping(layer_names=LAYER_NAMES, unpermuted=_in_halves)  # for all that Llama's converter writes
FIXED = {"hidden_act": "silu", "attention_bias": False, "partial_rotary_factor": 1}

ARCHITECTURE = Architecture(
    model_type="llama",
    plan=_plan,
    fixed=FIXED | {"mlp_bias": False, "num_local_experts": 0},  # GGUF files of Mixtral call themselves llama
    gguf={"llama": replace(GGUF, config=_gguf_config)},
    drafts=(
        PublishedDraft("HuggingFaceTB/SmolLM2-135M-Instruct", 135e6, ("<|im_end|>", 2)),
        PublishedDraft("meta-llama/Llama-3.2-1B-Instruct", 1.24e9, ("<|eot_id|>", 128009)),
    ),
    heads=(
        PublishedHead("z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat", "meta-llama/Llama-3.1-8B-Instruct"),
        PublishedHead("RedHatAI/Llama-3.1-8B-Instruct-speculator.eagle3", "meta-llama/Llama-3.1-8B-Instruct"),
        PublishedHead(
            "RedHatAI/Llama-3.3-70B-Instruct-speculator.eagle3", "meta-llama/Llama-3.3-70B-Instruct"
        ),
    ),
)
