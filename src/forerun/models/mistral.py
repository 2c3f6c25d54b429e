"""Mistral (Jiang et al., 2023): Llama, perhaps with a sliding window."""

from forerun.models.architecture import Architecture
from forerun.models.decoder import Decoder, Layer
from forerun.models.reader import CheckpointReader
from forerun.plan.ops import Plan, Tensor


def _plan(reader: CheckpointReader) -> Plan:
    windows = reader.windows(lambda number: reader.config["sliding_window"] is not None)

    def block(x: Tensor, layer: Layer) -> Tensor:
        h = layer.attention(layer.qkv(layer.norm(x, "input_layernorm")), windows[layer.number])
        return layer.swiglu(layer.output(h, "self_attn.o_proj", residual=x))

    return Decoder(reader).record(block)


# Its GGUF files call themselves llama.
ARCHITECTURE = Architecture(
    model_type="mistral",
    plan=_plan,
    defaults={"sliding_window": 4096, "num_key_value_heads": 8},
    fixed={"hidden_act": "silu", "partial_rotary_factor": 1},
)
