"""Gemma 4's language model (Google, 2026), dense or with experts.

Beyond Gemma 3, global layers have larger heads, late layers may read an earlier layer's cache, and each
layer may have an embedding of its own.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from forerun.load.derived import vector
from forerun.load.gguf_config import GgufKeys, decoder_config
from forerun.load.gguf_mapping import GgufMapping, weight_names
from forerun.models import gemma3
from forerun.models.architecture import Architecture, PublishedHead
from forerun.models.decoder import Decoder, Layer
from forerun.models.experts import expert_counts, expert_names, experts_config, read_experts
from forerun.models.reader import CheckpointReader
from forerun.models.rope import read_rope
from forerun.plan.ops import Activation, Plan, Rope, Tensor

_BY_LAYER = {"head_dim", "num_key_value_heads", "intermediate_size"}


def _plan(reader: CheckpointReader) -> Plan:
    if reader.config.get("use_bidirectional_attention") != "vision":  # which leaves text causal
        reader.require(use_bidirectional_attention=False)
    windows = [*reader.windows(lambda number: (number + 1) % 6 > 0)[:-1], None]
    unshared = reader.layers - reader.count("num_kv_shared_layers", 0, least=0)
    if set(windows[: max(unshared, 0)]) != set(windows):
        raise reader.refusal("its num_kv_shared_layers leave some layers with no cache to read")
    settings = _layer_settings(reader, windows, unshared)
    model = Decoder(reader.altered(per_layer_config=None))
    f, attended = model.f, dict[int | None, Tensor]()  # the last attention of each kind that had its own keys
    own_inputs: list[Tensor] = []

    @cache
    def rope(size: int, slides: bool) -> Rope:
        return read_rope(reader, size, "local_rope_parameters" if slides else "rope_parameters")

    def block(x: Tensor, layer: Layer) -> Tensor:
        if layer.number == 0:
            own_inputs.extend(_per_layer_inputs(x, model))
        window = windows[layer.number]
        layer = replace(layer, model=Decoder(model.reader.altered(**settings[layer.number]), f=f))
        h = layer.norm(x, "input_layernorm")
        if layer.number < unshared:
            turn = rope(layer.model.head_size, bool(window))
            qkv, spans = _qkv(h, layer, bool(window)), bool(window) and pictures_see_themselves(reader.config)
            h = attended[window] = layer.attention(qkv, window, turn, scale=1, spans=spans)
        else:
            h = f.attention_like(attended[window], _query(h, layer, attended[window]))
        x = f.add(x, layer.norm(layer.output(h, "self_attn.o_proj"), "post_attention_layernorm"))
        x = f.add(x, layer.norm(_feed_forward(x, layer), "post_feedforward_layernorm"))

        if own_inputs:
            own = own_inputs[layer.number]
            h = f.gated(own, layer.linear(x, "per_layer_input_gate", own.width), Activation.GELU)
            x = f.add(x, layer.norm(layer.output(h, "per_layer_projection"), "post_per_layer_input_norm"))
        scalar = layer.weight("layer_scalar", 1).floats().item() if layer.has("layer_scalar") else 1
        return f.scale(x, scalar)

    logits = f.matmul(model.stack(block, math.sqrt(model.width)), model.head())
    if reader.config.get("final_logit_softcapping"):
        logits = f.elementwise(logits, Activation.SOFTCAP, reader.number("final_logit_softcapping"))
    return f.finish(logits)


def pictures_see_themselves(config: Mapping[str, Any]) -> bool:
    """Whether the sliding layers let a picture's rows see each other. The 12B's config need not say so."""
    usual = "vision" if config.get("model_type") == "gemma4_unified_text" else None
    return bool(config.get("use_bidirectional_attention", usual) == "vision")


def _layer_settings(
    reader: CheckpointReader, windows: list[int | None], unshared: int
) -> list[dict[str, Any]]:
    """What differs by layer. Newer configs list it; the published ones state it for the global layers."""
    config, settings = reader.config, [dict[str, Any]() for _ in windows]
    if (listed := config.get("per_layer_config")) is None:
        wide = {"head_dim": reader.head_size("global_head_dim", 512)}
        if config.get("attention_k_eq_v") and config.get("num_global_key_value_heads") is not None:
            wide["num_key_value_heads"] = reader.count("num_global_key_value_heads")
        listed = {str(number): wide for number, window in enumerate(windows) if not window}
    numbers = {str(number): number for number in range(reader.layers)}
    for key, own in listed.items() if isinstance(listed, dict) else [("", listed)]:
        number = numbers.get(key.lstrip("0") or key[:1])
        if number is None or not isinstance(own, dict) or not own.keys() <= _BY_LAYER:
            raise reader.refusal(f"forerun lacks {own!r:.60} for layer {key!r:.20} in per_layer_config")
        settings[number] |= own
    if config.get("use_double_wide_mlp"):
        for own in settings[unshared:]:
            own["intermediate_size"] = 2 * reader.count("intermediate_size")
    return settings


def _per_layer_inputs(embedded: Tensor, model: Decoder) -> list[Tensor]:
    reader, f, outer = model.reader, model.f, Layer(model, "model.")
    size = reader.count("hidden_size_per_layer_input", 0, least=0)
    if not size:
        return []
    table = outer.weight("embed_tokens_per_layer.weight", model.table().rows, reader.layers * size)
    projected = f.scale(
        outer.linear(embedded, "per_layer_model_projection", table.columns), 1 / math.sqrt(model.width)
    )
    pad = reader.config.get("pad_token_id")  # whose row a picture takes
    own = f.embed(
        table, math.sqrt(size), stand_in_token=pad if type(pad) is int and 0 <= pad < table.rows else 0
    )
    both = f.add(own, outer.norm(projected, "per_layer_projection_norm", size))
    both = f.scale(both, math.sqrt(0.5))
    return [f.slice(both, start, start + size) for start in range(0, both.width, size)]


def _qkv(x: Tensor, layer: Layer, slides: bool) -> tuple[Tensor, Tensor, Tensor]:
    """A global layer may take its values from the keys' matrix. A GGUF file then just has none for them."""
    model, own, size = layer.model, layer.within("self_attn"), layer.model.head_size
    unstated = model.reader.format == "gguf" and not (own.has("v_proj.weight") or own.has("qkv_proj.weight"))
    if not slides and (unstated or model.reader.config.get("attention_k_eq_v")):
        q, k = own.linear(x, "q_proj", model.heads * size), own.linear(x, "k_proj", model.kv_heads * size)
        v = k
    else:
        q, k, v = layer.qkv(x)
    return layer.qk_norm(q, k, model.f.norm(v, vector("v_norm", size, lambda: np.ones(size)), model.eps))


