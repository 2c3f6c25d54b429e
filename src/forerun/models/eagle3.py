"""EAGLE-3 (Li et al., 2025): one Llama block that guesses from three of its target's layers.

More layers and parallel drafting are refused. llama.cpp's converter does not record `norm_output`, which the
speculators library sets by default, so such a GGUF file guesses worse after its first token.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.load.checkpoint import EMBEDDING, LM_HEAD, Checkpoint
from forerun.load.derived import vector
from forerun.load.folder import config_section, text_config
from forerun.load.gguf import gguf_checkpoint
from forerun.load.gguf_config import GgufKeys, decoder_config
from forerun.load.gguf_file import Metadata, TensorInfo
from forerun.load.gguf_mapping import weight_names
from forerun.load.safetensors import read_tensors
from forerun.load.text import read_json
from forerun.models import llama
from forerun.models.decoder import Decoder, Layer
from forerun.models.head import Head, HeadFormat
from forerun.models.reader import CheckpointReader
from forerun.models.rotation import rotated_where_shared
from forerun.plan.ops import HIDDEN, Activation, Plan, Tensor
from forerun.plan.passes import expose
from forerun.plan.weights import Weight

_LAYERS = "eagle_aux_hidden_state_layer_ids"
_GELU = "gelu_pytorch_tanh"  # the speculators library takes the target's function, and this is Gemma's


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


def _open_gguf(name: str, metadata: Metadata, entries: list[TensorInfo], target: Checkpoint) -> Checkpoint:
    """As Llama's converter writes it."""
    floats = [x for x in entries if x.name != "d2t"]
    file = gguf_checkpoint(name, metadata, floats, _GGUF, target.tokenizer)
    tensors = {key.removeprefix("model."): x for key, x in file.tensors.items()}
    tensors = {key: replace(x, name=key) for key, x in tensors.items()}
    tensors |= {x.name: _offsets(x) for x in entries if x.name == "d2t"}
    guessed = tensors["d2t"].columns if "d2t" in tensors else None
    return replace(file, config={**file.config, "draft_vocab_size": guessed}, tensors=tensors)


def _gguf_config(keys: GgufKeys) -> dict[str, Any]:
    return decoder_config(keys) | {
        "model_type": "eagle3",
        _LAYERS: keys.metadata.list_of(keys.full_name("target_layers"), int),
        "target_hidden_size": keys.size("target_hidden_size"),
        "sliding_window": keys.count("attention.sliding_window"),
        "use_sliding_window": bool(keys.count("attention.sliding_window")),
        **{key: bool(keys.raw(key)) for key in ("norm_before_residual", "norm_before_fc")},
    }


def _offsets(entry: TensorInfo) -> Weight:
    """A GGUF file's d2t holds the tokens themselves."""
    tokens = entry.integers()
    return vector("d2t", len(tokens), lambda: (tokens - np.arange(len(tokens))).astype(np.float32))


def _record(checkpoint: Checkpoint, target: Checkpoint) -> Head:
    reader = CheckpointReader(checkpoint)
    head = eagle3(reader, CheckpointReader(target))
    reader.refuse_unused(lambda name: True)
    plan, deeper = (rotated_where_shared(x, target) for x in (head.plan, head.deeper))
    return replace(head, plan=plan, deeper=deeper)


