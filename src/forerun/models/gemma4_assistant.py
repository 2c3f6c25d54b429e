"""Gemma 4's assistants (Google, 2026): a few narrow layers that have queries, and read their target's cache.

The small ones come with centroids that pick a part of the vocabulary to score. As in llama.cpp, all of it is
scored here, and the centroids go unread.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from forerun.load.checkpoint import EMBEDDING, LM_HEAD, Checkpoint
from forerun.load.derived import vector
from forerun.load.folder import read_config
from forerun.load.gguf import gguf_checkpoint
from forerun.load.gguf_config import GgufKeys
from forerun.load.gguf_file import Metadata, TensorInfo
from forerun.load.gguf_mapping import weight_names
from forerun.load.safetensors import read_tensors
from forerun.load.text import read_json
from forerun.models import gemma4, gemma4_unified, record_plan
from forerun.models.decoder import Decoder, Layer
from forerun.models.head import Head, HeadFormat
from forerun.models.reader import CheckpointReader
from forerun.models.rope import read_rope, turning
from forerun.models.rotation import rotated_where_shared
from forerun.plan.ops import HIDDEN, Activation, Attention, CacheLayer, Mask, Plan, Rope, RopeCache, Tensor
from forerun.plan.shapes import PagedGroup

_MODEL_TYPE = "gemma4_assistant"
_TARGETS = (gemma4.ARCHITECTURE.model_type, gemma4_unified.ARCHITECTURE.model_type)
_GEMMA4_GGUF = gemma4.ARCHITECTURE.gguf["gemma4"]


def _record(checkpoint: Checkpoint, target: Checkpoint) -> Head:
    """A row lies at the last position that the target has cached, and its token is for the one after."""
    reader = gemma4.ARCHITECTURE.reader(checkpoint).altered(per_layer_config=None)
    if target.config.get("model_type") not in _TARGETS:
        raise reader.refusal(f"it is an assistant for Gemma 4, and {target.name} is of another family")
    served, model = record_plan(target), Decoder(reader)
    f, top, width = model.f, Layer(model, ""), served.marks["final"].width
    made_for = reader.count("backbone_hidden_size"), reader.count("vocab_size")
    _require(reader, target, "width and vocabulary", made_for, (width, served.vocabulary))

    token = f.embed(target.tensors[EMBEDDING], math.sqrt(width))
    x = top.output(f.concat(token, f.input(HIDDEN, width)), "pre_projection")
    windows = [*reader.windows(lambda number: (number + 1) % 6 > 0)[:-1], None]
    for number, window in enumerate(windows):
        layer = Layer(model, f"model.layers.{number}.", number)
        source = _source(layer, served, target, bool(window))
        x = _block(x, layer, source, served.cache.paged[source.group], window)
    x = Layer(model, "model.").norm(x, "norm")

    # Its own table serves only as the output matrix, and must not be taken for the target's.
    stored = reader.weight(LM_HEAD if reader.has(LM_HEAD) else EMBEDDING, served.vocabulary, model.width)
    hidden = top.linear(x, "post_projection", width)
    plan = replace(
        f.finish(f.matmul(x, replace(stored, name=LM_HEAD)), **{HIDDEN: hidden}), cache=served.cache
    )
    reader.refuse_unused(lambda name: name != EMBEDDING)
    plan = rotated_where_shared(plan, target)
    return Head(plan, plan, ("final",), kind="assistant")


def _require(reader: CheckpointReader, target: Checkpoint, what: str, wanted: object, found: object) -> None:
    if wanted != found:
        raise reader.refusal(
            f"it was made for a target with the {what} {wanted}, and {target.name} has {found}; "
            "pick the assistant of that model"
        )


def _source(layer: Layer, served: Plan, target: Checkpoint, slides: bool) -> CacheLayer:
    """The target's last layer of the same kind that has keys of its own."""
    reader = layer.model.reader
    alike = [op.cache for op in served.ops_of(Attention) if bool(op.mask.window) == slides]
    shape = served.cache.paged[alike[-1].group] if alike else None
    if not shape or layer.model.heads % shape.kv_heads:
        raise reader.refusal(f"{target.name} has no cache that its layer {layer.number} can read")
    if slides:
        made_for = reader.count("head_dim"), reader.count("num_key_value_heads")
        _require(reader, target, "head size and KV heads", made_for, (shape.head_size, shape.kv_heads))
    return alike[-1]


