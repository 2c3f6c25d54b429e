"""Ministral 3 and Devstral 2 (Mistral AI, 2025): Mistral, whose queries grow with their position."""

from dataclasses import replace
from typing import Any

from forerun.load.gguf_config import GgufKeys, decoder_config
from forerun.load.gguf_vocabulary import PRE_TOKENIZERS
from forerun.models import llama
from forerun.models.architecture import Architecture
from forerun.models.decoder import Decoder
from forerun.models.reader import CheckpointReader
from forerun.plan.ops import Plan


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
    config = decoder_config(keys) | {"sliding_window": keys.count("attention.sliding_window") or None}
    config["rope_parameters"] |= {
        "llama_4_scaling_beta": keys.number("attention.temperature_scale"),
        "mscale": 1,
        "mscale_all_dim": keys.number("rope.scaling.yarn_log_multiplier"),
    }
    return config


_GGUF = replace(llama.GGUF, config=_gguf_config, pre_tokenizers={"default": PRE_TOKENIZERS["tekken"]})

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
