"""Ministral 3 and Devstral 2 (Mistral AI, 2025): Mistral, whose queries grow with their position."""

from dataclasses import replace
from typing import Any

from forerun.load.gguf_config import GgufKeys, decoder_config
from forerun.load.gguf_file import Metadata
from forerun.load.gguf_vocabulary import PRE_TOKENIZERS
from forerun.models import llama
from forerun.models.architecture import Architecture
from forerun.models.decoder import Decoder
from forerun.models.reader import CheckpointReader
from forerun.plan.ops import Plan

_OLLAMA_KEYS = {  # and llama.cpp's
    "mistral3.rope.scaling.beta_fast": "mistral3.rope.scaling.yarn_beta_fast",
    "mistral3.rope.scaling.beta_slow": "mistral3.rope.scaling.yarn_beta_slow",
    "mistral3.rope.scaling.mscale_all_dim": "mistral3.rope.scaling.yarn_log_multiplier",
    "mistral3.rope.scaling_beta": "mistral3.attention.temperature_scale",
}


def _plan(reader: CheckpointReader) -> Plan:
    windows = reader.windows(lambda number: reader.config.get("sliding_window") is not None)
    rope = reader.config["rope_parameters"]
    model = Decoder(reader.altered(rope_parameters=rope | {"llama_4_scaling_beta": None}))
    if rope.get("llama_4_scaling_beta"):
        period = reader.altered(**rope).count("original_max_position_embeddings")
        growth = reader.number("llama_4_scaling_beta", within=rope)
        model.rope = replace(model.rope, growth=growth, period=period)
    return model.record(lambda x, layer: llama.block(x, layer, windows[layer.number]))


def _gguf_config(keys: GgufKeys) -> dict[str, Any]:
    """Files of Mistral Small 3 have this architecture too, with neither of the scales."""
    config = decoder_config(keys)
    config["sliding_window"] = keys.count("attention.sliding_window") or None
    config["rope_parameters"] |= {
        "llama_4_scaling_beta": keys.number("attention.temperature_scale"),
        "mscale": keys.number("rope.scaling.mscale") or 1,
        "mscale_all_dim": keys.number("rope.scaling.yarn_log_multiplier"),
    }
    return config


def _from_ollama(metadata: Metadata) -> Metadata:
    """Its first files state YaRN's original length alone. The models stretch it to their whole context."""
    values = {_OLLAMA_KEYS.get(key, key): value for key, value in metadata.values.items()}
    original = metadata.get("mistral3.rope.scaling.original_context_length", int)
    if original and "mistral3.rope.scaling_beta" in metadata.values:
        factor = metadata.need("mistral3.context_length", int) / original
        implied = {"type": "yarn", "factor": factor, "yarn_log_multiplier": 1.0}
        values = {f"mistral3.rope.scaling.{key}": value for key, value in implied.items()} | values
    return replace(metadata, values=values)


_GGUF = replace(
    llama.GGUF,
    config=_gguf_config,
    restated=_from_ollama,
    pre_tokenizers={"default": PRE_TOKENIZERS["tekken"]},
)

ARCHITECTURE = Architecture(
    model_type="ministral3",
    plan=_plan,
    defaults={
        "head_dim": 128,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 262144,
    },
    fixed={"hidden_act": "silu", "partial_rotary_factor": 1},
    gguf={"mistral3": _GGUF},
)
