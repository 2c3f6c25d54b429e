"""Qwen3-MoE (Yang et al., 2025): Qwen3 whose MLPs are mixtures of experts."""

from forerun.load.derived import row_range
from forerun.models.decoder import Decoder, Layer
from forerun.models.qwen2 import qwen_windows
from forerun.models.qwen3 import attend
from forerun.models.reader import CheckpointReader
from forerun.plan.ops import Plan, Tensor
from forerun.plan.weights import Weight


def qwen3_moe(reader: CheckpointReader) -> Plan:
    reader.assume(num_experts=reader.config.get("num_local_experts"))
    reader.require(hidden_act="silu", attention_bias=False, partial_rotary_factor=1)
    count, active = reader.count("num_experts"), reader.count("num_experts_per_tok")
    if active > count:
        raise reader.refusal(f"its num_experts_per_tok is {active}, but it has only {count} experts")
    dense, step = reader.counts("mlp_only_layers"), reader.count("decoder_sparse_step", 1)
    renormalized, windows = bool(reader.config.get("norm_topk_prob")), qwen_windows(reader, 0)
    model = Decoder(reader)

    def block(x: Tensor, layer: Layer) -> Tensor:
        x = attend(x, layer, windows[layer.number])
        if layer.number in dense or (layer.number + 1) % step:
            return layer.swiglu(x)
        h = layer.norm(x, "post_attention_layernorm")
        scores = layer.linear(h, "mlp.gate", count)
        return model.f.experts(h, scores, _experts(layer, count), active, renormalized, residual=x)

    return model.record(block)


def _experts(layer: Layer, count: int) -> list[tuple[Weight, Weight, Weight]]:
    """They come one by one, stacked (as in GGUF), or stacked with each gate above its up."""
    reader, width = layer.model.reader, layer.model.width
    inner = reader.count("moe_intermediate_size")

    def each(name: str, rows: int, columns: int) -> list[Weight]:
        if not reader.has(f"{layer.prefix}mlp.experts.{name}"):
            return [layer.weight(f"mlp.experts.{i}.{name}.weight", rows, columns) for i in range(count)]
        stack = layer.weight(f"mlp.experts.{name}", count * rows, columns)
        return [row_range(stack, i * rows, rows) for i in range(count)]

    if reader.has(f"{layer.prefix}mlp.experts.gate_up_proj"):
        both = each("gate_up_proj", 2 * inner, width)
        gates, ups = ([row_range(weight, first, inner) for weight in both] for first in (0, inner))
    else:
        gates, ups = each("gate_proj", inner, width), each("up_proj", inner, width)
    return list(zip(gates, ups, each("down_proj", width, inner), strict=True))
