"""Qwen2 and Qwen2.5 (Yang et al., 2024): Llama with biases on q, k and v."""

from forerun.models.decoder import Decoder, Layer
from forerun.models.reader import CheckpointReader
from forerun.plan.ops import Plan, Tensor


def qwen2(reader: CheckpointReader) -> Plan:
    reader.require(hidden_act="silu", partial_rotary_factor=1)
    windows = qwen_windows(reader, reader.count("max_window_layers", 28, least=0))

    def block(x: Tensor, layer: Layer) -> Tensor:
        h = layer.attention(layer.qkv(layer.norm(x, "input_layernorm"), bias=True), windows[layer.number])
        return layer.swiglu(layer.output(h, "self_attn.o_proj", residual=x))

    return Decoder(reader).record(block)


def qwen_windows(reader: CheckpointReader, first: int) -> list[int | None]:
    """Published configs state a window, and then turn it off."""
    reader.assume(sliding_window=4096)
    used = bool(reader.config.get("use_sliding_window")) and reader.config["sliding_window"] is not None
    return reader.windows(lambda number: used and number >= first)
