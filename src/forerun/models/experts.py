"""The settings and tensors of a mixture of experts, in each way that checkpoints hold them."""

from forerun.load.derived import row_range
from forerun.models.decoder import Layer
from forerun.models.reader import CheckpointReader
from forerun.plan.weights import Weight

Stack = tuple[Weight, ...]  # one matrix of every expert


def expert_counts(reader: CheckpointReader) -> tuple[int, int]:
    """How many experts a layer has, and how many of them a token takes."""
    count = reader.count("num_experts", reader.config.get("num_local_experts"))
    active = reader.count("num_experts_per_tok")
    if active > count:
        raise reader.refusal(f"its num_experts_per_tok is {active}, but it has only {count} experts")
    return count, active


def read_experts(layer: Layer, module: str, count: int, inner: int) -> tuple[Stack, Stack, Stack]:
    """The experts' gate, up and down matrices.

    They come one by one, stacked (as in GGUF), or stacked with each gate above its up.
    """
    reader, width = layer.model.reader, layer.model.width

    def each(name: str, rows: int, columns: int) -> list[Weight]:
        if not reader.has(f"{layer.prefix}{module}.{name}"):
            return [layer.weight(f"{module}.{i}.{name}.weight", rows, columns) for i in range(count)]
        stack = layer.weight(f"{module}.{name}", count * rows, columns)
        return [row_range(stack, i * rows, rows) for i in range(count)]

    if reader.has(f"{layer.prefix}{module}.gate_up_proj"):
        both = each("gate_up_proj", 2 * inner, width)
        gates, ups = ([row_range(weight, first, inner) for weight in both] for first in (0, inner))
    else:
        gates, ups = each("gate_proj", inner, width), each("up_proj", inner, width)
    return tuple(gates), tuple(ups), tuple(each("down_proj", width, inner))


def expert_names(router: str, module: str) -> dict[str, str]:
    """From GGUF's names for a layer's router and experts to a family's."""
    stacks = {f"ffn_{x}_exps.weight": f"{module}.{x}_proj" for x in ("gate", "up", "gate_up", "down")}
    return stacks | {"ffn_gate_inp.weight": f"{router}.weight"}