def eagle3(reader: CheckpointReader, target: CheckpointReader) -> Head:
    if reader.config.get("hidden_act") != _GELU:
        reader.require(hidden_act="silu")
    reader.require(attention_bias=False, mlp_bias=False, partial_rotary_factor=1, num_hidden_layers=1)
    reader.require(parallel_drafting=False, use_aux_hidden_state=True, logit_scale=1)
    block = "midlayer." if reader.has("midlayer.hidden_norm.weight") else "layers.0."
    if not reader.has(f"{block}hidden_norm.weight"):
        raise reader.refusal("it has no hidden_norm, so it is not an EAGLE-3 head")
    window = _window(reader)
    function = Activation.GELU if reader.config.get("hidden_act") == _GELU else Activation.SILU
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
    if reader.has(LM_HEAD) or reader.has("d2t"):
        logits = reader.weight(LM_HEAD, guessed, width)
    else:
        tied = target.config.get("tie_word_embeddings") or not target.has(LM_HEAD)
        logits = target.weight(EMBEDDING if tied else LM_HEAD, guessed, width)

    def record(first: bool) -> Plan:
        model = Decoder(reader)
        f, top, layer = model.f, Layer(model, ""), Layer(model, block)
        token = layer.norm(f.embed(table), "input_layernorm")
        x = _fused(f.input(HIDDEN, len(layers) * seen), top, seen) if first else f.input(HIDDEN, width)
        h = layer.norm(x, "hidden_norm")
        residual = h if reader.config.get("norm_before_residual") else x
        qkv = layer.qkv(f.concat(token, h))
        h = layer.attention(layer.qk_norm(*qkv) if layer.has("self_attn.q_norm.weight") else qkv, window)
        x = layer.output(h, "self_attn.o_proj", residual)
        x = layer.output(layer.gated(layer.norm(x, "post_attention_layernorm"), function), "mlp.down_proj", x)
        normed = top.norm(x, "norm")
        f.mark("next", normed if reader.config.get("norm_output") else x)
        return expose(f.finish(f.matmul(normed, logits)), ["next"])

    ids = _ids(reader, guessed, target.count("vocab_size"))
    return Head(record(True), record(False), tuple(f"layer {number}" for number in layers), ids, "eagle")


def _fused(x: Tensor, top: Layer, seen: int) -> Tensor:
    """The target's states as one. They may be normed first, together or each alone."""
    f, config = top.model.f, top.model.reader.config
    if config.get("norm_before_fc") or _nested(config).get("norm_before_fc"):
        x = top.norm(x, "input_norm")
    if config.get("fc_norm"):
        parts = (f.slice(x, start, start + seen) for start in range(0, x.width, seen))
        x = f.concat(*(top.norm(part, f"fc_norm.{number}") for number, part in enumerate(parts)))
    return top.output(x, "fc")


def _window(reader: CheckpointReader) -> int | None:
    """A config that was made from its target's may still list all of that one's layers."""
    kinds, slides = reader.config.get("layer_types"), reader.config.get("use_sliding_window")
    if isinstance(kinds, list) and len(kinds) == 1:
        slides = kinds == ["sliding_attention"]
    return reader.count("sliding_window") if slides else None


def _nested(config: Mapping[str, Any]) -> Mapping[str, Any]:
    section = config.get("eagle_config")
    return section if type(section) is dict else {}


def _layers(reader: CheckpointReader, target: CheckpointReader) -> list[int]:
    """The layers whose inputs it reads. `eagle_config` counts by outputs instead, as SGLang does."""
    stated = reader.counts(_LAYERS) or [n + 1 for n in reader.counts(_LAYERS, _nested(reader.config))]
    return stated or [2, target.layers // 2, target.layers - 3]


def _ids(reader: CheckpointReader, guessed: int, vocabulary: int) -> NDArray[np.int32] | None:
    if guessed == vocabulary and not reader.has("d2t"):
        return None
    ids = np.arange(guessed) + reader.weight("d2t", guessed).floats()  # it holds offsets
    if not np.all((ids >= 0) & (ids < vocabulary)):
        raise reader.refusal(f"its d2t names tokens outside the target's vocabulary of {vocabulary}")
    return ids.astype(np.int32)


_GGUF = replace(
    llama.GGUF,
    layer_names=llama.LAYER_NAMES | weight_names(attn_norm_2="hidden_norm"),
    outer_names=weight_names(**{"enc.output_norm": "input_norm"}),
    config=_gguf_config,
)
HEAD_FORMAT = HeadFormat(
    model_type="eagle3",
    title="an EAGLE-3 head",
    recognises=_recognises,
    open=_open,
    record=_record,
    gguf={"eagle3": _open_gguf},
)
