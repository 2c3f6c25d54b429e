"""A checkpoint with a LoRA adapter merged into its weights."""

from forerun.errors import ForerunError
from forerun.load import Checkpoint


def with_lora(checkpoint: Checkpoint, weights: str, lora: str | None) -> tuple[Checkpoint, str, str]:
    if lora is not None:
        raise ForerunError("LoRA adapters are not supported")
    return checkpoint, weights, ""