def _query(x: Tensor, layer: Layer, earlier: Tensor) -> Tensor:
    """Of a layer that reads another's cache. Some checkpoints keep the matrices that it has no use for."""
    model, own = layer.model, layer.within("self_attn")
    model.reader.skip(*(own.prefix + name for name in ("k_proj.", "v_proj.", "k_norm.")))
    if earlier.width != model.heads * model.head_size:
        raise model.reader.refusal(f"layer {layer.number} shares a cache whose head_dim is not its own")
    if own.has("qkv_proj.weight"):
        weight = own.cut("qkv_proj", [earlier.width, 2 * model.kv_heads * model.head_size], x.width)[0]
    else:
        weight = own.weight("q_proj.weight", earlier.width, x.width)
    return own.norm(model.f.matmul(x, weight), "q_norm", model.head_size)


def _feed_forward(x: Tensor, layer: Layer) -> Tensor:
    model, reader, f = layer.model, layer.model.reader, layer.model.f
    h = layer.output(
        layer.gated(layer.norm(x, "pre_feedforward_layernorm"), Activation.GELU), "mlp.down_proj"
    )
    if not reader.config.get("enable_moe_block"):
        return h
    count, active = expert_counts(reader, active_key="top_k_experts")
    stored = layer.weight("router.scale", x.width)
    gain = vector(stored.name, x.width, lambda: stored.floats() / math.sqrt(x.width))
    scores = layer.linear(f.norm(x, gain, model.eps), "router.proj", count)
    routes = f.route(
        scores, active, renormalized=True, factors=layer.weight("router.per_expert_scale", count)
    )
    inner = reader.count("moe_intermediate_size", reader.config.get("expert_intermediate_size"))
    experts = read_experts(layer, "experts", count, inner)
    routed = f.experts(layer.norm(x, "pre_feedforward_layernorm_2"), routes, *experts, Activation.GELU)
    return f.add(
        layer.norm(h, "post_feedforward_layernorm_1"), layer.norm(routed, "post_feedforward_layernorm_2")
    )


