"""Gemma 3's language model (Gemma Team, 2025): five local layers to a global one, and norms on both sides."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from forerun.load.gguf_config import GgufKeys, decoder_config
from forerun.load.gguf_file import Metadata
from forerun.load.gguf_mapping import GgufMapping, weight_names
from forerun.models import qwen3
from forerun.models.architecture import Architecture
from forerun.models.decoder import Decoder, Layer
from forerun.models.encoding import EncoderBody, EncoderRecorder
from forerun.models.reader import CheckpointReader
from forerun.models.rope import read_rope
from forerun.plan.ops import Activation, Plan, Tensor

_log = logging.getLogger("forerun")


def _plan(reader: CheckpointReader) -> Plan:
    reader.require(use_bidirectional_attention=False)
    model = Decoder(reader, zero_centred=True)
    return model.record(_block(model), embedding_scale=math.sqrt(model.width))


def _encoder(reader: CheckpointReader) -> EncoderBody:
    """EmbeddingGemma (Vera et al., 2025) has the same layers, and they look both ways."""
    f = EncoderRecorder(bidirectional=bool(reader.config.get("use_bidirectional_attention")))
    model = Decoder(reader, zero_centred=True, f=f)
    plan = f.plan(model.stack(_block(model), embedding_scale=math.sqrt(model.width)))
    return EncoderBody(plan=plan, reach=reader.count("max_position_embeddings"), scored="lasttoken")


def _block(model: Decoder) -> Callable[[Tensor, Layer], Tensor]:
    reader = model.reader
    period = reader.count("sliding_window_pattern", 6)
    windows = reader.windows(lambda number: (number + 1) % period > 0)
    scale = 1 / math.sqrt(reader.number("query_pre_attn_scalar", 256))
    older = {"rope_theta": reader.config.get("rope_local_base_freq")}
    reader.config.setdefault("local_rope_parameters", older)
    local_rope = read_rope(reader, model.head_size, "local_rope_parameters")

    def block(x: Tensor, layer: Layer) -> Tensor:
        window = windows[layer.number]
        q, k, v = layer.qkv(layer.norm(x, "input_layernorm"))
        h = layer.attention(layer.qk_norm(q, k, v), window, local_rope if window else True, scale, spans=True)
        x = model.f.add(x, layer.norm(layer.output(h, "self_attn.o_proj"), "post_attention_layernorm"))

        h = layer.gated(layer.norm(x, "pre_feedforward_layernorm"), Activation.GELU)
        return model.f.add(x, layer.norm(layer.output(h, "mlp.down_proj"), "post_feedforward_layernorm"))

    return block


def _gguf_config(keys: GgufKeys) -> dict[str, Any]:
    config, window = decoder_config(keys), keys.count("attention.sliding_window")
    layers, pattern = config["num_hidden_layers"], "attention.sliding_window_pattern"
    # Only the 27B, known by its depth, does not scale by its head size.
    scalar = config["hidden_size"] // config["num_attention_heads"] if layers == 62 else None
    config |= {
        "query_pre_attn_scalar": scalar or config["head_dim"],
        "sliding_window": window,
        "rope_local_base_freq": keys.number("rope.freq_base_swa") or None,
    }
    if window and (kinds := keys.layer_types(pattern, "sliding_attention", layers)) is not None:
        return config | {"layer_types": kinds}
    return config | {"sliding_window_pattern": keys.size(pattern, 6) if window else 1}


def _embedding_config(keys: GgufKeys) -> dict[str, Any]:
    keys.raw("attention.causal")  # as in llama.cpp, it looks both ways whatever this says
    if not (keys.has("dense_2.weight") or keys.has("dense.0.weight")):
        _log.warning(
            "%s has no dense layers, so its vectors are not those of EmbeddingGemma's original checkpoint; "
            "convert it with --sentence-transformers-dense-modules",
            keys.metadata.path,
        )
    return _gguf_config(keys) | {"use_bidirectional_attention": True}


def _from_ollama(metadata: Metadata) -> Metadata:
    """Ollama has a converter of its own. What its files mean follows its loader."""
    values = metadata.values
    if values.get("gemma3.pooling_type"):  # its EmbeddingGemma
        values = {"tokenizer.ggml.add_space_prefix": False} | values
        values["gemma3.attention.sliding_window_pattern"] = 6
        metadata = replace(metadata, values=values)
    if "gemma3.rope.freq_base" in values:
        return metadata
    implied = {
        "gemma3.attention.layer_norm_rms_epsilon": 1e-6,
        "gemma3.rope.freq_base": values.get("gemma3.rope.global.freq_base", 1e6),
        "gemma3.rope.freq_base_swa": values.get("gemma3.rope.local.freq_base"),
        "tokenizer.ggml.add_space_prefix": False,
    }
    match values.get("gemma3.block_count"):
        case 26:  # the 1B's file states a cap that the model does not have
            values = values | {"gemma3.final_logit_softcapping": None}
        case 34 | 48 | 62:  # the larger ones' files leave out their linear scaling
            implied["gemma3.rope.scaling.factor"] = 8.0
    return replace(metadata, values=implied | values)


LAYER_NAMES = qwen3.LAYER_NAMES | weight_names(
    post_attention_norm="post_attention_layernorm",
    ffn_norm="pre_feedforward_layernorm",
    post_ffw_norm="post_feedforward_layernorm",
)

ARCHITECTURE = Architecture(
    model_type="gemma3_text",
    plan=_plan,
    encoder=_encoder,
    defaults={  # the published multimodal configs leave out whatever equals transformers' default
        "vocab_size": 262208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
        "rope_theta": 1e6,
        "max_position_embeddings": 131072,
    },
    fixed={
        "hidden_activation": "gelu_pytorch_tanh",
        "attention_bias": False,
        "partial_rotary_factor": 1,
        "final_logit_softcapping": 0,
        "attn_logit_softcapping": 0,
    },
    gguf={
        "gemma3": GgufMapping(
            layer_names=LAYER_NAMES,
            outer_names={"norm.weight": "model.norm.weight"},  # in Ollama's EmbeddingGemma
            config=lambda keys: _embedding_config(keys) if keys.count("pooling_type") else _gguf_config(keys),
            restated=_from_ollama,
        ),
        "gemma-embedding": GgufMapping(layer_names=LAYER_NAMES, config=_embedding_config, pooling="mean"),
    },
)
