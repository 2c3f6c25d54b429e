"""A GGUF model, translated into transformers' config keys, tensor names and row order."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ForerunError
from forerun.load.checkpoint import Checkpoint
from forerun.load.gguf_file import Entry, Metadata, read_gguf
from forerun.load.gguf_vocabulary import end_tokens, read_tokenizer
from forerun.load.weight_file import check_rows
from forerun.plan.weights import Weight


@dataclass(frozen=True)
class _Architecture:
    model_type: str
    layer_names: Mapping[str, str]
    interleaved: bool  # rope pairs neighbouring rows of q and k, where transformers pairs a head's halves


_ARCHITECTURES = {
    "llama": _Architecture(
        model_type="llama",
        layer_names={
            "attn_norm": "input_layernorm",
            "attn_q": "self_attn.q_proj",
            "attn_k": "self_attn.k_proj",
            "attn_v": "self_attn.v_proj",
            "attn_output": "self_attn.o_proj",
            "ffn_norm": "post_attention_layernorm",
            "ffn_gate": "mlp.gate_proj",
            "ffn_up": "mlp.up_proj",
            "ffn_down": "mlp.down_proj",
        },
        interleaved=True,
    ),
}
_OUTER_NAMES = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
}
_LAYER = re.compile(r"blk\.(\d+)\.(\w+)\.weight")
_SAMPLING = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repeat_penalty"}


def open_gguf(path: Path, name: str) -> Checkpoint:
    metadata, entries = read_gguf(path)
    family = metadata.need("general.architecture", str)
    architecture = _ARCHITECTURES.get(family)
    if architecture is None:
        raise ForerunError(
            f"{path}: the architecture {family!r} is not supported; use one of: {', '.join(_ARCHITECTURES)}"
        )
    config: dict[str, Any] = {"model_type": architecture.model_type, **_config(metadata, family, entries)}
    tensors: dict[str, Weight] = {}
    for entry in entries:
        weight = _translate(entry, architecture, config["head_dim"])
        if tensors.setdefault(weight.name, weight) is not weight:
            raise entry.file.damaged(f"it holds a second copy of {entry.name!r}")
    tokenizer = read_tokenizer(metadata)
    return Checkpoint(
        name=name,
        config=config,
        tensors=tensors,
        tokenizer=tokenizer,
        chat_template=metadata.get("tokenizer.chat_template", str) or None,
        end_tokens=end_tokens(metadata, tokenizer),
        sampling_defaults=_sampling_defaults(metadata),
        format="gguf",
    )


def _config(metadata: Metadata, family: str, entries: list[Entry]) -> dict[str, Any]:
    def size(key: str, default: int | None = None) -> int:
        key = f"{family}.{key}"
        value = metadata.need(key, int) if default is None or key in metadata.values else default
        if value <= 0:
            raise ForerunError(f"{metadata.path}: {key!r} must be positive, not {value}")
        return value

    hidden, heads = size("embedding_length"), size("attention.head_count")
    head_dim = size("attention.key_length", hidden // heads)
    config = {
        "hidden_size": hidden,
        "intermediate_size": size("feed_forward_length"),
        "num_hidden_layers": size("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "vocab_size": size("vocab_size", len(metadata.list_of("tokenizer.ggml.tokens", str))),
        "max_position_embeddings": size("context_length"),
        "rms_norm_eps": metadata.need(f"{family}.attention.layer_norm_rms_epsilon", float),
        "tie_word_embeddings": all(entry.name != "output.weight" for entry in entries),
        "rope_parameters": _rope(metadata, f"{family}.rope"),
    }
    if (rotated := size("rope.dimension_count", head_dim)) != head_dim:
        config["partial_rotary_factor"] = rotated / head_dim
    if experts := metadata.get(f"{family}.expert_count", int):
        config["num_local_experts"] = experts
    return config


def _rope(metadata: Metadata, prefix: str) -> dict[str, Any]:
    """llama3 scaling is not here: a GGUF file carries it as the tensor rope_freqs.weight."""
    rope = {"rope_type": "default", "rope_theta": metadata.get(f"{prefix}.freq_base", float) or 10000.0}
    factor = metadata.get(f"{prefix}.scaling.factor", float) or metadata.get(f"{prefix}.scale_linear", float)
    kind = metadata.get(f"{prefix}.scaling.type", str) or "linear"
    if kind == "none" or (kind == "linear" and factor in (None, 0.0, 1.0)):
        return rope
    rope |= {"rope_type": kind, "factor": factor or 1.0}
    if original := metadata.get(f"{prefix}.scaling.original_context_length", int):
        rope["original_max_position_embeddings"] = original
    return rope


def _sampling_defaults(metadata: Metadata) -> dict[str, float | int]:
    defaults: dict[str, float | int] = {}
    for theirs, ours in _SAMPLING.items():
        value = metadata.get(f"general.sampling.{theirs}", float)
        if value is not None and math.isfinite(value):
            defaults[ours] = value
    if (top_k := metadata.get("general.sampling.top_k", int)) is not None:
        defaults["top_k"] = max(top_k, 0)
    return defaults


def _translate(entry: Entry, architecture: _Architecture, head_dim: int) -> Weight:
    match = _LAYER.fullmatch(entry.name)
    if not match or match[2] not in architecture.layer_names:
        return entry.weight(_OUTER_NAMES.get(entry.name, entry.name))
    weight = entry.weight(f"model.layers.{match[1]}.{architecture.layer_names[match[2]]}.weight")
    if not architecture.interleaved or match[2] not in ("attn_q", "attn_k"):
        return weight
    if head_dim % 2 or weight.rows % head_dim:
        raise entry.file.damaged(f"the {weight.rows} rows of {entry.name!r} are not heads of {head_dim}")
    return _in_halves(weight, head_dim)


def _in_halves(weight: Weight, head_dim: int) -> Weight:
    """Each head's even rows, then its odd rows."""

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        check_rows(weight.name, weight.rows, start, stop)
        first = start - start % head_dim
        heads = weight.read(first, stop + -stop % head_dim)
        order = np.arange(len(heads)).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel()
        return heads[order[start - first : stop - first]]

    return replace(weight, read=read)
