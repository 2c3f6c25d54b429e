"""Qwen3-VL's language model (Bai et al., 2025): Qwen3 with positions on three axes, and a deep stack.

The deep stack is rows from the middle of the tower, which are added to a picture's after the first layers.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from forerun.load.gguf_config import GgufKeys, decoder_config
from forerun.models import llama, qwen3
from forerun.models.architecture import Architecture
from forerun.models.decoder import Decoder, Layer
from forerun.models.reader import CheckpointReader
from forerun.models.rope import on_three_axes
from forerun.plan.ops import Plan, Tensor

STACKED = "deepstack_visual_indexes"  # the tower's layers that make the deep stack
USUALLY_STACKED = [8, 16, 24]


def _dense(x: Tensor, layer: Layer) -> Tensor:
    return layer.swiglu(qwen3.attend(x, layer, None))


def plan(reader: CheckpointReader, block: Callable[[Tensor, Layer], Tensor] = _dense) -> Plan:
    model, depth = Decoder(reader), stack_depth(reader)
    model.rope = on_three_axes(model.rope, reader, (24, 20, 20))

    def stacked(x: Tensor, layer: Layer) -> Tensor:
        x = block(x, layer)
        return model.f.stand_in(x, 1 + layer.number) if layer.number < depth else x

    return model.record(stacked)


def stack_depth(reader: CheckpointReader) -> int:
    """How many of the decoder's layers take rows from the deep stack."""
    tower = reader.config.get("vision_config")
    listed = (
        reader.counts(STACKED, tower) if isinstance(tower, dict) and STACKED in tower else USUALLY_STACKED
    )
    return min(reader.count("n_deepstack_layers", len(listed), least=0), reader.layers)


def with_sections(config: dict[str, Any], keys: GgufKeys) -> dict[str, Any]:
    rope = config["rope_parameters"] | {"mrope_section": keys.raw("rope.dimension_sections")}
    return config | {"rope_parameters": rope}


def gguf_config(keys: GgufKeys) -> dict[str, Any]:
    listed = keys.raw(f"vision.{STACKED}")  # in Ollama's files
    depth = len(listed) if type(listed) is list else keys.raw("n_deepstack_layers")
    return with_sections(decoder_config(keys), keys) | {"n_deepstack_layers": depth}


ARCHITECTURE = Architecture(
    model_type="qwen3_vl_text",
    plan=plan,
    defaults={"head_dim": 128, "rope_theta": 500000.0, "max_position_embeddings": 128000},
    fixed=llama.FIXED,
    gguf={"qwen3vl": replace(qwen3.GGUF, config=gguf_config)},
    drafts=qwen3.ARCHITECTURE.drafts,
)
