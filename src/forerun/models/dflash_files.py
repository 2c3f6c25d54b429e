"""The files of DFlash and DSpark heads, as z-lab, DeepSpec, the speculators library and llama.cpp write them.

Each is restated with DeepSpec's tensor names and one config. Its `target_layers` are the layers whose inputs
the head reads, and `sample_from_anchor` says whether the block's first row guesses too.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from forerun.errors import ForerunError
from forerun.load.checkpoint import Checkpoint
from forerun.load.derived import vector
from forerun.load.folder import config_section, text_config
from forerun.load.gguf_config import GgufKeys, decoder_config
from forerun.load.gguf_file import Metadata, TensorInfo
from forerun.load.gguf_mapping import GgufMapping, bias_names, weight_names
from forerun.load.safetensors import read_tensors
from forerun.load.text import printable, read_json
from forerun.models import gemma4, qwen3
from forerun.plan.weights import Weight

MODEL_TYPE = "dflash"
GEMMA = "gemma_blocks"  # a key, set for DeepSpec's heads for Gemma 4. All others have Qwen3's blocks.
# What z-lab's `dflash_config` may hold. Forks add settings there, and each changes the arithmetic.
_NESTED = {"target_layer_ids", "num_target_layers", "mask_token_id", "block_size", "sample_from_anchor"}
_NESTED |= {"causal", "input_embedding_scale", "output_multiplier", "final_logit_softcapping"}
_NESTED |= {"markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov"}
_UNREAD = {r"^(t2d$|verifier_)": None}  # d2t says the same, and the verifier's tensors are for training
_GGUF_NAMES = GgufMapping(
    layer_names=qwen3.LAYER_NAMES
    | bias_names(**{f"attn_{x}": f"self_attn.{x[0]}_proj" for x in ("q", "k", "v", "output")}),
    outer_names=weight_names(markov_w1="markov_head.markov_w1", markov_w2="markov_head.markov_w2")
    | weight_names(conf_proj="confidence_head.proj", **{"enc.output_norm": "hidden_norm"})
    | bias_names(conf_proj="confidence_head.proj"),
)
_GEMMA_NAMES = replace(_GGUF_NAMES, layer_names=gemma4.ARCHITECTURE.gguf["gemma4"].layer_names)
_GGUF_INTEGERS = {26: "<i4", 27: "<i8"}


def recognises(config: Mapping[str, Any]) -> bool:
    names = f"{config.get('architectures')} {config.get('speculators_model_type')}".lower()
    return "dflash" in names or "dspark" in names or "dflash_config" in config


def open_folder(folder: Path, name: str, target: Checkpoint) -> Checkpoint:
    path = folder / "config.json"
    outer = read_json(path)
    if (folder / "mask_embedding.pt").exists():
        raise ForerunError(f"{name}: its mask_embedding.pt is pickled, which can run code; use its GGUF file")
    if "transformer_layer_config" in outer:
        config = _speculators(outer, path, name)
    else:
        config = _flat(outer, path, name)
    config |= {"model_type": MODEL_TYPE}
    renamed = {r"^model\.": "", **_UNREAD}
    tensors = read_tensors(folder, renamed, config.get("quantization_config"), integers=["d2t"])
    return Checkpoint(name, config, tensors, target.tokenizer, None, frozenset(), {})


def _speculators(outer: dict[str, Any], path: Path, name: str) -> dict[str, Any]:
    """Its blocks are Qwen3's whichever family the inner config names, and it counts layers by inputs."""
    kind = outer.get("speculators_model_type")
    if kind not in ("dflash", "dspark"):
        raise ForerunError(f"{name}: forerun lacks speculators_model_type={kind!r:.40}")
    inner = text_config(config_section(outer, "transformer_layer_config", path), path)
    config = {"block_size": 8, "sample_from_anchor": kind == "dspark"} | inner | outer
    config["rope_parameters"] = inner.get("local_rope_parameters") or inner["rope_parameters"]
    config["is_causal"] = False if outer.get("sliding_window_non_causal") else None
    return config | {"target_layers": outer.get("aux_hidden_state_layer_ids")}


