"""Mistral (Jiang et al., 2023): Llama, perhaps with a sliding window."""

from forerun.models.decoder import Decoder, Layer
from forerun.models.source import Source
from forerun.plan.ops import Plan, Tensor


def mistral(source: Source) -> Plan:
    source.assume(sliding_window=4096, num_key_value_heads=8)
    source.require(hidden_act="silu", partial_rotary_factor=1)
    windows = source.windows(lambda number: source.config["sliding_window"] is not None)

    def block(x: Tensor, layer: Layer) -> Tensor:
        h = layer.attention(layer.qkv(layer.norm(x, "input_layernorm")), windows[layer.number])
        return layer.swiglu(layer.output(h, "self_attn.o_proj", residual=x))

    return Decoder(source).record(block)
