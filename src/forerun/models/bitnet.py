"""BitNet b1.58 (Ma et al., 2025): Llama with ternary weights, ReLU², and a norm before each output."""

from forerun.models.decoder import Decoder, Layer
from forerun.models.reader import CheckpointReader
from forerun.plan.ops import Activation, Plan, Tensor


def bitnet(reader: CheckpointReader) -> Plan:
    reader.assume(rope_theta=500000.0, rms_norm_eps=1e-5, num_key_value_heads=5)
    reader.require(attention_bias=False, partial_rotary_factor=1)
    function = Activation.SILU if reader.config.get("hidden_act") == "silu" else Activation.RELU2
    reader.require(hidden_act=function.value)

    def block(x: Tensor, layer: Layer) -> Tensor:
        h = layer.attention(layer.qkv(layer.norm(x, "input_layernorm")))
        x = layer.output(layer.norm(h, "self_attn.attn_sub_norm"), "self_attn.o_proj", residual=x)

        h = layer.gated(layer.norm(x, "post_attention_layernorm"), function)
        return layer.output(layer.norm(h, "mlp.ffn_sub_norm"), "mlp.down_proj", residual=x)

    return Decoder(reader).record(block)
