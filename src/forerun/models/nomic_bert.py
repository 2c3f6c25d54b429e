"""nomic-bert (Nussbaum et al., 2024): BERT with rotary positions, SwiGLU and no biases in its matrices."""

from dataclasses import replace
from typing import Any

from forerun.load.gguf_config import GgufKeys
from forerun.models import bert
from forerun.models.decoder import Layer
from forerun.models.encoding import EncoderBody
from forerun.models.reader import CheckpointReader
from forerun.plan.ops import Tensor

# The keys of the publisher's own code, and transformers' for them.
_OWN_KEYS = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_inner": "intermediate_size",
    "n_positions": "max_position_embeddings",
    "layer_norm_epsilon": "layer_norm_eps",
    "rotary_emb_base": "rope_theta",
}


def _encoder(reader: CheckpointReader) -> EncoderBody:
    config = reader.config
    reader = reader.altered(**{ours: config[own] for own, ours in _OWN_KEYS.items() if config.get(own)})
    reach = reader.count("max_position_embeddings")
    if config.get("rotary_scaling_factor"):  # past this length, its rope would change with the text's
        reach = min(reach, reader.count("max_trained_positions", 2048))
    return bert.stack(reader, _block, reach)


def _block(x: Tensor, layer: Layer) -> Tensor:
    x = layer.output(layer.attention(layer.qkv(x)), "self_attn.o_proj", residual=x)
    x = bert.layer_norm(x, layer, "post_attention_layernorm")
    return bert.layer_norm(layer.mlp(x, residual=x), layer, "post_mlp_layernorm")


def _gguf_config(keys: GgufKeys) -> dict[str, Any]:
    return bert.gguf_config(keys) | {"moe_every_n_layers": keys.count("moe_every_n_layers")}


ARCHITECTURE = replace(
    bert.ARCHITECTURE,
    model_type="nomic_bert",
    encoder=_encoder,
    defaults={
        "layer_norm_eps": 1e-12,
        "max_position_embeddings": 2048,
        "type_vocab_size": 2,
        "rope_theta": 1000.0,
    },
    fixed={
        "hidden_act": "silu",
        "activation_function": "swiglu",
        "causal": False,
        "prenorm": False,
        "parallel_block": False,
        "use_rms_norm": False,
        "moe_every_n_layers": 0,
        "rotary_emb_fraction": 1,
        "rotary_emb_interleaved": False,
        "rotary_emb_scale_base": 0,
    },
    renamed=bert.RENAMED
    | {
        r"^emb_ln\.": "model.embed_norm.",
        r"\.attn\.Wqkv": ".self_attn.qkv_proj",
        r"\.attn\.out_proj": ".self_attn.o_proj",
        r"\.fc11": ".up_proj",
        r"\.fc12": ".gate_proj",
        r"\.fc2": ".down_proj",
        r"\.norm1": ".post_attention_layernorm",
        r"\.norm2": ".post_mlp_layernorm",
    },
    gguf={"nomic-bert": replace(bert.GGUF, config=_gguf_config)},
)
