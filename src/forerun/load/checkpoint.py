"""A model as its files describe it, in one vocabulary whatever the format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from forerun.load.pipeline import Pipeline, Task
from forerun.load.rotation import Rotation
from forerun.load.tokenizer import Tokenizer
from forerun.plan.weights import Weight

EMBEDDING, LM_HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Checkpoint:
    name: str  # as the user gave it, for messages
    config: Mapping[str, Any]  # transformers' keys, with all of rope under "rope_parameters"
    tensors: Mapping[str, Weight] = field(repr=False)  # under transformers' names
    tokenizer: Tokenizer
    chat_template: str | None
    end_tokens: frozenset[int]
    sampling_defaults: Mapping[str, float | int]  # only those that the checkpoint states
    suppressed: tuple[int, ...] = ()  # tokens that it must never write
    response_template: Mapping[str, Any] | None = None  # how transformers parses its answers
    format: Literal["safetensors", "gguf"] = "safetensors"
    rotation: Rotation | None = field(default=None, repr=False)
    path: Path | None = None  # of a GGUF file
    folder: Path | None = None  # of safetensors files
    unquantized: tuple[str, ...] = ()  # how the names end of the matrices that are never quantized
    context: int | None = None  # the user's limit on a text's length, by which LongRoPE picks its factors
    pipeline: Pipeline | None = None  # of a model that embeds or reranks

    @property
    def task(self) -> Task:
        return self.pipeline.task if self.pipeline else "generate"
