"""What GGUF calls each architecture and its tensors, and what transformers does."""

import re
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    model_type: str
    layer_names: Mapping[str, str]
    interleaved: bool = False  # rope pairs neighbouring rows of q and k; transformers pairs a head's halves
    splitting: str = "default"  # for a file that names no pre-tokenizer


def _weights(**names: str) -> dict[str, str]:
    return {f"{theirs}.weight": f"{ours}.weight" for theirs, ours in names.items()}


_LLAMA = _weights(
    attn_norm="input_layernorm",
    attn_q="self_attn.q_proj",
    attn_k="self_attn.k_proj",
    attn_v="self_attn.v_proj",
    attn_output="self_attn.o_proj",
    ffn_norm="post_attention_layernorm",
    ffn_gate="mlp.gate_proj",
    ffn_up="mlp.up_proj",
    ffn_down="mlp.down_proj",
)
_QWEN2 = _LLAMA | {f"attn_{x}.bias": f"self_attn.{x}_proj.bias" for x in "qkv"}
_QWEN3 = _LLAMA | _weights(attn_q_norm="self_attn.q_norm", attn_k_norm="self_attn.k_norm")
_EXPERTS = _weights(ffn_gate_inp="mlp.gate") | {
    f"ffn_{x}_exps.weight": f"mlp.experts.{x}_proj" for x in ("gate", "up", "gate_up", "down")
}
_DECAYS = {"ssm_a": "linear_attn.A"} | dict.fromkeys(("ssm_dt.bias", "ssm_dt"), "linear_attn.dt_bias")
_DELTA_NET = _DECAYS | _weights(
    post_attention_norm="post_attention_layernorm",
    attn_qkv="linear_attn.in_proj_qkv",
    attn_gate="linear_attn.in_proj_z",
    ssm_alpha="linear_attn.in_proj_a",
    ssm_beta="linear_attn.in_proj_b",
    ssm_conv1d="linear_attn.conv1d",
    ssm_norm="linear_attn.norm",
    ssm_out="linear_attn.out_proj",
)
_GEMMA3 = _QWEN3 | _weights(
    post_attention_norm="post_attention_layernorm",
    ffn_norm="pre_feedforward_layernorm",
    post_ffw_norm="post_feedforward_layernorm",
)
_BITNET = _LLAMA | _weights(attn_sub_norm="self_attn.attn_sub_norm", ffn_sub_norm="mlp.ffn_sub_norm")

ARCHITECTURES = {
    "llama": Architecture("llama", _LLAMA, interleaved=True),
    "mistral3": Architecture("llama", _LLAMA, interleaved=True, splitting="tekken"),
    "qwen2": Architecture("qwen2", _QWEN2, splitting="qwen2"),
    "qwen3": Architecture("qwen3", _QWEN3, splitting="qwen2"),
    "qwen3moe": Architecture("qwen3_moe", _QWEN3 | _EXPERTS, splitting="qwen2"),
    "qwen35": Architecture("qwen3_5_text", _QWEN3 | _DELTA_NET, splitting="qwen35"),
    "gemma3": Architecture("gemma3_text", _GEMMA3),
    "bitnet": Architecture("bitnet", _BITNET),
    "bitnet-25": Architecture("bitnet", _BITNET),
    "bitnet-b1.58": Architecture("bitnet", _BITNET),
}

_OUTER = _weights(token_embd="model.embed_tokens", output_norm="model.norm", output="lm_head")
_HEAD = _weights(
    eh_proj="mtp.fc",
    enorm="mtp.pre_fc_norm_embedding",
    hnorm="mtp.pre_fc_norm_hidden",
    shared_head_norm="mtp.norm",
    embed_tokens="mtp.embed_tokens",
    shared_head_head="mtp.lm_head",
)
_BLOCK = re.compile(r"blk\.(\d{1,9})\.(nextn\.)?(.+)", re.ASCII)


def our_name(name: str, architecture: Architecture, layers: int, head_layers: int) -> str:
    """An MTP head's blocks are numbered on from the model's. A name that we lack stays as it is."""
    match = _BLOCK.fullmatch(name)
    if not match:
        return _OUTER.get(name, name)
    block = int(match[1])
    in_head = layers <= block < layers + head_layers
    if match[2]:
        return _HEAD.get(match[3], f"mtp.{name}") if block == layers and in_head else f"mtp.{name}"
    if match[3] not in architecture.layer_names:
        return f"mtp.{name}" if in_head else name
    prefix = f"mtp.layers.{block - layers}" if in_head else f"model.layers.{block}"
    return f"{prefix}.{architecture.layer_names[match[3]]}"
