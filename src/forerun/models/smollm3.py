"""SmolLM3 (Bakouch et al., 2025): Llama in which every fourth layer has no rope."""

from forerun.models import llama
from forerun.models.architecture import Architecture
from forerun.models.decoder import Decoder, Layer
from forerun.models.reader import CheckpointReader
from forerun.plan.ops import Plan, Tensor


def _plan(reader: CheckpointReader) -> Plan:
    # Despite the key's name, a 1 stands for a layer that has rope. A GGUF file states neither key.
    period = reader.count("no_rope_layer_interval", 4)
    turns = reader.counts("no_rope_layers") or [(number + 1) % period for number in range(reader.layers)]
    if len(turns) < reader.layers:
        raise reader.refusal(f"its config's no_rope_layers must list {reader.layers} layers")
    slides = bool(reader.config.get("use_sliding_window")) and reader.config.get("sliding_window") is not None
    windows = reader.windows(lambda number: slides and not turns[number])

    def block(x: Tensor, layer: Layer) -> Tensor:
        return llama.block(x, layer, windows[layer.number], rope=bool(turns[layer.number]))

    return Decoder(reader).record(block)


ARCHITECTURE = Architecture(
    model_type="smollm3",
    plan=_plan,
    defaults={
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "max_position_embeddings": 32768,
    },
    fixed=llama.FIXED | {"mlp_bias": False},
    gguf={"smollm3": llama.GGUF},
)
