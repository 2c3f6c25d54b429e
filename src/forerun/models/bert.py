"""BERT (Devlin et al., 2019): every token sees the whole text, and a LayerNorm follows each sublayer."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from forerun.errors import ForerunError
from forerun.load.derived import row_range
from forerun.load.gguf_config import GgufKeys, decoder_config
from forerun.load.gguf_mapping import GgufMapping, bias_names, weight_names
from forerun.models.architecture import Architecture
from forerun.models.decoder import Decoder, Layer
from forerun.models.encoding import CLASSIFIER, GGUF_HEAD_NAMES, PLACES, POOLER, EncoderBody, EncoderRecorder
from forerun.models.reader import CheckpointReader
from forerun.plan.ops import Activation, Tensor

_POSITIONS, _TYPES = "model.embed_positions.weight", "model.embed_types.weight"
_TYPE_COUNT = "tokenizer.ggml.token_type_count"
_ACTIVATIONS = {
    "gelu": Activation.GELU_ERF,
    "gelu_new": Activation.GELU,
    "gelu_pytorch_tanh": Activation.GELU,
}


def encoder(reader: CheckpointReader, first_position: int = 0) -> EncoderBody:
    stated, inner = reader.config.get("hidden_act"), reader.count("intermediate_size")
    if (function := _ACTIVATIONS.get(str(stated))) is None:
        raise reader.refusal(f"forerun lacks hidden_act={stated!r:.40}; it runs {', '.join(_ACTIVATIONS)}")

    def block(x: Tensor, layer: Layer) -> Tensor:
        h = layer.attention(layer.qkv(x, bias=True), rope=False)
        x = layer_norm(layer.output(h, "self_attn.o_proj", x, bias=True), layer, "post_attention_layernorm")
        h = layer.model.f.elementwise(layer.linear(x, "mlp.up_proj", inner, bias=True), function)
        return layer_norm(layer.output(h, "mlp.down_proj", x, bias=True), layer, "post_mlp_layernorm")

    rows = reader.count("max_position_embeddings", least=first_position + 1)
    table = reader.weight(_POSITIONS, rows, reader.count("hidden_size"))
    return replace(
        stack(reader, block, rows - first_position),
        positions=row_range(table, first_position, rows - first_position),
    )


def stack(reader: CheckpointReader, block: Callable[[Tensor, Layer], Tensor], reach: int) -> EncoderBody:
    f = EncoderRecorder(bidirectional=True)
    model = Decoder(reader.altered(is_causal=None), eps="layer_norm_eps", f=f)
    x = f.add(f.embed(model.table()), f.input(PLACES, model.width))
    x = layer_norm(x, Layer(model, "model."), "embed_norm")
    for number in range(reader.layers):
        x = block(x, Layer(model, f"model.layers.{number}.", number))
    count = reader.count("type_vocab_size", 2)
    one = count == 1 and reader.format == "gguf"  # whose converter makes a vector of a table with one row
    types = (reader.flat if one else reader.weight)(_TYPES, count, model.width)
    return EncoderBody(plan=f.plan(x), reach=reach, scored="cls", types=types)


def layer_norm(x: Tensor, layer: Layer, name: str) -> Tensor:
    gain, bias = (layer.weight(f"{name}.{part}", x.width) for part in ("weight", "bias"))
    return layer.model.f.layer_norm(x, gain, layer.model.eps, bias)


def gguf_config(keys: GgufKeys) -> dict[str, Any]:
    if keys.raw("attention.causal"):
        raise ForerunError(f"{keys.metadata.path}: forerun lacks a BERT whose attention is causal")
    if keys.has("cls.output.weight") and not keys.has("cls.weight"):
        raise ForerunError(
            f"{keys.metadata.path} lacks the pooler's layer that its score was trained on, which llama.cpp's "
            "converter leaves out of a BERT; use the original checkpoint"
        )
    eps = keys.metadata.need(keys.full_name("attention.layer_norm_epsilon"), float)
    return decoder_config(keys, eps) | {"type_vocab_size": keys.metadata.get(_TYPE_COUNT, int)}


def _both(**names: str) -> dict[str, str]:
    return weight_names(**names) | bias_names(**names)


GGUF = GgufMapping(
    layer_names=_both(
        **{f"attn_{x}": f"self_attn.{x}_proj" for x in ("q", "k", "v", "qkv")},
        **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
        attn_output="self_attn.o_proj",
        attn_output_norm="post_attention_layernorm",
        layer_output_norm="post_mlp_layernorm",
    ),
    outer_names=GGUF_HEAD_NAMES
    | _both(token_embd_norm="model.embed_norm")
    | {"position_embd.weight": _POSITIONS, "token_types.weight": _TYPES},
    config=gguf_config,
    pooling="mean",
)
# To the names that the decoders' layers have.
RENAMED = {
    r"^(bert|roberta|nomic_bert)\.": "",
    r"^(cls\.|lm_head\.|embeddings\.(position|token_type)_ids$)": None,  # for pretraining, and constants
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^embeddings\.word_embeddings": "model.embed_tokens",
    r"^embeddings\.position_embeddings": "model.embed_positions",
    r"^embeddings\.token_type_embeddings": "model.embed_types",
    r"^embeddings\.LayerNorm": "model.embed_norm",
    r"^encoder\.layers?\.": "model.layers.",
    r"attention\.self\.(q|k|v)(uery|ey|alue)": r"self_attn.\1_proj",
    r"attention\.output\.dense": "self_attn.o_proj",
    r"attention\.output\.LayerNorm": "post_attention_layernorm",
    r"intermediate\.dense": "mlp.up_proj",
    r"output\.dense": "mlp.down_proj",
    r"output\.LayerNorm": "post_mlp_layernorm",
    r"^pooler\.dense": POOLER,
    r"^classifier(?=\.(weight|bias)$)": CLASSIFIER,
}

ARCHITECTURE = Architecture(
    model_type="bert",
    encoder=encoder,
    defaults={
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-12,
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
    },
    fixed={"position_embedding_type": "absolute", "is_decoder": False},
    renamed=RENAMED,
    unquantized=(_POSITIONS, _TYPES),
    gguf={"bert": GGUF},
)
