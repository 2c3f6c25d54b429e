"""Brings an adapter's tensors under a checkpoint's names and into its order, whatever the two formats."""

import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ForerunError
from forerun.load import Checkpoint
from forerun.load.checkpoint import EMBEDDING, LM_HEAD
from forerun.load.derived import reordered, row_range
from forerun.load.lora import Adapter
from forerun.load.lora_merge import WeightUpdate
from forerun.load.safetensors import tensor_name
from forerun.load.text import printable
from forerun.models.encoding import HEADLESS_NAMES
from forerun.models.registry import architecture_of, gguf_architecture
from forerun.plan.weights import Weight

_T = TypeVar("_T")
# Families that llama.cpp's converter may write under one name.
_KIN = (
    {"llama", "mistral", "ministral3"},
    {"granite", "granitemoe", "granitemoehybrid"},
    {"deepseek_v3", "glm4_moe_lite"},
    {"gemma4_text", "gemma4_unified_text"},
)
_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
# Matrices that a file may hold one below the other.
_FUSED = {
    "self_attn.qkv_proj": _QKV,
    "linear_attn.in_proj_qkv": _QKV,  # Qwen3.5's GGUF files have one name for both
    "linear_attn.in_proj_qkvz": ("linear_attn.in_proj_qkv", "linear_attn.in_proj_z"),
    "linear_attn.in_proj_ba": ("linear_attn.in_proj_b", "linear_attn.in_proj_a"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}
_LATENT_EXPANSIONS = (".kv_b_proj.weight", ".k_b_proj.weight", ".v_b_proj.weight")
_EXPERT = re.compile(r"(.+\.experts)\.(\d{1,9})\.(\w+)\.weight")

_log = logging.getLogger("forerun")


def misfit(adapter: Adapter, checkpoint: Checkpoint, cause: str) -> ForerunError:
    trained = f"; it was trained on {adapter.base}" if adapter.base else ""
    return ForerunError(f"the adapter {adapter.name} does not fit {checkpoint.name}: {cause}{trained}")


def in_layout_of(checkpoint: Checkpoint, adapter: Adapter) -> Adapter:
    """The same adapter, as if it had been saved beside this checkpoint's file."""
    own = _from_gguf(checkpoint, adapter) if adapter.format == "gguf" else _from_peft(checkpoint, adapter)
    updates = {_known_as(checkpoint, name): update for name, update in own.updates.items()}
    if adapter.format != checkpoint.format:
        _refuse_unlike(checkpoint, own)
    if (adapter.format == "gguf") != bool(checkpoint.config.get("cyclic_value_heads")):
        updates = {name: _regrouped(checkpoint, name, update) for name, update in updates.items()}
    return replace(own, updates=updates)


def places(
    tensors: Mapping[str, Weight], name: str, update: WeightUpdate
) -> Iterator[tuple[str, WeightUpdate]]:
    """The tensors that an update belongs to. Either side may be fused where the other is not."""
    rows = update.delta.rows
    if name in tensors:
        if tensors[name].rows == rows:
            yield name, update
        return
    for fused, parts in _FUSED.items():
        if name.endswith(f".{fused}.weight"):
            stem, first = name.removesuffix(f"{fused}.weight"), 0
            pieces = [tensors[x] for part in parts if (x := f"{stem}{part}.weight") in tensors]
            if len(pieces) == len(parts) and sum(piece.rows for piece in pieces) == rows:
                for piece in pieces:
                    yield piece.name, _rows_of(update, first, piece.rows)
                    first += piece.rows
        for number, part in enumerate(parts):
            whole = tensors.get(f"{name.removesuffix(f'{part}.weight')}{fused}.weight")
            if whole and name.endswith(f".{part}.weight"):
                # The parts after the first are alike, so their size tells where each lies.
                first = whole.rows - rows * (len(parts) - number) if number else 0
                if first > 0 if number else rows < whole.rows:
                    yield whole.name, replace(update, first=first)
    if expert := _EXPERT.fullmatch(name):
        module, number, part = expert[1], int(expert[2]), expert[3]
        halves = [(f"{module}.gate_up_proj", 2 * number + (part == "up_proj"))] * (part != "down_proj")
        for stack, index in [(f"{module}.{part}", number), *halves]:
            if stack in tensors and (index + 1) * rows <= tensors[stack].rows:
                yield stack, replace(update, first=index * rows)


def _from_peft(checkpoint: Checkpoint, adapter: Adapter) -> Adapter:
    family = architecture_of(checkpoint.config, checkpoint.name)
    # Granite 4 without Mamba layers is a plain Granite to the converter.
    source = architecture_of({"model_type": "granitemoe"}, "") if family.model_type == "granite" else family
    renames = {**source.renamed, **(HEADLESS_NAMES if checkpoint.pipeline else {})}
    unread: list[str] = []

    def renamed(tensors: Mapping[str, _T]) -> dict[str, _T]:
        names = {stated: tensor_name(stated, renames) for stated in tensors}
        unread.extend(stated for stated, name in names.items() if name is None)
        return {name: tensors[stated] for stated, name in names.items() if name is not None}

    updates, whole, originals = (
        renamed(adapter.updates),
        renamed(adapter.replacements),
        renamed(adapter.originals),
    )
    if unread:
        message = "%s also changes %d tensors that forerun leaves as they are, such as %s"
        _log.warning(message, adapter.name, len(unread), printable(unread[0]))
    return replace(adapter, updates=updates, replacements=whole, originals=originals)


def _from_gguf(checkpoint: Checkpoint, adapter: Adapter) -> Adapter:
    kind, family = str(adapter.architecture), architecture_of(checkpoint.config, checkpoint.name)
    theirs = gguf_architecture(kind, adapter.name)
    both = {theirs.model_type, family.model_type}
    if len(both) > 1 and not any(both <= kin for kin in _KIN):
        raise misfit(adapter, checkpoint, f"it is for the architecture {kind}, not for {family.model_type}")
    mapping, reader = theirs.gguf[kind], family.reader(checkpoint)

    def renamed(tensors: Mapping[str, Weight]) -> Mapping[str, Weight]:
        names = (mapping.tensor_name(name, reader.layers, 0) for name in tensors)
        own = {name: replace(x, name=name) for name, x in zip(names, tensors.values(), strict=True)}
        if not mapping.unpermuted:
            return own
        heads = reader.count("num_attention_heads")
        sizes = {"head_dim": reader.count("hidden_size") // heads, "num_key_value_heads": heads}
        config = {**checkpoint.config, **{key: reader.count(key, size) for key, size in sizes.items()}}
        stand_in = replace(checkpoint, name=adapter.name, config=config, tensors=own, rotation=None)
        return mapping.unpermuted(stand_in).tensors

    deltas = renamed({name: update.delta for name, update in adapter.updates.items()})
    updates = {name: WeightUpdate(delta) for name, delta in deltas.items()}
    return replace(adapter, updates=updates, replacements=renamed(adapter.replacements))


def _known_as(checkpoint: Checkpoint, name: str) -> str:
    """A dense Granite's MLP is "mlp" in one format and "shared_mlp" in the other."""
    if str(checkpoint.config["model_type"]).startswith("granite"):
        plain = checkpoint.config["model_type"] == "granite"
        return re.sub(r"\.(shared_)?mlp\.", ".mlp." if plain else ".shared_mlp.", name)
    return name


def _refuse_unlike(checkpoint: Checkpoint, adapter: Adapter) -> None:
    """What the converter alters in ways that no adapter's file tells of, such as adding 1 to a norm."""
    whole = (*adapter.replacements, *adapter.originals)
    unlike = [name for name in whole if name not in (EMBEDDING, LM_HEAD) and not name.endswith("_proj.bias")]
    moved = {"nemotron_h": ("q_proj.weight", "k_proj.weight")}.get(checkpoint.config["model_type"], ())
    unlike += [name for name in adapter.updates if name.endswith((*moved, *_LATENT_EXPANSIONS))]
    if unlike:
        cause = f"{printable(unlike[0])} is stored differently in GGUF and safetensors"
        raise misfit(adapter, checkpoint, f"{cause}, so the model and the adapter must have one format")


def _regrouped(checkpoint: Checkpoint, name: str, update: WeightUpdate) -> WeightUpdate:
    """DeltaNet's value heads lie beside their key head in safetensors, and take turns in GGUF."""
    if ".linear_attn." not in name:
        return update
    reader = architecture_of(checkpoint.config, checkpoint.name).reader(checkpoint)
    keys, values = reader.count("linear_num_key_heads"), reader.count("linear_num_value_heads")
    size, module = reader.count("linear_value_head_dim"), name.split(".")[-2]
    first = 2 * keys * reader.count("linear_key_head_dim") if module.startswith("in_proj_qkv") else 0
    size = 1 if module in ("in_proj_a", "in_proj_b", "in_proj_ba") else size
    parts = 2 if module in ("in_proj_qkvz", "in_proj_ba") else 1
    count = update.delta.columns if module == "out_proj" else update.delta.rows
    if values % keys or count != first + parts * values * size:
        return update  # another model's, or a full attention's; its shape decides
    outer = keys if checkpoint.config.get("cyclic_value_heads") else values // keys
    heads = np.arange(first, count).reshape(parts, outer, -1, size).swapaxes(1, 2)
    order = np.concatenate([np.arange(first), heads.ravel()])
    if module == "out_proj":
        return replace(update, delta=_columns(update.delta, order))
    return WeightUpdate(
        reordered(update.delta, order), update.magnitudes and reordered(update.magnitudes, order)
    )


def _columns(delta: Weight, order: NDArray[np.intp]) -> Weight:
    def read(start: int, stop: int) -> NDArray[np.uint8]:
        return delta.read(start, stop).view(np.float32).take(order, axis=1).view(np.uint8)

    return replace(delta, read=read)


def _rows_of(update: WeightUpdate, first: int, count: int) -> WeightUpdate:
    magnitudes = update.magnitudes and reordered(update.magnitudes, np.arange(first, first + count))
    return WeightUpdate(row_range(update.delta, first, count), magnitudes)
