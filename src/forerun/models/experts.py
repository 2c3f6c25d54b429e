"""The settings and tensors of a mixture of experts, in each way that checkpoints hold them."""

from typing import Any

import numpy as np

from forerun.load.derived import row_range, vector
from forerun.load.gguf_config import GgufKeys
from forerun.load.gguf_mapping import weight_names
from forerun.models.decoder import Layer
from forerun.models.reader import CheckpointReader
from forerun.plan.ops import Tensor
from forerun.plan.weights import Weight

Stack = tuple[Weight, ...]  # one matrix of every expert


def expert_counts(
    reader: CheckpointReader, key: str = "num_experts", active_key: str = "num_experts_per_tok"
) -> tuple[int, int]:
    """How many experts a layer has, and how many of them a token takes."""
    count = reader.count(key, reader.config.get("num_local_experts"))
    active = reader.count(active_key)
    if active > count:
        raise reader.refusal(f"its {active_key} is {active}, but it has only {count} experts")
    return count, active


def biased_routes(layer: Layer, scores: Tensor, active: int, bias: str | None) -> Tensor:
    """DeepSeek V3's routing: a sigmoid, a bias that only picks, and perhaps groups of experts."""
    reader, count = layer.model.reader, scores.width
    groups, kept = reader.count("n_group", 1), reader.count("topk_group", 1)
    if kept >= groups:
        groups = kept = 1
    elif count % groups or count < 2 * groups or kept * (count // groups) < active:
        raise reader.refusal(f"its n_group of {groups} and topk_group of {kept} do not suit {count} experts")
    renormalized, picks = bool(reader.config.get("norm_topk_prob")), bias and layer.weight(bias, count)
    factors = routed_scaling(layer, count)
    return layer.model.f.route(scores, active, renormalized, factors, True, picks or None, groups, kept)


def routed_scaling(layer: Layer, count: int) -> Weight | None:
    factor = layer.model.reader.number("routed_scaling_factor", 1)
    return None if factor == 1 else vector("routed_scaling_factor", count, lambda: np.full(count, factor))


def read_experts(layer: Layer, module: str, count: int, inner: int) -> tuple[Stack, Stack, Stack]:
    """The experts' gate, up and down matrices. Each gate may lie above its up, in one matrix."""
    own, width = layer.within(module), layer.model.width
    if own.has("gate_up_proj"):
        both = read_stack(own, "gate_up_proj", count, 2 * inner, width)
        gates, ups = (tuple(row_range(weight, first, inner) for weight in both) for first in (0, inner))
    else:
        gates, ups = (read_stack(own, name, count, inner, width) for name in ("gate_proj", "up_proj"))
    return gates, ups, read_stack(own, "down_proj", count, width, inner)


def read_stack(experts: Layer, name: str, count: int, rows: int, columns: int) -> Stack:
    """They come one by one, or stacked, as in GGUF."""
    if not experts.has(name):
        return tuple(experts.weight(f"{i}.{name}.weight", rows, columns) for i in range(count))
    stack = experts.weight(name, count * rows, columns)
    return tuple(row_range(stack, i * rows, rows) for i in range(count))


def expert_names(router: str, module: str) -> dict[str, str]:
    """From GGUF's names for a layer's router and experts to a family's."""
    stacks = {f"ffn_{x}_exps.weight": f"{module}.{x}_proj" for x in ("gate", "up", "gate_up", "down")}
    return stacks | {"ffn_gate_inp.weight": f"{router}.weight"}


def shared_names(module: str) -> dict[str, str]:
    """The same for the expert that every token takes."""
    return weight_names(**{f"ffn_{x}_shexp": f"{module}.{x}_proj" for x in ("gate", "up", "down")})


def experts_config(keys: GgufKeys) -> dict[str, Any]:
    stored = keys.rows_of("ffn_up_exps") or keys.rows_of("ffn_gate_up_exps") // 2
    inner = keys.size("expert_feed_forward_length", stored or None)
    return {"num_experts_per_tok": keys.size("expert_used_count"), "moe_intermediate_size": inner}


def routing_config(keys: GgufKeys) -> dict[str, Any]:
    """For `biased_routes`. To llama.cpp, a scale of 0 is none."""
    groups = keys.count("expert_group_count") or 1
    return experts_config(keys) | {
        "norm_topk_prob": bool(keys.raw("expert_weights_norm")),
        "routed_scaling_factor": keys.number("expert_weights_scale") or 1,
        "n_group": groups,
        "topk_group": keys.count("expert_group_used_count") or groups,
    }
