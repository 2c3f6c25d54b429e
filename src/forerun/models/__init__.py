"""Architectures: each is a function from a checkpoint to a plan.

Every plan marks "final", the normed last hidden state, and "layer N", the residual stream entering layer N.
"""

from dataclasses import replace

from forerun.errors import ForerunError
from forerun.load import Checkpoint
from forerun.load.checkpoint import EMBEDDING
from forerun.models.bitnet import bitnet
from forerun.models.eagle3 import eagle3
from forerun.models.gemma3 import gemma3
from forerun.models.head import Head
from forerun.models.llama import llama
from forerun.models.mistral import mistral
from forerun.models.qwen2 import qwen2
from forerun.models.qwen3 import qwen3
from forerun.models.qwen3_5 import qwen3_5, qwen3_5_head
from forerun.models.qwen3_moe import qwen3_moe
from forerun.models.reader import CheckpointReader
from forerun.models.rotation import rotated
from forerun.plan.ops import Plan

__all__ = ["ARCHITECTURES", "Head", "record_eagle", "record_head", "record_plan", "trained_context"]

ARCHITECTURES = {
    "llama": llama,
    "mistral": mistral,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
    "qwen3_5_text": qwen3_5,
    "gemma3_text": gemma3,
    "bitnet": bitnet,
}
_HEADS = {"qwen3_5_text": qwen3_5_head}
_CONTEXTS = {"gemma3_text": 131072}  # where published configs leave it out
_HEAD = "mtp."  # how the names of its tensors start


def record_plan(checkpoint: Checkpoint) -> Plan:
    kind = checkpoint.config.get("model_type")
    if not isinstance(kind, str) or kind not in ARCHITECTURES:
        raise ForerunError(
            f"{checkpoint.name} has the architecture {kind!r}, which forerun lacks; "
            f"it runs {', '.join(ARCHITECTURES)}"
        )
    reader = CheckpointReader(checkpoint)
    plan = ARCHITECTURES[kind](reader)
    reader.refuse_unused(lambda name: not name.startswith(_HEAD))
    return rotated(plan, checkpoint)


def record_head(checkpoint: Checkpoint) -> Head | None:
    """The checkpoint's own multi-token-prediction head, if it has one."""
    record = _HEADS.get(str(checkpoint.config.get("model_type")))
    if record is None or not any(name.startswith(_HEAD) for name in checkpoint.tensors):
        return None
    reader = CheckpointReader(checkpoint)
    head = record(reader)
    reader.refuse_unused(lambda name: name.startswith(_HEAD))
    plan = rotated(head.plan, checkpoint)
    return replace(head, plan=plan, deeper=plan)


def record_eagle(checkpoint: Checkpoint, target: Checkpoint) -> Head:
    reader = CheckpointReader(checkpoint)
    head = eagle3(reader, CheckpointReader(target))
    reader.refuse_unused(lambda name: True)
    if target.rotation and "embed_tokens.weight" not in checkpoint.tensors:
        # Its own matrices may have the target's names, and are not rotated.
        table = replace(target, rotation=replace(target.rotation, names=target.rotation.names & {EMBEDDING}))
        return replace(head, plan=rotated(head.plan, table), deeper=rotated(head.deeper, table))
    return head


def trained_context(checkpoint: Checkpoint) -> int:
    """YaRN may reach past the stated length: Qwen's instructions turn it on and leave that as it was."""
    reader, rope = CheckpointReader(checkpoint), checkpoint.config.get("rope_parameters") or {}
    stated = reader.count(
        "max_position_embeddings", _CONTEXTS.get(str(reader.config.get("model_type")), 2048)
    )
    if rope.get("rope_type") != "yarn" or rope.get("factor") is None:
        return stated
    original = reader.number("original_max_position_embeddings", stated, rope)
    return max(stated, min(int(original * reader.number("factor", within=rope)), 2**31 - 1))
