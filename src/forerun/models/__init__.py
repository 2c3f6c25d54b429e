"""The families of models, one file each. Here a checkpoint is opened by its name, and recorded as a plan.

Every plan marks "final", the normed last hidden state, and "layer N", the residual stream entering layer N.
"""

from dataclasses import replace

from forerun.load import Checkpoint
from forerun.load.gguf_mapping import HEAD
from forerun.models.head import Head
from forerun.models.locate import open_checkpoint
from forerun.models.registry import architecture_of, head_formats
from forerun.models.rotation import rotated
from forerun.plan.ops import Plan

__all__ = ["Head", "open_checkpoint", "record_head", "record_plan", "record_side_head", "trained_context"]


def record_plan(checkpoint: Checkpoint) -> Plan:
    architecture = architecture_of(checkpoint.config, checkpoint.name)
    reader = architecture.reader(checkpoint)
    plan = architecture.plan(reader)
    reader.refuse_unused(lambda name: not name.startswith(HEAD))
    return rotated(plan, checkpoint)


def record_head(checkpoint: Checkpoint) -> Head | None:
    """The checkpoint's own multi-token-prediction head, if it has one."""
    architecture = architecture_of(checkpoint.config, checkpoint.name)
    if architecture.head is None or not any(name.startswith(HEAD) for name in checkpoint.tensors):
        return None
    reader = architecture.reader(checkpoint)
    head = architecture.head(reader)
    reader.refuse_unused(lambda name: name.startswith(HEAD))
    plan = rotated(head.plan, checkpoint)
    return replace(head, plan=plan, deeper=plan)


def record_side_head(checkpoint: Checkpoint, target: Checkpoint) -> Head | None:
    """The head that a draft's checkpoint holds for this target. None if it is a whole model."""
    kind = head_formats().get(checkpoint.config.get("model_type", ""))
    return kind.record(checkpoint, target) if kind else None


def trained_context(checkpoint: Checkpoint) -> int:
    """YaRN may reach past the stated length: Qwen's instructions turn it on and leave that as it was."""
    reader = architecture_of(checkpoint.config, checkpoint.name).reader(checkpoint)
    stated, rope = reader.count("max_position_embeddings", 2048), reader.config.get("rope_parameters") or {}
    if rope.get("rope_type") != "yarn" or rope.get("factor") is None:
        return stated
    original = reader.number("original_max_position_embeddings", stated, rope)
    return max(stated, min(int(original * reader.number("factor", within=rope)), 2**31 - 1))
