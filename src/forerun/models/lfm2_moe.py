"""LFM2's mixtures of experts (Liquid AI, 2025). The first layers stay dense."""

from dataclasses import replace
from functools import partial
from typing import Any

from forerun.load.gguf_config import GgufKeys
from forerun.models import lfm2
from forerun.models.decoder import Layer
from forerun.models.experts import biased_routes, expert_counts, expert_names, read_experts, routing_config
from forerun.plan.ops import Tensor


def _mixture(layer: Layer, x: Tensor) -> Tensor:
    reader, f = layer.model.reader, layer.model.f
    if layer.number < reader.count("num_dense_layers", 2, least=0):
        return layer.swiglu(x)
    (count, active), h = expert_counts(reader), layer.norm(x, "post_attention_layernorm")
    bias = "mlp.expert_bias" if reader.config.get("use_expert_bias", True) else None
    routes = biased_routes(layer, layer.linear(h, "mlp.gate", count), active, bias)
    experts = read_experts(layer, "mlp.experts", count, reader.count("moe_intermediate_size"))
    return f.add(x, f.experts(h, routes, *experts))


def _gguf_config(keys: GgufKeys) -> dict[str, Any]:
    own = {
        "num_dense_layers": keys.count("leading_dense_block_count"),
        "norm_topk_prob": True,
        "expert_gating_func": keys.count("expert_gating_func"),
    }
    return lfm2.gguf_config(keys) | routing_config(keys) | own


_LAYER_NAMES = {
    **lfm2.GGUF.layer_names,
    **expert_names("mlp.gate", "mlp.experts"),
    "exp_probs_b.bias": "mlp.expert_bias",
}

ARCHITECTURE = replace(
    lfm2.ARCHITECTURE,
    model_type="lfm2_moe",
    plan=partial(lfm2.plan, mlp=_mixture),
    defaults={**lfm2.ARCHITECTURE.defaults, "norm_topk_prob": True},
    fixed={**lfm2.ARCHITECTURE.fixed, "expert_gating_func": 2},  # GGUF's number for the sigmoid
    unquantized=(".mlp.gate.weight",),
    gguf={"lfm2moe": replace(lfm2.GGUF, layer_names=_LAYER_NAMES, config=_gguf_config)},
)