def _flat(outer: dict[str, Any], path: Path, name: str) -> dict[str, Any]:
    """z-lab's and DeepSpec's, which count layers by outputs. DeepSpec calls its DFlash heads DSpark too."""
    nested = config_section(outer, "dflash_config", path)
    if unknown := sorted(key for key, value in nested.items() if value and key not in _NESTED):
        raise ForerunError(
            f"{name}: forerun lacks dflash_config's {printable(unknown[0])}={nested[unknown[0]]!r:.40}"
        )
    names = str(outer.get("architectures")).lower()
    config = {"block_size": 16, "sample_from_anchor": "dspark" in names} | text_config(outer, path) | nested
    if "gemma4dspark" in names:
        config |= _gemma(config, path)
    if config.get("is_causal") is None:
        config["is_causal"] = nested.get("causal")
    outputs = config.get("target_layer_ids")
    if isinstance(outputs, list):
        outputs = [number + 1 if type(number) is int else number for number in outputs]
    return config | {"target_layers": outputs}


def _gemma(config: dict[str, Any], path: Path) -> dict[str, Any]:
    """All its layers are Gemma 4's global ones. Newer configs list their sizes layer by layer."""
    listed = list(config_section(config, "per_layer_config", path).values())
    if not listed:
        heads = "num_global_key_value_heads" if config.get("attention_k_eq_v") else "num_key_value_heads"
        return {
            GEMMA: True,
            "head_dim": config.get("global_head_dim"),
            "num_key_value_heads": config.get(heads),
        }
    alike = isinstance(listed[0], dict) and listed.count(listed[0]) == len(listed)
    return {GEMMA: True} | ({**listed[0], "per_layer_config": None} if alike else {})


def open_gguf(name: str, metadata: Metadata, entries: list[TensorInfo], target: Checkpoint) -> Checkpoint:
    """llama.cpp calls both kinds "dflash". Only DSpark's converter writes the key `sample_from_anchor`."""
    keys, tensors = GgufKeys(metadata, MODEL_TYPE, entries), dict[str, Weight]()
    config = decoder_config(keys)
    layers, gemma = config["num_hidden_layers"], any("post_ffw_norm" in x.name for x in entries)
    for entry in entries:
        own = (
            (_GEMMA_NAMES if gemma else _GGUF_NAMES).tensor_name(entry.name, layers, 0).removeprefix("model.")
        )
        tensors[own] = _offsets(entry) if own == "d2t" else entry.weight(own)
    markov, anchored = tensors.get("markov_head.markov_w1.weight"), keys.raw("sample_from_anchor")
    config |= {
        "model_type": MODEL_TYPE,
        "target_layers": metadata.list_of(keys.full_name("target_layers"), int),
        "block_size": keys.size("block_size", 16),
        "mask_token_id": metadata.get("tokenizer.ggml.mask_token_id", int),
        "sample_from_anchor": bool(markov) if anchored is None else anchored,
        "markov_rank": markov.columns if markov else 0,
        "draft_vocab_size": tensors["d2t"].columns if "d2t" in tensors else None,
        "attention_bias": "layers.0.self_attn.q_proj.bias" in tensors,
        "is_causal": keys.raw("attention.causal"),
        "sliding_window": keys.count("attention.sliding_window") or None,
        "layer_types": keys.layer_types("attention.sliding_window_pattern", "sliding_attention", layers),
        "input_embedding_scale": keys.number("embedding_scale") or None,
        "output_multiplier": keys.number("logit_scale") or None,
        "final_logit_softcapping": keys.number("final_logit_softcapping"),
        "attention_value_scale": keys.number("attention.value_scale"),
        "hidden_activation" if gemma else "hidden_act": keys.raw("hidden_activation"),
        "conv_kernel_size": keys.count("conv_kernel_size"),
        "hc_mult": keys.count("hyper_connection.count"),
    }
    if gemma and keys.number("attention.scale") == 1:
        config |= {GEMMA: True, "attention_k_eq_v": not keys.rows_of("attn_v")}
    keys.refuse_unread()
    return Checkpoint(name, config, tensors, target.tokenizer, None, frozenset(), {}, format="gguf")


def _offsets(entry: TensorInfo) -> Weight:
    """A GGUF file's d2t holds the tokens themselves, and the others' how far each lies from its row."""
    if entry.type not in _GGUF_INTEGERS:
        raise entry.file.damaged("its d2t does not hold integers")
    kind, count = np.dtype(_GGUF_INTEGERS[entry.type]), math.prod(entry.shape)
    entry.file.require(entry.offset + count * kind.itemsize)
    tokens = entry.file.read(entry.offset, count * kind.itemsize).view(kind)
    return vector("d2t", count, lambda: (tokens - np.arange(count)).astype(np.float32))
