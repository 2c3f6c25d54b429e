"""Llama (Touvron et al., 2023), and the models that share its shape, such as SmolLM2."""

from forerun.models.decoder import Decoder, Layer
from forerun.models.reader import CheckpointReader
from forerun.plan.ops import Plan, Tensor


def llama(reader: CheckpointReader) -> Plan:
    reader.require(hidden_act="silu", attention_bias=False, mlp_bias=False, partial_rotary_factor=1)
    reader.require(num_local_experts=0)  # GGUF files of Mixtral call themselves llama

    def block(x: Tensor, layer: Layer) -> Tensor:
        h = layer.attention(layer.qkv(layer.norm(x, "input_layernorm")))
        return layer.swiglu(layer.output(h, "self_attn.o_proj", residual=x))

    return Decoder(reader).record(block)
