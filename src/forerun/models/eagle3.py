"""EAGLE-3 (Li et al., 2025): one Llama block that guesses from three of its target's layers."""

import numpy as np
from numpy.typing import NDArray

from forerun.load.checkpoint import EMBEDDING
from forerun.models.decoder import Decoder, Layer
from forerun.models.head import Head
from forerun.models.source import Source
from forerun.plan.ops import Plan
from forerun.plan.record import expose


def eagle3(source: Source, target: Source) -> Head:
    source.require(hidden_act="silu", attention_bias=False, mlp_bias=False, partial_rotary_factor=1)
    source.require(num_hidden_layers=1, norm_before_fc=False, fc_norm=False, norm_output=False)
    source.require(parallel_drafting=False, use_aux_hidden_state=True, logit_scale=1)
    block = "midlayer." if source.has("midlayer.hidden_norm.weight") else "layers.0."
    if not source.has(f"{block}hidden_norm.weight"):
        raise source.refusal("it has no hidden_norm, so it is not an EAGLE-3 head")
    window = source.count("sliding_window") if source.config.get("use_sliding_window") else None
    seen, vocabulary = target.count("hidden_size"), source.count("vocab_size")
    width, guessed = source.count("hidden_size"), source.count("draft_vocab_size", vocabulary)
    layers = _layers(source, target)
    if (
        source.count("target_hidden_size", width) != seen
        or not 0 <= min(layers) <= max(layers) < target.layers
    ):
        raise source.refusal(f"it was not made for a target with {target.layers} layers of width {seen}")
    if source.has("embed_tokens.weight"):
        table = source.weight("embed_tokens.weight", vocabulary, width)
    else:
        table = target.weight(EMBEDDING, vocabulary, width)

    def record(first: bool) -> Plan:
        model = Decoder(source)
        f, top, layer = model.f, Layer(model, ""), Layer(model, block)
        token = layer.norm(f.embed(table), "input_layernorm")
        x = top.output(f.hidden(len(layers) * seen), "fc") if first else f.hidden(width)
        h = layer.norm(x, "hidden_norm")
        residual = h if source.config.get("norm_before_residual") else x
        h = layer.attention(layer.qkv(f.join(token, h)), window)
        x = f.mark("next", layer.swiglu(layer.output(h, "self_attn.o_proj", residual)))
        return expose(f.finish(top.linear(top.norm(x, "norm"), "lm_head", guessed)), ["next"])

    ids = _ids(source, guessed, target.count("vocab_size"))
    return Head(record(True), record(False), tuple(f"layer {number}" for number in layers), ids)


def _layers(source: Source, target: Source) -> list[int]:
    """The layers whose inputs it reads. `eagle_config` counts by outputs instead, as SGLang does."""
    key, nested = "eagle_aux_hidden_state_layer_ids", source.config.get("eagle_config")
    stated = source.counts(key) or [n + 1 for n in source.counts(key, nested if type(nested) is dict else {})]
    return stated or [2, target.layers // 2, target.layers - 3]


def _ids(source: Source, guessed: int, vocabulary: int) -> NDArray[np.int32] | None:
    if guessed == vocabulary and not source.has("d2t"):
        return None
    ids = np.arange(guessed) + source.weight("d2t", guessed).floats()  # it holds offsets
    if not np.all((ids >= 0) & (ids < vocabulary)):
        raise source.refusal(f"its d2t names tokens outside the target's vocabulary of {vocabulary}")
    return ids.astype(np.int32)
