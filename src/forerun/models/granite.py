"""Granite (IBM, 2024): Llama with four constant scales."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from forerun.load.gguf_config import GgufKeys, decoder_config
from forerun.load.gguf_vocabulary import MISNAMED_DBRX, PRE_TOKENIZERS
from forerun.models import llama
from forerun.models.architecture import Architecture
from forerun.models.decoder import Decoder, Layer
from forerun.models.reader import CheckpointReader
from forerun.plan.ops import Plan, Tensor

Part = Callable[[Layer, Tensor], Tensor]  # of a block, between its norm and its residual


def attend(layer: Layer, x: Tensor) -> Tensor:
    reader = layer.model.reader
    rope, scale = reader.config["position_embedding_type"] == "rope", reader.number("attention_multiplier", 1)
    return layer.output(layer.attention(layer.qkv(x), rope=rope, scale=scale), "self_attn.o_proj")


def plan(reader: CheckpointReader, mixer: Part = attend, mlp: Part = Layer.mlp) -> Plan:
    embedding, residual = (reader.number(f"{name}_multiplier", 1) for name in ("embedding", "residual"))
    model = Decoder(reader)
    f = model.f

    def block(x: Tensor, layer: Layer) -> Tensor:
        x = f.add(x, mixer(layer, layer.norm(x, "input_layernorm")), residual)
        return f.add(x, mlp(layer, layer.norm(x, "post_attention_layernorm")), residual)

    # The head's input is far narrower than the logits, so the scale goes there.
    x = f.scale(model.stack(block, embedding), 1 / reader.number("logits_scaling", 1))
    return f.finish(f.matmul(x, model.head()))


def gguf_config(keys: GgufKeys) -> dict[str, Any]:
    """To llama.cpp, a scale of 0 is none."""
    config = decoder_config(keys)
    return config | {
        "attention_multiplier": keys.number("attention.scale") or config["head_dim"] ** -0.5,
        "embedding_multiplier": keys.number("embedding_scale") or 1,
        "residual_multiplier": keys.number("residual_scale") or 1,
        "logits_scaling": keys.number("logit_scale") or 1,
        "position_embedding_type": "nope" if keys.raw("rope.scaling.finetuned") is False else "rope",
    }


# Granite 3's files name Refact's pre-tokenizer, which splits digits off first. Granite's own does not.
_PRE_TOKENIZERS = {"refact": PRE_TOKENIZERS["gpt-2"]} | MISNAMED_DBRX
GGUF = replace(llama.GGUF, config=gguf_config, pre_tokenizers=_PRE_TOKENIZERS)

ARCHITECTURE = Architecture(
    model_type="granite",
    plan=plan,
    defaults={"position_embedding_type": "rope"},
    fixed=llama.FIXED | {"mlp_bias": False},
    gguf={"granite": GGUF},
)
