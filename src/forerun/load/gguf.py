"""A GGUF model, translated into transformers' config keys, tensor names and row order."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from forerun.errors import ForerunError
from forerun.load.bitnet import I2_S, i2_s
from forerun.load.checkpoint import EMBEDDING, LM_HEAD, Checkpoint
from forerun.load.derived import as_matrix, reordered
from forerun.load.gguf_config import read_config
from forerun.load.gguf_file import Entry, Metadata, read_gguf
from forerun.load.gguf_names import ARCHITECTURES, our_name
from forerun.load.gguf_vocabulary import end_tokens, read_tokenizer
from forerun.load.ollama import restated
from forerun.load.rotation import Rotation, read_rotation
from forerun.plan.weights import Weight

_SAMPLING = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repeat_penalty"}


def open_gguf(path: Path, name: str) -> Checkpoint:
    metadata, entries = read_gguf(path)
    family = metadata.need("general.architecture", str)
    architecture = ARCHITECTURES.get(family)
    if architecture is None:
        raise ForerunError(
            f"{path}: the architecture {family!r} is not supported; use one of: {', '.join(ARCHITECTURES)}"
        )
    metadata = restated(metadata, family)
    config: dict[str, Any] = {"model_type": architecture.model_type, **read_config(metadata, family)}
    layers, head_layers = config["num_hidden_layers"], config.get("mtp_num_hidden_layers", 0)
    rename = partial(our_name, architecture=architecture, layers=layers, head_layers=head_layers)

    tensors: dict[str, Weight] = {}
    for entry in entries:
        read = i2_s if entry.type == I2_S else Entry.weight
        weight = read(replace(entry, shape=as_matrix(entry.shape)), rename(entry.name))
        if architecture.interleaved and weight.name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = _in_halves(weight, entry, config["head_dim"])
        if tensors.setdefault(weight.name, weight) is not weight:
            raise entry.file.damaged(f"it holds a second copy of {entry.name!r}")
    if EMBEDDING in tensors:  # the list of tokens may go on past it, with tokens for images
        config["vocab_size"] = tensors[EMBEDDING].rows
    config["tie_word_embeddings"] = LM_HEAD not in tensors
    rotation = read_rotation(metadata, tensors, rename)
    if rotation and config.get("cyclic_value_heads") and _takes_grouped_heads(rotation, tensors, path):
        tensors = {name: _grouped(weight, config) for name, weight in tensors.items()}
        config["cyclic_value_heads"] = False

    tokenizer = read_tokenizer(metadata, architecture.splitting)
    return Checkpoint(
        name=name,
        config=config,
        tensors=tensors,
        tokenizer=tokenizer,
        chat_template=metadata.get("tokenizer.chat_template", str) or None,
        end_tokens=end_tokens(metadata, tokenizer),
        sampling_defaults=_sampling_defaults(metadata),
        format="gguf",
        rotation=rotation,
        path=path,
    )


def _sampling_defaults(metadata: Metadata) -> dict[str, float | int]:
    defaults: dict[str, float | int] = {}
    for theirs, ours in _SAMPLING.items():
        value = metadata.get(f"general.sampling.{theirs}", float)
        if value is not None and math.isfinite(value):
            defaults[ours] = value
    if (top_k := metadata.get("general.sampling.top_k", int)) is not None:
        defaults["top_k"] = max(top_k, 0)
    return defaults


def _in_halves(weight: Weight, entry: Entry, head_dim: int) -> Weight:
    """Each head's even rows, then its odd rows."""
    if head_dim % 2 or weight.rows % head_dim:
        raise entry.file.damaged(f"the {weight.rows} rows of {entry.name!r} are not heads of {head_dim}")
    return reordered(weight, np.arange(weight.rows).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel())


def _takes_grouped_heads(rotation: Rotation, tensors: dict[str, Weight], path: Path) -> bool:
    orders = {name in rotation.names for name in tensors if name.endswith("linear_attn.out_proj.weight")}
    if rotation.grouped and len(orders) > 1:
        raise ForerunError(f"{path}: forerun lacks prism.hadamard.gdn_v_grouped for only some layers")
    return rotation.grouped and True in orders


def _grouped(weight: Weight, config: dict[str, Any]) -> Weight:
    """Puts DeltaNet's value heads back beside their key heads, so that no step has to reorder its output."""
    keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
    first, size = 2 * keys * config["linear_key_head_dim"], config["linear_value_head_dim"]
    match weight.name.partition(".linear_attn.")[2].removesuffix(".weight"):
        case "in_proj_qkv" | "conv1d":
            pass
        case "in_proj_z":
            first = 0
        case "in_proj_a" | "in_proj_b" | "A" | "dt_bias":
            first, size = 0, 1
        case _:
            return weight
    if values % keys or not size or weight.shape[0] != first + values * size:
        return weight  # the architecture refuses it
    heads = np.arange(first, weight.shape[0]).reshape(-1, keys, size).swapaxes(0, 1)
    return reordered(weight, np.concatenate([np.arange(first), heads.ravel()]))
