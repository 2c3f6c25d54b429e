"""BitNet b1.58 (Ma et al., 2025): Llama with ternary weights, ReLU², and a norm before each output.

Activations get one 8-bit scale for each block of inputs, where transformers has one for each token, so logits
differ slightly.
"""

from dataclasses import replace
from typing import Any

from forerun.load.gguf_config import GgufKeys, decoder_config
from forerun.load.gguf_mapping import GgufMapping, weight_names
from forerun.load.gguf_vocabulary import LLAMA3_BOS
from forerun.models import llama
from forerun.models.architecture import Architecture
from forerun.models.decoder import Decoder, Layer
from forerun.models.reader import CheckpointReader
from forerun.plan.ops import Activation, Plan, Tensor


def _plan(reader: CheckpointReader) -> Plan:
    function = Activation.SILU if reader.config.get("hidden_act") == "silu" else Activation.RELU2
    reader.require(hidden_act=function.value)

    def block(x: Tensor, layer: Layer) -> Tensor:
        h = layer.attention(layer.qkv(layer.norm(x, "input_layernorm")))
        x = layer.output(layer.norm(h, "self_attn.attn_sub_norm"), "self_attn.o_proj", residual=x)

        h = layer.gated(layer.norm(x, "post_attention_layernorm"), function)
        return layer.output(layer.norm(h, "mlp.ffn_sub_norm"), "mlp.down_proj", residual=x)

    return Decoder(reader).record(block)


def _gguf_config(keys: GgufKeys) -> dict[str, Any]:
    """One name covers Microsoft's model, with Llama 3's vocabulary, and reproductions that use SiLU."""
    official = LLAMA3_BOS in keys.metadata.list_of("tokenizer.ggml.tokens", str)
    function = keys.raw("hidden_activation") or ("relu2" if official else "silu")
    return decoder_config(keys) | {"hidden_act": function}


_NORMS = weight_names(attn_sub_norm="self_attn.attn_sub_norm", ffn_sub_norm="mlp.ffn_sub_norm")
_GGUF = GgufMapping(layer_names=llama.LAYER_NAMES | _NORMS)

ARCHITECTURE = Architecture(
    model_type="bitnet",
    plan=_plan,
    defaults={"rope_theta": 500000.0, "rms_norm_eps": 1e-5, "num_key_value_heads": 5},
    fixed={"attention_bias": False, "partial_rotary_factor": 1},
    gguf={"bitnet-b1.58": _GGUF, "bitnet-25": _GGUF, "bitnet": replace(_GGUF, config=_gguf_config)},
)
