"""Our own writer of GGUF files, for tests that edit one. `converted` has files that llama.cpp wrote."""

import json
import math
import re
from pathlib import Path

import gguf
import numpy as np
import tiny

_ARCHITECTURES = {
    "mistral": "llama",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "gemma3_text": "gemma3",
}
_INTERLEAVED = ("llama", "smollm3", "granitemoe")
_HEAD = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}
_HEAD |= {"norm": "shared_head_norm"}
_KEYS = {
    "vocab_size": "vocab_size",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "sliding_window": "attention.sliding_window",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}


def convert(folder, path, kind="F32", *, architecture=None, grouped=False, edit=None):
    """`edit(tensors, metadata)` may alter both. `grouped` leaves the inputs of ssm_out in their order."""
    config = json.loads(Path(folder, "config.json").read_text(encoding="utf-8"))
    known = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    architecture = architecture or ("bitnet-b1.58" if config.get("hidden_act") == "relu2" else known)
    tensors = _tensors(folder, config, known, grouped)
    head = any(".nextn." in name for name in tensors)
    metadata = {f"{architecture}.{key}": value for key, value in _metadata(config, known, head).items()}
    metadata |= tiny.tokenizer_metadata(Path(folder), config)
    if edit:
        edit(tensors, metadata)

    writer = gguf.GGUFWriter(path, architecture)
    tiny.add_metadata(writer, metadata)
    for name, value in tensors.items():
        small = value.ndim == 1 or "conv1d" in name or "gate_inp" in name
        own = gguf.GGMLQuantizationType["F32" if small else kind]
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(value, np.float32), own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def _metadata(config, architecture, head):
    values = {theirs: config.get(ours) for ours, theirs in _KEYS.items() if config.get(ours)}
    rope, size = config["rope_parameters"], config["head_dim"]
    period = config["layer_types"].index("full_attention") + 1 if "layer_types" in config else None
    if architecture == "gemma3":
        values["rope.freq_base_swa"] = float(rope["sliding_attention"]["rope_theta"])
        values["attention.sliding_window_pattern"] = period
        rope = rope["full_attention"]
    turned = int(size * rope.get("partial_rotary_factor", 1))
    if architecture == "qwen35":
        values["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        values["full_attention_interval"] = period
        values["rope.dimension_sections"] = [math.ceil((turned // 2 - i) / 3) for i in range(3)] + [0]
        values["nextn_predict_layers"] = int(head) or None
    if rope["rope_type"] != "default":
        values |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": float(rope["factor"])}
        values["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    return values | {
        "block_count": config["num_hidden_layers"] + head,
        "attention.key_length": size,
        "attention.value_length": size,
        "rope.dimension_count": turned,
        "rope.freq_base": float(rope["rope_theta"]),
    }


def _tensors(folder, config, architecture, grouped):
    layers, size = config["num_hidden_layers"], config["head_dim"]
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.TensorNameMap(number, layers + 1), {}
    for name, value in sorted(tiny.read_tensors(folder), key=lambda pair: pair[0]):
        if name.endswith("moe.input_linear.weight"):  # each expert's gate, then its up
            for part, half in zip(("gate", "up"), np.split(value, 2, axis=1), strict=True):
                tensors[f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight"] = half
            continue
        if name.startswith("mtp."):
            stem = name.removeprefix("mtp.").removeprefix("layers.0.").removesuffix(".weight")
            name = f"model.layers.{layers}.{stem}.weight"
            name = f"blk.{layers}.nextn.{_HEAD[stem]}.weight" if stem in _HEAD else name
        if architecture in _INTERLEAVED and name.endswith(("q_proj.weight", "k_proj.weight")):
            value = value.reshape(-1, 2, size // 2, value.shape[1]).swapaxes(1, 2).reshape(value.shape)
        if (
            architecture in ("gemma3", "qwen35")
            and name.endswith("norm.weight")
            and "linear_attn" not in name
        ):
            value = value + 1
        if "linear_attn" in name:
            value = _cyclic(name, value, config, grouped)
            value = -np.exp(value) if name.endswith("A_log") else value
        name = name.replace("dt_bias", "dt_proj.bias").replace(
            "self_attn.attn_sub_norm", "self_attn.inner_attn_ln"
        )
        name = name.replace("mlp.ffn_sub_norm", "mlp.ffn_layernorm")
        name, stacked = re.subn(r"experts\.\d\.", "experts.", name)
        name = names.get_name(name, (".weight", ".bias")) or name
        tensors[name] = np.stack([*tensors.get(name, ()), value]) if stacked else value
    return tensors


def _cyclic(name, value, config, grouped):
    keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
    if name.endswith("norm.weight") or (grouped and "out_proj" in name):
        return value
    value = value.T if "out_proj" in name else value.squeeze()
    first = 2 * keys * config["linear_key_head_dim"] if "qkv" in name or "conv1d" in name else 0
    heads = value[first:].reshape(keys, values // keys, -1).swapaxes(0, 1).reshape(value[first:].shape)
    value = np.concatenate([value[:first], heads])
    return value.T if "out_proj" in name else value
