"""The families of models, one file each. Here a checkpoint is opened by its name, and recorded as a plan.

Every plan marks "final", the normed last hidden state, and "layer N", the residual stream entering layer N.
"""

from dataclasses import replace

from forerun.errors import ForerunError
from forerun.load import Checkpoint
from forerun.load.gguf_mapping import HEAD
from forerun.models.encoding import EncoderModel, encoder_model
from forerun.models.head import Head
from forerun.models.locate import open_checkpoint, task_at
from forerun.models.registry import architecture_of, head_formats
from forerun.models.rotation import rotated
from forerun.models.sight import record_vision
from forerun.models.vision import Vision
from forerun.plan.ops import Plan

__all__ = [
    "Head",
    "Vision",
    "open_checkpoint",
    "record_encoder",
    "record_head",
    "record_plan",
    "record_side_head",
    "record_vision",
    "task_at",
    "trained_context",
    "wrong_task",
]

_KINDS = {"generate": "a model that writes text", "embed": "an embedding model", "rerank": "a reranker"}
_WORK = {"generate": "write text", "embed": "embed texts", "rerank": "rerank documents"}
_USES = {"embed": "LLM.embed or /v1/embeddings", "rerank": "LLM.rerank or /v1/rerank"}


def wrong_task(name: str, task: str, wanted: str) -> ForerunError:
    """The error for asking a model of one task to do another."""
    use = f", or use this one through {_USES[task]}" if task in _USES else ""
    return ForerunError(f"{name} is {_KINDS[task]}, and cannot {_WORK[wanted]}; name {_KINDS[wanted]}{use}")


def record_plan(checkpoint: Checkpoint) -> Plan:
    architecture = architecture_of(checkpoint.config, checkpoint.name)
    # A reranker that answers yes or no is a whole language model.
    if architecture.plan is None or (checkpoint.pipeline and not checkpoint.pipeline.answers):
        raise wrong_task(checkpoint.name, checkpoint.task, "generate")
    reader = architecture.reader(checkpoint)
    plan = architecture.plan(reader)
    reader.refuse_unused(lambda name: not name.startswith(HEAD))
    return rotated(plan, checkpoint)


def record_encoder(checkpoint: Checkpoint) -> EncoderModel:
    architecture = architecture_of(checkpoint.config, checkpoint.name)
    if architecture.encoder is None or checkpoint.pipeline is None:
        raise wrong_task(checkpoint.name, checkpoint.task, "embed")
    reader = architecture.reader(checkpoint)
    if checkpoint.rotation:
        raise reader.refusal("forerun lacks an encoder whose weights are in a rotated basis")
    model = encoder_model(architecture.encoder(reader), reader, checkpoint.pipeline, checkpoint.tokenizer)
    reader.refuse_unused(lambda name: True)
    return model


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
    if checkpoint.pipeline and not checkpoint.pipeline.answers:
        return record_encoder(checkpoint).context
    reader = architecture_of(checkpoint.config, checkpoint.name).reader(checkpoint)
    stated, rope = reader.count("max_position_embeddings", 2048), reader.config.get("rope_parameters") or {}
    if rope.get("rope_type") != "yarn" or rope.get("factor") is None:
        return stated
    original = reader.number("original_max_position_embeddings", stated, rope)
    return max(stated, min(int(original * reader.number("factor", within=rope)), 2**31 - 1))
