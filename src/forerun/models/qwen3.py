"""Qwen3 (Yang et al., 2025): Llama with a norm on each head of q and k."""

from forerun.models.decoder import Decoder, Layer
from forerun.models.qwen2 import qwen_windows
from forerun.models.reader import CheckpointReader
from forerun.plan.ops import Plan, Tensor


def qwen3(reader: CheckpointReader) -> Plan:
    reader.assume(head_dim=128)
    reader.require(hidden_act="silu", attention_bias=False, partial_rotary_factor=1)
    windows = qwen_windows(reader, reader.count("max_window_layers", 28, least=0))

    def block(x: Tensor, layer: Layer) -> Tensor:
        return layer.swiglu(attend(x, layer, windows[layer.number]))

    return Decoder(reader).record(block)


def attend(x: Tensor, layer: Layer, window: int | None) -> Tensor:
    q, k, v = layer.qkv(layer.norm(x, "input_layernorm"))
    return layer.output(layer.attention(layer.qk_norm(q, k, v), window), "self_attn.o_proj", residual=x)
