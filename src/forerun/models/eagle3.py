"""EAGLE-3 (Li et al., 2025): one Llama block that guesses from three of its target's layers."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.load.checkpoint import EMBEDDING, Checkpoint
from forerun.load.folder import config_section, text_config
from forerun.load.safetensors import read_tensors
from forerun.load.text import read_json
from forerun.models.decoder import Decoder, Layer
from forerun.models.head import Head, HeadFormat
from forerun.models.reader import CheckpointReader
from forerun.models.rotation import rotated
from forerun.plan.ops import HIDDEN, Plan
from forerun.plan.passes import expose


def _recognises(config: Mapping[str, Any]) -> bool:
    """The first published heads call themselves LlamaForCausalLM, and only their own vocabulary tells."""
    return "draft_vocab_size" in config or "eagle3" in str(config.get("architectures")).lower()


def _open(folder: Path, name: str, target: Checkpoint) -> Checkpoint:
    """A head's checkpoint, which has no tokenizer but its target's."""
    path = folder / "config.json"
    outer = read_json(path)
    config = text_config(outer | config_section(outer, "transformer_layer_config", path), path)
    tensors = read_tensors(folder, {"^t2d$": None}, integers=["d2t"])  # the two say the same
    config = config | {"model_type": "eagle3"}
    return Checkpoint(name, config, tensors, target.tokenizer, None, frozenset(), {})


def _record(checkpoint: Checkpoint, target: Checkpoint) -> Head:
    reader = CheckpointReader(checkpoint)
    head = eagle3(reader, CheckpointReader(target))
    reader.refuse_unused(lambda name: True)
    if target.rotation and "embed_tokens.weight" not in checkpoint.tensors:
        # Its own matrices may have the target's names, and are not rotated.
        table = replace(target, rotation=replace(target.rotation, names=target.rotation.names & {EMBEDDING}))
        return replace(head, plan=rotated(head.plan, table), deeper=rotated(head.deeper, table))
    return head


def eagle3(reader: CheckpointReader, target: CheckpointReader) -> Head:
    reader.require(hidden_act="silu", attention_bias=False, mlp_bias=False, partial_rotary_factor=1)
    reader.require(num_hidden_layers=1, norm_before_fc=False, fc_norm=False, norm_output=False)
    reader.require(parallel_drafting=False, use_aux_hidden_state=True, logit_scale=1)
    block = "midlayer." if reader.has("midlayer.hidden_norm.weight") else "layers.0."
    if not reader.has(f"{block}hidden_norm.weight"):
        raise reader.refusal("it has no hidden_norm, so it is not an EAGLE-3 head")
    window = reader.count("sliding_window") if reader.config.get("use_sliding_window") else None
    seen, vocabulary = target.count("hidden_size"), reader.count("vocab_size")
    width, guessed = reader.count("hidden_size"), reader.count("draft_vocab_size", vocabulary)
    layers = _layers(reader, target)
    has_layers = all(0 <= number < target.layers for number in layers)
    if reader.count("target_hidden_size", width) != seen or not has_layers:
        raise reader.refusal(f"it was not made for a target with {target.layers} layers of width {seen}")
    if reader.has("embed_tokens.weight"):
        table = reader.weight("embed_tokens.weight", vocabulary, width)
    else:
        table = target.weight(EMBEDDING, vocabulary, width)

    def record(first: bool) -> Plan:
        model = Decoder(reader)
        f, top, layer = model.f, Layer(model, ""), Layer(model, block)
        token = layer.norm(f.embed(table), "input_layernorm")
        x = top.output(f.input(HIDDEN, len(layers) * seen), "fc") if first else f.input(HIDDEN, width)
        h = layer.norm(x, "hidden_norm")
        residual = h if reader.config.get("norm_before_residual") else x
        h = layer.attention(layer.qkv(f.concat(token, h)), window)
        x = f.mark("next", layer.swiglu(layer.output(h, "self_attn.o_proj", residual)))
        return expose(f.finish(top.linear(top.norm(x, "norm"), "lm_head", guessed)), ["next"])

    ids = _ids(reader, guessed, target.count("vocab_size"))
    return Head(record(True), record(False), tuple(f"layer {number}" for number in layers), ids, "eagle")


def _layers(reader: CheckpointReader, target: CheckpointReader) -> list[int]:
    """The layers whose inputs it reads. `eagle_config` counts by outputs instead, as SGLang does."""
    key, nested = "eagle_aux_hidden_state_layer_ids", reader.config.get("eagle_config")
    stated = reader.counts(key) or [n + 1 for n in reader.counts(key, nested if type(nested) is dict else {})]
    return stated or [2, target.layers // 2, target.layers - 3]


def _ids(reader: CheckpointReader, guessed: int, vocabulary: int) -> NDArray[np.int32] | None:
    if guessed == vocabulary and not reader.has("d2t"):
        return None
    ids = np.arange(guessed) + reader.weight("d2t", guessed).floats()  # it holds offsets
    if not np.all((ids >= 0) & (ids < vocabulary)):
        raise reader.refusal(f"its d2t names tokens outside the target's vocabulary of {vocabulary}")
    return ids.astype(np.int32)


HEAD_FORMAT = HeadFormat(
    model_type="eagle3", title="an EAGLE-3 head", recognises=_recognises, open=_open, record=_record
)
