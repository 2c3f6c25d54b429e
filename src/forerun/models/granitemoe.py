"""Granite MoE (IBM, 2024): Llama with mixtures of experts, and four constant scales."""

from dataclasses import replace
from typing import Any

from forerun.load.gguf_config import GgufKeys, decoder_config
from forerun.load.gguf_vocabulary import PRE_TOKENIZERS
from forerun.models import llama
from forerun.models.architecture import Architecture
from forerun.models.decoder import Decoder, Layer
from forerun.models.experts import expert_counts, expert_names, read_experts
from forerun.models.reader import CheckpointReader
from forerun.plan.ops import Plan, Tensor

_ROUTER, _EXPERTS = "block_sparse_moe.router", "block_sparse_moe.experts"


def _plan(reader: CheckpointReader) -> Plan:
    (count, active), inner = expert_counts(reader), reader.count("intermediate_size")
    embedding, attention, residual = (
        reader.number(f"{name}_multiplier", 1) for name in ("embedding", "attention", "residual")
    )
    model = Decoder(reader)
    f = model.f

    def block(x: Tensor, layer: Layer) -> Tensor:
        h = layer.attention(layer.qkv(layer.norm(x, "input_layernorm")), scale=attention)
        x = f.add(x, layer.output(h, "self_attn.o_proj"), residual)

        h = layer.norm(x, "post_attention_layernorm")
        routes = f.route(layer.linear(h, _ROUTER, count), active, renormalized=True)
        return f.add(x, f.experts(h, routes, *read_experts(layer, _EXPERTS, count, inner)), residual)

    # The head's input is far narrower than the logits, so the scale goes there.
    x = f.scale(model.stack(block, embedding), 1 / reader.number("logits_scaling", 1))
    return f.finish(f.matmul(x, model.head()))


def _gguf_config(keys: GgufKeys) -> dict[str, Any]:
    """To llama.cpp, a scale of 0 is none."""
    config = decoder_config(keys)
    return config | {
        "num_experts_per_tok": keys.size("expert_used_count"),
        "attention_multiplier": keys.number("attention.scale") or config["head_dim"] ** -0.5,
        "embedding_multiplier": keys.number("embedding_scale") or 1,
        "residual_multiplier": keys.number("residual_scale") or 1,
        "logits_scaling": keys.number("logit_scale") or 1,
    }


_GGUF = replace(
    llama.GGUF,
    layer_names=llama.LAYER_NAMES | expert_names(_ROUTER, _EXPERTS),
    config=_gguf_config,
    # The files name Refact's, which splits digits off first. Granite's own tokenizer does not.
    pre_tokenizers={"refact": PRE_TOKENIZERS["gpt-2"]},
)

ARCHITECTURE = Architecture(
    model_type="granitemoe",
    plan=_plan,
    defaults={"num_local_experts": 8, "num_experts_per_tok": 2},
    fixed=llama.FIXED,
    renamed={
        r"moe\.input_linear\.weight$": "moe.experts.gate_up_proj",
        r"moe\.output_linear\.weight$": "moe.experts.down_proj",
        r"moe\.router\.layer\.": "moe.router.",
    },
    unquantized=(f".{_ROUTER}.weight",),
    gguf={"granitemoe": _GGUF},
)
