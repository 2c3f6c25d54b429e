"""Qwen3.5's and 3.6's mixtures of experts: Qwen3.5, with routed experts and a gated shared one for an MLP."""

from dataclasses import replace
from functools import partial
from typing import Any

from forerun.load.gguf_config import GgufKeys
from forerun.models import qwen3_5
from forerun.models.architecture import PublishedHead
from forerun.models.decoder import Layer
from forerun.models.experts import expert_counts, expert_names, experts_config, read_experts, shared_names
from forerun.plan.ops import Activation, Tensor


def _mixture(layer: Layer, x: Tensor) -> Tensor:
    return mixture(layer.norm(x, "post_attention_layernorm"), layer, x)


def mixture(h: Tensor, layer: Layer, residual: Tensor | None, renormalized: bool = True) -> Tensor:
    reader, f = layer.model.reader, layer.model.f
    count, active = expert_counts(reader)
    gate = layer.flat("mlp.shared_expert_gate.weight", 1, h.width)
    scores, gate_score = layer.linear(h, "mlp.gate", count), f.matmul(h, replace(gate, shape=(1, h.width)))
    shared = layer.mlp(h, "mlp.shared_expert", reader.count("shared_expert_intermediate_size"))
    x = f.elementwise(gate_score, Activation.SIGMOID, times=shared, plus=residual)
    experts = read_experts(layer, "mlp.experts", count, reader.count("moe_intermediate_size"))
    return f.add(x, f.experts(h, f.route(scores, active, renormalized), *experts))


def gguf_config(keys: GgufKeys) -> dict[str, Any]:
    config = qwen3_5.gguf_config(keys) | experts_config(keys)
    shared = keys.size("expert_shared_feed_forward_length", config["intermediate_size"])
    return config | {"shared_expert_intermediate_size": shared}


LAYER_NAMES = {
    **qwen3_5.GGUF.layer_names,
    **expert_names("mlp.gate", "mlp.experts"),
    **shared_names("mlp.shared_expert"),
    "ffn_gate_inp_shexp.weight": "mlp.shared_expert_gate.weight",
}

ARCHITECTURE = replace(
    qwen3_5.ARCHITECTURE,
    model_type="qwen3_5_moe_text",
    plan=partial(qwen3_5.plan, mlp=_mixture),
    unquantized=(*qwen3_5.ARCHITECTURE.unquantized, ".mlp.gate.weight", ".shared_expert_gate.weight"),
    gguf={"qwen35moe": replace(qwen3_5.GGUF, layer_names=LAYER_NAMES, config=gguf_config)},
    head=partial(qwen3_5.mtp_head, mlp=_mixture),
    heads=(
        PublishedHead("RedHatAI/Qwen3.6-35B-A3B-speculator.dspark", "Qwen/Qwen3.6-35B-A3B"),
        PublishedHead("z-lab/Qwen3.6-35B-A3B-DFlash", "Qwen/Qwen3.6-35B-A3B"),
        PublishedHead("z-lab/Qwen3.5-35B-A3B-DFlash", "Qwen/Qwen3.5-35B-A3B"),
        PublishedHead("z-lab/Qwen3.5-122B-A10B-DFlash", "Qwen/Qwen3.5-122B-A10B"),
    ),
)
