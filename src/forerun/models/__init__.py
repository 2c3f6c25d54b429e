"""Architectures: each is a function from a checkpoint to a plan."""

from forerun.errors import ForerunError
from forerun.load import Checkpoint
from forerun.models.llama import llama
from forerun.models.source import Source
from forerun.plan.ops import Plan

_ARCHITECTURES = {"llama": llama}


def record_plan(checkpoint: Checkpoint) -> Plan:
    kind = checkpoint.config.get("model_type")
    if not isinstance(kind, str) or kind not in _ARCHITECTURES:
        raise ForerunError(
            f"{checkpoint.name} has the architecture {kind!r}, which forerun lacks; "
            f"it runs {', '.join(_ARCHITECTURES)}"
        )
    source = Source(checkpoint)
    plan = _ARCHITECTURES[kind](source)
    source.refuse_unused()
    return plan


def trained_context(checkpoint: Checkpoint) -> int:
    return Source(checkpoint).count("max_position_embeddings", 2048)
