"""Nemotron-H and Nemotron 3 (NVIDIA, 2025): each layer is one of Mamba-2, attention, an MLP or experts."""

from typing import Any

from forerun.load.gguf_config import GgufKeys, decoder_config
from forerun.load.gguf_mapping import GgufMapping, weight_names
from forerun.load.gguf_vocabulary import PRE_TOKENIZERS
from forerun.models import llama, mtp
from forerun.models.architecture import Architecture
from forerun.models.decoder import Decoder, Layer
from forerun.models.experts import (
    biased_routes,
    expert_counts,
    expert_names,
    read_stack,
    routing_config,
    shared_names,
)
from forerun.models.head import Head
from forerun.models.mamba2 import MambaKeys, mamba2, mamba_names
from forerun.models.reader import CheckpointReader
from forerun.plan.ops import Activation, Plan, Tensor

_MAMBA = MambaKeys("n_groups", "mamba_num_heads", "ssm_state_size", "mamba_head_dim", "conv_kernel")
_KINDS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}
_OLDER_KEYS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "attention_head_dim": "head_dim",
}


def _plan(reader: CheckpointReader) -> Plan:
    kinds, model = _kinds(reader), _decoder(reader)

    def block(x: Tensor, layer: Layer) -> Tensor:
        h, mixer = layer.norm(x, "norm"), layer.within("mixer")
        match kinds[layer.number]:
            case "linear_attention":
                return mamba2(h, mixer, _MAMBA.state(reader), residual=x)
            case "full_attention":
                return _attention(layer, h, residual=x)
            case "mlp":
                return _mlp(mixer, h, reader.count("intermediate_size"), residual=x)
        return _mixture(mixer, h, residual=x)

    return model.record(block)


def _head(reader: CheckpointReader) -> Head:
    """Two layers, attention and then experts, which a GGUF file holds as one.

    Its last norm is an RMSNorm, as in vLLM. llama.cpp takes a LayerNorm there.
    """
    reader.require(mtp_hybrid_override_pattern="*E")

    def block(x: Tensor, layer: Layer) -> Tensor:
        x = _attention(layer, layer.norm(x, "norm"), residual=x)
        if reader.format == "gguf":
            return _mixture(layer.within("mixer"), layer.norm(x, "post_attention_layernorm"), residual=x)
        second = Layer(layer.model, "mtp.layers.1.")
        return _mixture(second.within("mixer"), second.norm(x, "norm"), residual=x)

    return mtp.mtp_head(_decoder(reader), block)


def _decoder(reader: CheckpointReader) -> Decoder:
    reader.config |= {new: reader.config[old] for old, new in _OLDER_KEYS.items() if reader.config.get(old)}
    return Decoder(reader, eps="layer_norm_epsilon")


def _kinds(reader: CheckpointReader) -> list[str]:
    config, pattern = reader.config, reader.config.get("hybrid_override_pattern")
    if config.get("layers_block_type") is None and isinstance(pattern, str):
        config["layers_block_type"] = [_KINDS.get(letter, letter) for letter in pattern]
    kinds = reader.kinds("layers_block_type", *_KINDS.values())
    if "full_attention" not in kinds:
        raise reader.refusal("its layers_block_type has no full_attention, which forerun needs")
    return kinds


def _attention(layer: Layer, h: Tensor, residual: Tensor) -> Tensor:
    return layer.output(layer.attention(layer.qkv(h), rope=False), "self_attn.o_proj", residual)


def _mlp(module: Layer, x: Tensor, inner: int, residual: Tensor) -> Tensor:
    h = module.model.f.elementwise(module.linear(x, "up_proj", inner), Activation.RELU2)
    return module.output(h, "down_proj", residual)