def _block(x: Tensor, layer: Layer, source: CacheLayer, shape: PagedGroup, window: int | None) -> Tensor:
    model, f, size = layer.model, layer.model.f, shape.head_size
    rope = read_rope(model.reader, size, "local_rope_parameters" if window else "rope_parameters")
    q = layer.linear(layer.norm(x, "input_layernorm"), "self_attn.q_proj", model.heads * size)
    q = f.append(RopeCache(_normed_one_ahead(q, layer, rope, size), None, None, source, rope))
    mask = Mask(min(window, shape.window) if window and shape.window else None)
    h = f.append(Attention(q, source, 1.0, mask, shared=True))
    x = f.add(x, layer.norm(layer.output(h, "self_attn.o_proj"), "post_attention_layernorm"))
    h = layer.gated(layer.norm(x, "pre_feedforward_layernorm"), Activation.GELU)
    x = f.add(x, layer.norm(layer.output(h, "mlp.down_proj"), "post_feedforward_layernorm"))
    return f.scale(x, layer.weight("layer_scalar", 1).floats().item() if layer.has("layer_scalar") else 1)


def _normed_one_ahead(q: Tensor, layer: Layer, rope: Rope, size: int) -> Tensor:
    """The queries after their norm, turned by one position: the token's is one past its row's.

    A turn mixes each dimension with its partner, and swapping partners keeps a head's length. So it is the
    sum of two norms, whose gains hold the cosines and the sines.
    """
    f, heads, half = layer.model.f, layer.model.heads, len(rope.frequencies)
    runs = [(a, b) for a, b in ((half, 2 * half), (0, half), (2 * half, size)) if a < b]
    swapped = f.concat(*(f.slice(q, start, stop, heads) for start, stop in runs), heads=heads)
    own, partners = np.arange(size), np.concatenate([np.arange(*run) for run in runs])
    gain = layer.weight("self_attn.q_norm.weight", size)
    mixed = turning(rope, size, 1) * gain.floats()
    straight, crossed = mixed[own, own], mixed[own, partners] * (partners != own)
    return f.add(
        f.norm(q, vector(gain.name, size, lambda: straight), layer.model.eps),
        f.norm(swapped, vector(gain.name, size, lambda: crossed), layer.model.eps),
    )


def _recognises(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") in (_MODEL_TYPE, "gemma4_unified_assistant")


def _open(folder: Path, name: str, target: Checkpoint) -> Checkpoint:
    config, width = read_config(folder, name), read_json(folder / "config.json").get("backbone_hidden_size")
    config.update(model_type=_MODEL_TYPE, backbone_hidden_size=width)
    tensors = read_tensors(folder, {r"^masked_embedding\.": None}, config.get("quantization_config"))
    return Checkpoint(name, config, tensors, target.tokenizer, None, frozenset(), {})


def _gguf_config(keys: GgufKeys) -> dict[str, Any]:
    config = _GEMMA4_GGUF.config(keys)
    config.update(config["per_layer_config"].get("0", {}))  # a sliding layer's sizes, as in a config.json
    config.update(model_type=_MODEL_TYPE, backbone_hidden_size=keys.size("embedding_length_out"))
    return config


def _open_gguf(name: str, metadata: Metadata, entries: list[TensorInfo], target: Checkpoint) -> Checkpoint:
    """The converter counts every block among those of a head. Without that key, it is a Gemma 4 file."""
    values = {key: x for key, x in metadata.values.items() if not key.endswith(".nextn_predict_layers")}
    names = weight_names(**{f"nextn.{x}": x for x in ("pre_projection", "post_projection")})
    mapping = replace(_GEMMA4_GGUF, outer_names=names, config=_gguf_config)
    used = [x for x in entries if not x.name.startswith("masked_embd_")]
    return gguf_checkpoint(name, replace(metadata, values=values), used, mapping)


HEAD_FORMAT = HeadFormat(
    model_type=_MODEL_TYPE,
    title="an assistant for Gemma 4",
    recognises=_recognises,
    open=_open,
    record=_record,
    gguf={"gemma4-assistant": _open_gguf},
)