def _gguf_config(keys: GgufKeys) -> dict[str, Any]:
    config, local = decoder_config(keys), keys.size("attention.key_length_swa")
    pattern = "attention.sliding_window_pattern"
    keys.metadata.need(keys.full_name(pattern), list)
    kinds = keys.layer_types(pattern, "sliding_attention", config["num_hidden_layers"]) or []
    heads = keys.by_layer("attention.head_count_kv", config["num_attention_heads"])
    settings = {
        str(number): {
            "head_dim": local if kind == "sliding_attention" else config["head_dim"],
            "num_key_value_heads": count,
            "intermediate_size": inner,
        }
        for number, (kind, count, inner) in enumerate(
            zip(kinds, heads, keys.by_layer("feed_forward_length"), strict=False)
        )
    }
    if "num_local_experts" in config:
        config |= experts_config(keys) | {
            "enable_moe_block": True,
            "top_k_experts": keys.size("expert_used_count"),
        }
    own_inputs = keys.count("embedding_length_per_layer_input")
    return config | {
        "use_bidirectional_attention": None if own_inputs else "vision",  # no key states it
        "layer_types": kinds,
        "per_layer_config": settings,
        "sliding_window": keys.size("attention.sliding_window"),
        "num_kv_shared_layers": keys.count("attention.shared_kv_layers"),
        "hidden_size_per_layer_input": own_inputs,
        "final_logit_softcapping": keys.number("final_logit_softcapping"),
        "local_rope_parameters": {
            "rope_theta": keys.number("rope.freq_base_swa"),
            "partial_rotary_factor": keys.size("rope.dimension_count_swa", local) / local,
        },
    }


_GGUF = GgufMapping(
    layer_names={
        **gemma3.LAYER_NAMES,
        **expert_names("router.proj", "experts"),
        **weight_names(
            pre_ffw_norm_2="pre_feedforward_layernorm_2",
            post_ffw_norm_1="post_feedforward_layernorm_1",
            post_ffw_norm_2="post_feedforward_layernorm_2",
            inp_gate="per_layer_input_gate",
            proj="per_layer_projection",
            post_norm="post_per_layer_input_norm",
        ),
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "ffn_gate_inp.per_expert_scale": "router.per_expert_scale",  # Ollama's name
        "layer_output_scale.weight": "layer_scalar",
    },
    outer_names=weight_names(
        per_layer_token_embd="model.embed_tokens_per_layer",
        per_layer_model_proj="model.per_layer_model_projection",
        per_layer_proj_norm="model.per_layer_projection_norm",
    ),
    config=_gguf_config,
)

ARCHITECTURE = Architecture(
    model_type="gemma4_text",
    plan=_plan,
    defaults={
        "vocab_size": 262144,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "tie_word_embeddings": True,
        "max_position_embeddings": 131072,
    },
    fixed={"hidden_activation": "gelu_pytorch_tanh", "attention_bias": False},
    unquantized=(".router.proj.weight",),
    gguf={"gemma4": _GGUF},
    heads=(
        PublishedHead("google/gemma-4-E2B-it-assistant", "google/gemma-4-E2B-it"),
        PublishedHead("google/gemma-4-E4B-it-assistant", "google/gemma-4-E4B-it"),
        PublishedHead("google/gemma-4-12B-it-assistant", "google/gemma-4-12B-it"),
        PublishedHead("google/gemma-4-26B-A4B-it-assistant", "google/gemma-4-26B-A4B-it"),
        PublishedHead("google/gemma-4-31B-it-assistant", "google/gemma-4-31B-it"),
    ),
)