def _mixture(mixer: Layer, x: Tensor, residual: Tensor) -> Tensor:
    """The routed experts may work in a narrower, latent space."""
    reader, f, experts = mixer.model.reader, mixer.model.f, mixer.within("experts")
    (count, active), inner = expert_counts(reader, "n_routed_experts"), reader.count("moe_intermediate_size")
    routes = biased_routes(mixer, mixer.linear(x, "gate", count), active, "gate.e_score_correction_bias")
    out = _mlp(
        mixer.within("shared_experts"), x, reader.count("moe_shared_expert_intermediate_size"), residual
    )

    latent = reader.count("moe_latent_size", 0, least=0)
    h = mixer.linear(x, "fc1_latent_proj", latent) if latent else x
    ups = read_stack(experts, "up_proj", count, inner, h.width)
    h = f.experts(
        h, routes, (), ups, read_stack(experts, "down_proj", count, h.width, inner), Activation.RELU2
    )
    return mixer.output(h, "fc2_latent_proj", out) if latent else f.add(out, h)


def _gguf_config(keys: GgufKeys) -> dict[str, Any]:
    config = decoder_config(keys) | _MAMBA.gguf_config(keys)
    mlp = "E" if "num_local_experts" in config else "-"
    sizes = zip(keys.by_layer("attention.head_count_kv"), keys.by_layer("feed_forward_length"), strict=True)
    pattern = "".join(mlp if inner else "*" if heads else "M" for heads, inner in sizes)
    config["hybrid_override_pattern"] = pattern[: config["num_hidden_layers"]]
    if mlp == "E":
        latent = keys.count("moe_latent_size") or keys.rows_of("ffn_latent_in")
        config |= routing_config(keys) | {"moe_latent_size": latent}
        config["moe_shared_expert_intermediate_size"] = keys.size("expert_shared_feed_forward_length")
    return config


_LAYER_NAMES = {
    **llama.LAYER_NAMES,
    **mamba_names("mixer"),
    **expert_names("mixer.gate", "mixer.experts"),
    **shared_names("mixer.shared_experts"),
    **weight_names(attn_norm="norm", ffn_up="mixer.up_proj", ffn_down="mixer.down_proj"),
    **weight_names(ffn_latent_down="mixer.fc1_latent_proj", ffn_latent_up="mixer.fc2_latent_proj"),
    **weight_names(ffn_latent_in="mixer.fc1_latent_proj", ffn_latent_out="mixer.fc2_latent_proj"),  # Ollama's
    **weight_names(post_attention_norm="post_attention_layernorm"),  # the head's
    "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
}
# With no rope, it does not matter that the converter moves the rows of q and k alike.
_GGUF = GgufMapping(
    layer_names=_LAYER_NAMES,
    head_names=mtp.GGUF_NAMES,
    config=_gguf_config,
    pre_tokenizers={"default": PRE_TOKENIZERS["pixtral"]},
)

ARCHITECTURE = Architecture(
    model_type="nemotron_h",
    plan=_plan,
    defaults={
        "head_dim": 128,
        "layer_norm_epsilon": 1e-5,
        "n_groups": 8,
        "conv_kernel": 4,
        "ssm_state_size": 128,
        "norm_topk_prob": True,
        "max_position_embeddings": 4096,
    },
    fixed={
        "mlp_hidden_act": "relu2",
        "mamba_hidden_act": "silu",
        "use_conv_bias": True,
        **dict.fromkeys(("attention_bias", "mlp_bias", "mamba_proj_bias", "use_bias"), False),
    },
    renamed={
        r"^backbone\.": "model.",
        r"^model\.embeddings?\.": "model.embed_tokens.",
        r"^model\.norm_f\.": "model.norm.",
        r"\.mixer\.(?=[qkvo]_proj\.)": ".self_attn.",
        r"^mtp\.layers\.1\.final_layernorm\.": "mtp.norm.",
        **mtp.RENAMED,
    },
    unquantized=(".mixer.gate.weight",),
    gguf=dict.fromkeys(("nemotron_h", "nemotron_h_moe", "nemotron_h_omni"), _GGUF),  # the last is Ollama's
    head=_head,
)
