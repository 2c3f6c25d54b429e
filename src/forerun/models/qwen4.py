"""Qwen4's dense model: its mixture with a plain MLP, and without n-gram embeddings."""

from dataclasses import replace
from functools import partial

from forerun.models import qwen4_exp, qwen4_moe
from forerun.models.decoder import Layer
from forerun.models.reader import CheckpointReader
from forerun.plan.ops import Plan, Tensor


def _mlp(h: Tensor, layer: Layer) -> Tensor:
    return layer.mlp(h)


def plan(reader: CheckpointReader) -> Plan:
    return qwen4_exp.plan(reader.altered(ple_layer_ids=None), _mlp)


ARCHITECTURE = replace(
    qwen4_moe.ARCHITECTURE,
    model_type="qwen4_text",
    plan=plan,
    defaults={**qwen4_moe.ARCHITECTURE.defaults, "indexer_n_heads": 16},
    head=partial(qwen4_exp.mtp_head, mlp=_mlp),
)
