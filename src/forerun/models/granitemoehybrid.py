"""Granite 4 (IBM, 2025): Granite MoE, or one shared MLP, with Mamba-2 in place of most attention."""

from dataclasses import replace
from typing import Any

from forerun.load.gguf_config import GgufKeys
from forerun.models import granite, granitemoe, llama
from forerun.models.decoder import Layer
from forerun.models.mamba2 import MambaKeys, mamba2, mamba_names
from forerun.models.reader import CheckpointReader
from forerun.plan.ops import Plan, Tensor

_MAMBA = MambaKeys("mamba_n_groups", "mamba_n_heads", "mamba_d_state", "mamba_d_head", "mamba_d_conv")


def _plan(reader: CheckpointReader) -> Plan:
    recurrent = reader.recurrent_layers("linear_attention", lambda number: True)
    if reader.config.get("mamba_d_head") in (None, "auto"):
        inner = reader.count("mamba_expand", 2) * reader.count("hidden_size")
        reader.config["mamba_d_head"] = inner // reader.count("mamba_n_heads")

    def mixer(layer: Layer, x: Tensor) -> Tensor:
        if not recurrent[layer.number]:
            return granite.attend(layer, x)
        return mamba2(x, layer.within("mamba"), _MAMBA.state(reader))

    return granite.plan(reader, mixer, granitemoe.mixture)


def _gguf_config(keys: GgufKeys) -> dict[str, Any]:
    kinds = ["full_attention" if x else "linear_attention" for x in keys.by_layer("attention.head_count_kv")]
    return granitemoe.gguf_config(keys) | _MAMBA.gguf_config(keys) | {"layer_types": kinds}


_LAYER_NAMES = granitemoe.LAYER_NAMES | mamba_names("mamba")

ARCHITECTURE = replace(
    granitemoe.ARCHITECTURE,
    model_type="granitemoehybrid",
    plan=_plan,
    defaults={
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "shared_intermediate_size": 1024,
        "position_embedding_type": None,
        "mamba_n_groups": 1,
        "mamba_n_heads": 128,
        "mamba_d_state": 256,
        "mamba_d_conv": 4,
    },
    fixed=llama.FIXED
    | {"mamba_conv_bias": True, "mamba_proj_bias": False, "normalization_function": "rmsnorm"},
    gguf={"granitehybrid": replace(granite.GGUF, layer_names=_LAYER_NAMES, config=_gguf_config)},
)
