"""Qwen3-VL's mixtures of experts: Qwen3-VL with Qwen3-MoE's blocks."""

from dataclasses import replace
from typing import Any

from forerun.load.derived import rearranged, row_range
from forerun.load.gguf_config import GgufKeys
from forerun.models import qwen3_moe, qwen3_vl
from forerun.models.decoder import Layer
from forerun.models.experts import Stack, experts_config, read_experts
from forerun.models.reader import CheckpointReader
from forerun.plan.ops import Plan


def _plan(reader: CheckpointReader) -> Plan:
    return qwen3_vl.plan(reader, qwen3_moe.mixture_block(reader.altered(norm_topk_prob=True), _experts))


def _experts(layer: Layer, module: str, count: int, inner: int) -> tuple[Stack, Stack, Stack]:
    """The published files hold each matrix transposed, and transformers may save it either way."""
    own, reader, width = layer.within(module), layer.model.reader, layer.model.width
    shapes = [reader.shape(own.prefix + name) for name in ("gate_up_proj", "down_proj")]
    if shapes != [(count * width, 2 * inner), (count * inner, width)]:
        return read_experts(layer, module, count, inner)

    def transposed(name: str, inputs: int, outputs: int, picked: slice = slice(None)) -> Stack:
        stack, shape = own.weight(name, count * inputs, outputs), (len(range(outputs)[picked]), inputs)
        each = (row_range(stack, i * inputs, inputs) for i in range(count))
        return tuple(rearranged(x, shape, lambda entries: entries[:, picked].T) for x in each)

    reader.whole_groups("moe_intermediate_size")
    gates, ups = (transposed("gate_up_proj", width, 2 * inner, slice(at, at + inner)) for at in (0, inner))
    return gates, ups, transposed("down_proj", inner, width)


def _gguf_config(keys: GgufKeys) -> dict[str, Any]:
    return qwen3_vl.gguf_config(keys) | experts_config(keys)


ARCHITECTURE = replace(
    qwen3_vl.ARCHITECTURE,
    model_type="qwen3_vl_moe_text",
    plan=_plan,
    defaults={"rope_theta": 500000.0, "max_position_embeddings": 128000},
    unquantized=qwen3_moe.ARCHITECTURE.unquantized,
    gguf={"qwen3vlmoe": replace(qwen3_moe.ARCHITECTURE.gguf["qwen3moe"], config=_gguf_config)},
    drafts=(),
)
