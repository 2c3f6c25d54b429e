"""Phi-3 and Phi-4 (Abdin et al., 2024): Llama with fused matrices, and perhaps LongRoPE on part of a head."""

from typing import Any

from forerun.load.gguf_config import GgufKeys, decoder_config
from forerun.load.gguf_mapping import GgufMapping, weight_names
from forerun.load.gguf_vocabulary import MISNAMED_DBRX
from forerun.models import llama
from forerun.models.architecture import Architecture
from forerun.models.decoder import Decoder
from forerun.models.reader import CheckpointReader
from forerun.plan.ops import Plan


def _plan(reader: CheckpointReader) -> Plan:
    rope, context = reader.config["rope_parameters"], reader.count("max_position_embeddings")
    if rope["rope_type"] in ("su", "yarn"):  # its earlier names
        reader = reader.altered(rope_parameters=rope | {"rope_type": "longrope"})
    window = reader.count("sliding_window", context)
    return Decoder(reader).record(
        lambda x, layer: llama.block(x, layer, window if window < context else None)
    )


def _gguf_config(keys: GgufKeys) -> dict[str, Any]:
    config = decoder_config(keys) | {"sliding_window": keys.count("attention.sliding_window") or None}
    if scale := keys.number("rope.scaling.attn_factor"):
        config["rope_parameters"] |= {"rope_type": "longrope", "attention_factor": scale}
        config["original_max_position_embeddings"] = keys.size("rope.scaling.original_context_length")
    return config


_LAYER_NAMES = llama.LAYER_NAMES | weight_names(ffn_up="mlp.gate_up_proj")

ARCHITECTURE = Architecture(
    model_type="phi3",
    plan=_plan,
    defaults={
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
    },
    fixed={"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "lm_head_bias": False},
    gguf={"phi3": GgufMapping(layer_names=_LAYER_NAMES, config=_gguf_config, pre_tokenizers=MISNAMED_DBRX)},
)
