"""Granite MoE (IBM, 2024): Granite with mixtures of experts."""

from dataclasses import replace
from functools import partial
from typing import Any

from forerun.load.gguf_config import GgufKeys
from forerun.models import granite, llama
from forerun.models.architecture import Architecture
from forerun.models.decoder import Layer
from forerun.models.experts import expert_counts, expert_names, read_experts, shared_names
from forerun.plan.ops import Tensor

_ROUTER, _EXPERTS = "block_sparse_moe.router", "block_sparse_moe.experts"


def mixture(layer: Layer, x: Tensor) -> Tensor:
    """Granite 4 adds a shared MLP, which in its dense models is all there is."""
    reader, f = layer.model.reader, layer.model.f
    shared = reader.count("shared_intermediate_size", 0, least=0)
    if shared and reader.config.get("num_local_experts") == 0:
        return layer.mlp(x, "shared_mlp", shared)
    (count, active), inner = expert_counts(reader), reader.count("intermediate_size")
    routes = f.route(layer.linear(x, _ROUTER, count), active, renormalized=True)
    routed = f.experts(x, routes, *read_experts(layer, _EXPERTS, count, inner))
    return layer.mlp(x, "shared_mlp", shared, residual=routed) if shared else routed


def gguf_config(keys: GgufKeys) -> dict[str, Any]:
    config = granite.gguf_config(keys)
    if "num_local_experts" not in config:
        return config | {"num_local_experts": 0, "shared_intermediate_size": config["intermediate_size"]}
    shared = keys.count("expert_shared_feed_forward_length")
    return config | {
        "num_experts_per_tok": keys.size("expert_used_count"),
        "shared_intermediate_size": shared,
    }


LAYER_NAMES = {
    **{theirs: ours.replace("mlp.", "shared_mlp.") for theirs, ours in llama.LAYER_NAMES.items()},
    **shared_names("shared_mlp"),
    **expert_names(_ROUTER, _EXPERTS),
}

ARCHITECTURE = Architecture(
    model_type="granitemoe",
    plan=partial(granite.plan, mlp=mixture),
    defaults={"num_local_experts": 8, "num_experts_per_tok": 2, "position_embedding_type": "rope"},
    fixed=llama.FIXED,
    renamed={
        r"moe\.input_linear\.weight$": "moe.experts.gate_up_proj",
        r"moe\.output_linear\.weight$": "moe.experts.down_proj",
        r"moe\.router\.layer\.": "moe.router.",
        r"mlp\.input_linear\.": "mlp.gate_up_proj.",
        r"mlp\.output_linear\.": "mlp.down_proj.",
    },
    unquantized=(f".{_ROUTER}.weight",),
    gguf={"granitemoe": replace(granite.GGUF, layer_names=LAYER_NAMES, config=gguf_config)},
)
