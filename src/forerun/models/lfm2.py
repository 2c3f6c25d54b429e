"""LFM2 (Liquid AI, 2025): gated short convolutions, with attention in a few layers."""

from collections.abc import Callable
from typing import Any

from forerun.load.gguf_config import GgufKeys, decoder_config
from forerun.load.gguf_mapping import GgufMapping, weight_names
from forerun.load.gguf_vocabulary import PRE_TOKENIZERS
from forerun.models import qwen3
from forerun.models.architecture import Architecture
from forerun.models.decoder import Decoder, Layer
from forerun.models.reader import CheckpointReader
from forerun.plan.ops import Plan, Tensor
from forerun.plan.shapes import StateGroup


def plan(reader: CheckpointReader, mlp: Callable[[Layer, Tensor], Tensor]) -> Plan:
    """`mlp` has its norm and its residual."""
    config = reader.config
    config["tie_word_embeddings"] = config.get("tie_embedding", config["tie_word_embeddings"])
    attending = (
        range(reader.layers) if config.get("full_attn_idxs") is None else reader.counts("full_attn_idxs")
    )
    convolves = reader.recurrent_layers("conv", lambda number: number not in attending)

    def block(x: Tensor, layer: Layer) -> Tensor:
        return mlp(layer, _convolve(x, layer) if convolves[layer.number] else qwen3.attend(x, layer, None))

    return Decoder(reader, eps="norm_eps").record(block)


def _dense_plan(reader: CheckpointReader) -> Plan:
    inner = reader.count("block_ff_dim", reader.config.get("intermediate_size"))
    if reader.config["block_auto_adjust_ff_dim"]:
        inner = int(2 * inner / 3)
        if reader.config["block_ffn_dim_multiplier"] is not None:
            multiple = reader.count("block_multiple_of")
            inner = -(-int(reader.number("block_ffn_dim_multiplier") * inner) // multiple) * multiple
    return plan(reader.altered(intermediate_size=inner), Layer.swiglu)


def _convolve(x: Tensor, layer: Layer) -> Tensor:
    f, h, conv = layer.model.f, layer.norm(x, "input_layernorm"), layer.within("conv")
    taps = layer.model.reader.count("conv_L_cache", 3, least=2, most=8)
    state = StateGroup(1, 1, x.width // 32, 0, 32, taps)
    before, after, values = (f.matmul(h, weight) for weight in conv.cut("in_proj", [x.width] * 3, x.width))
    kernel = conv.flat("conv.weight", x.width, taps)
    h = f.short_convolution(f.recurrent_layer(state), f.elementwise(values, times=before), kernel)
    return conv.output(f.elementwise(h, times=after), "out_proj", residual=x)


def gguf_config(keys: GgufKeys) -> dict[str, Any]:
    config = decoder_config(keys)
    return config | {
        # Ollama's first files state it as it was before block_auto_adjust_ff_dim.
        "intermediate_size": keys.rows_of("ffn_gate") or config["intermediate_size"],
        "layer_types": ["full_attention" if x else "conv" for x in keys.by_layer("attention.head_count_kv")],
        "conv_L_cache": keys.size("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
        "sliding_window": keys.count("attention.sliding_window"),
    }


_CONVOLUTION = {f"shortconv.{name}": f"conv.{name}" for name in ("conv", "in_proj", "out_proj")}
GGUF = GgufMapping(
    layer_names=qwen3.LAYER_NAMES | weight_names(**_CONVOLUTION),
    outer_names=weight_names(token_embd_norm="model.norm"),
    config=gguf_config,
    pre_tokenizers={"default": PRE_TOKENIZERS["lfm2"]},
)

ARCHITECTURE = Architecture(
    model_type="lfm2",
    plan=_dense_plan,
    defaults={
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "max_position_embeddings": 128000,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
    },
    fixed={"conv_bias": False, "partial_rotary_factor": 1, "sliding_window": 0},
    renamed={  # to Qwen3's
        r"\.embedding_norm\.": ".norm.",
        r"\.operator_norm\.": ".input_layernorm.",
        r"\.ffn_norm\.": ".post_attention_layernorm.",
        r"\.([qk])_layernorm\.": r".\1_norm.",
        r"\.self_attn\.out_proj\.": ".self_attn.o_proj.",
        r"\.feed_forward\.": ".mlp.",
        r"\.w1\.": ".gate_proj.",
        r"\.w3\.": ".up_proj.",
        r"\.w2\.": ".down_proj.",
    },
    gguf={"lfm2": GGUF},
)
