"""Qwen3-MoE (Yang et al., 2025): Qwen3 whose MLPs are mixtures of experts."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from forerun.load.gguf_config import GgufKeys, decoder_config
from forerun.models import llama, qwen3
from forerun.models.architecture import Architecture, PublishedHead
from forerun.models.decoder import Decoder, Layer
from forerun.models.experts import Stack, expert_counts, expert_names, experts_config, read_experts
from forerun.models.qwen2 import qwen_windows
from forerun.models.reader import CheckpointReader
from forerun.plan.ops import Plan, Tensor

ExpertReader = Callable[[Layer, str, int, int], tuple[Stack, Stack, Stack]]  # as read_experts


def _plan(reader: CheckpointReader) -> Plan:
    return Decoder(reader).record(mixture_block(reader))


def mixture_block(
    reader: CheckpointReader, read: ExpertReader = read_experts
) -> Callable[[Tensor, Layer], Tensor]:
    count, active = expert_counts(reader)
    dense, step = reader.counts("mlp_only_layers"), reader.count("decoder_sparse_step", 1)
    renormalized, windows = bool(reader.config.get("norm_topk_prob")), qwen_windows(reader, 0)

    def block(x: Tensor, layer: Layer) -> Tensor:
        x = qwen3.attend(x, layer, windows[layer.number])
        if layer.number in dense or (layer.number + 1) % step:
            return layer.swiglu(x)
        f, h = layer.model.f, layer.norm(x, "post_attention_layernorm")
        scores = layer.linear(h, "mlp.gate", count)
        experts = read(layer, "mlp.experts", count, reader.count("moe_intermediate_size"))
        return f.add(x, f.experts(h, f.route(scores, active, renormalized), *experts))

    return block


def _gguf_config(keys: GgufKeys) -> dict[str, Any]:
    return decoder_config(keys) | experts_config(keys) | {"norm_topk_prob": True}


_LAYER_NAMES = qwen3.LAYER_NAMES | expert_names("mlp.gate", "mlp.experts")

ARCHITECTURE = Architecture(
    model_type="qwen3_moe",
    plan=_plan,
    defaults={"sliding_window": 4096},
    fixed=llama.FIXED,
    unquantized=(".mlp.gate.weight",),
    gguf={"qwen3moe": replace(qwen3.GGUF, layer_names=_LAYER_NAMES, config=_gguf_config)},
    heads=(
        PublishedHead("z-lab/Qwen3-Coder-30B-A3B-DFlash", "Qwen/Qwen3-Coder-30B-A3B-Instruct"),
        PublishedHead("RedHatAI/Qwen3-30B-A3B-speculator.dflash", "Qwen/Qwen3-30B-A3B"),
        PublishedHead(
            "RedHatAI/Qwen3-30B-A3B-Instruct-2507-speculator.dflash", "Qwen/Qwen3-30B-A3B-Instruct-2507"
        ),
        PublishedHead(
            "RedHatAI/Qwen3-30B-A3B-Instruct-2507-speculator.eagle3", "Qwen/Qwen3-30B-A3B-Instruct-2507"
        ),
        PublishedHead("RedHatAI/Qwen3-235B-A22B-speculator.eagle3", "Qwen/Qwen3-235B-A22B"),
        PublishedHead(
            "RedHatAI/Qwen3-235B-A22B-Instruct-2507-speculator.eagle3", "Qwen/Qwen3-235B-A22B-Instruct-2507"
        ),
    ),
)
