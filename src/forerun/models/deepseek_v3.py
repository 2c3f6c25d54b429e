"""DeepSeek V3 and R1 (DeepSeek-AI, 2024): latent attention, and routed experts beside shared ones.

Older GGUF files do not state the groups of experts. They get 4 of 8, as in training, where llama.cpp picks
among all.
"""

from typing import Any

from forerun.load.gguf_config import GgufKeys, decoder_config
from forerun.load.gguf_mapping import GgufMapping
from forerun.models import llama, mtp
from forerun.models.architecture import Architecture
from forerun.models.decoder import Decoder, Layer
from forerun.models.experts import (
    biased_routes,
    expert_counts,
    expert_names,
    read_experts,
    routed_scaling,
    routing_config,
    shared_names,
)
from forerun.models.head import Head
from forerun.models.mla import LATENT_NAMES, latent_attention, latent_config
from forerun.models.reader import MOST_PARTS, CheckpointReader
from forerun.plan.ops import Plan, Tensor

_GLM_VOCABULARY = 154880
_V3_SIZES = (129280, 256)  # its vocabulary and its experts


def _plan(reader: CheckpointReader) -> Plan:
    first = reader.count("first_k_dense_replace", least=0)
    dense = reader.layers_of("dense", lambda number: number < first, "mlp_layer_types", "sparse")
    predicting = reader.count("num_nextn_predict_layers", 1, least=0, most=MOST_PARTS)
    reader.skip(*(f"model.layers.{reader.layers + number}." for number in range(1, predicting)))

    def block(x: Tensor, layer: Layer) -> Tensor:
        x = latent_attention(layer.norm(x, "input_layernorm"), layer, residual=x)
        return layer.swiglu(x) if dense[layer.number] else _mixture(x, layer)

    return Decoder(reader, head_size="qk_rope_head_dim").record(block)


def _head(reader: CheckpointReader) -> Head:
    def block(x: Tensor, layer: Layer) -> Tensor:
        return _mixture(latent_attention(layer.norm(x, "input_layernorm"), layer, residual=x), layer)

    return mtp.mtp_head(Decoder(reader, head_size="qk_rope_head_dim"), block, copies=True)


def _mixture(x: Tensor, layer: Layer) -> Tensor:
    reader, f, h = layer.model.reader, layer.model.f, layer.norm(x, "post_attention_layernorm")
    (count, active), inner = expert_counts(reader, "n_routed_experts"), reader.count("moe_intermediate_size")
    scores = layer.linear(h, "mlp.gate", count)
    if reader.format == "gguf" and reader.config["scoring_func"] == "softmax":  # DeepSeek V2 Lite's
        reader.require(n_group=1)
        routes = f.route(scores, active, reader.config["norm_topk_prob"], routed_scaling(layer, count))
    else:
        reader.require(scoring_func="sigmoid", topk_method="noaux_tc")
        routes = biased_routes(layer, scores, active, "mlp.gate.e_score_correction_bias")
    if shared := reader.count("n_shared_experts", 0, least=0):
        x = layer.mlp(h, "mlp.shared_experts", shared * inner, residual=x)
    return f.add(x, f.experts(h, routes, *read_experts(layer, "mlp.experts", count, inner)))


def _gguf_config(keys: GgufKeys) -> dict[str, Any]:
    config = decoder_config(keys)
    # GLM-4.7-Flash's first files do not name their scoring function, and llama.cpp knows them by this.
    scoring = keys.count("expert_gating_func") or (2 if config["vocab_size"] == _GLM_VOCABULARY else 1)
    own = {
        "first_k_dense_replace": keys.count("leading_dense_block_count"),
        "n_shared_experts": keys.count("expert_shared_count"),
        "scoring_func": {1: "softmax", 2: "sigmoid"}.get(scoring, scoring),
    }
    routing = routing_config(keys) if "num_local_experts" in config else {}
    if (config["vocab_size"], keys.count("expert_count")) == _V3_SIZES and not keys.raw("expert_group_count"):
        routing |= {"n_group": 8, "topk_group": 4}  # as it was trained; its first files had no keys for that
    return config | latent_config(keys, config) | routing | own


_LAYER_NAMES = {
    **llama.LAYER_NAMES,
    **LATENT_NAMES,
    **expert_names("mlp.gate", "mlp.experts"),
    **shared_names("mlp.shared_experts"),
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
}
GGUF = GgufMapping(layer_names=_LAYER_NAMES, head_names=mtp.GGUF_NAMES, config=_gguf_config)

ARCHITECTURE = Architecture(
    model_type="deepseek_v3",
    plan=_plan,
    defaults={
        "first_k_dense_replace": 3,
        "q_lora_rank": 1536,
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "max_position_embeddings": 4096,
    },
    fixed=llama.FIXED | {"moe_layer_freq": 1},
    renamed={
        **mtp.RENAMED,
        r"^mtp\.layers\.0\.shared_head\.norm\.": "mtp.norm.",
        r"^mtp\.layers\.0\.shared_head\.head\.": "mtp.lm_head.",
        r"^mtp\.layers\.0\.embed_tokens\.": "mtp.embed_tokens.",
    },
    unquantized=(".mlp.gate.weight",),
    gguf={"deepseek2": GGUF},
    head=_head,
    head_is_next_layer=True,
)
