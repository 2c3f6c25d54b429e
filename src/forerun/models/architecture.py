"""The record that holds all that forerun knows of one family of models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from forerun.load import Checkpoint
from forerun.load.gguf_mapping import GgufMapping
from forerun.load.safetensors import Renames
from forerun.models.encoding import EncoderBody
from forerun.models.head import Head
from forerun.models.reader import CheckpointReader
from forerun.plan.ops import Plan


@dataclass(frozen=True)
class PublishedDraft:
    """A small model on the hub that drafts for the larger ones with its vocabulary."""

    name: str
    parameters: float
    marker: tuple[str, int]  # a control token and its id, which tell the vocabulary


@dataclass(frozen=True)
class PublishedHead:
    """A head on the hub. Tuned models share their base's shapes, so only a name tells whom it suits."""

    name: str
    target: str  # the hub name of the model that it was trained for


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """One family. A module of this package defines it as ARCHITECTURE, and is found by that name."""

    model_type: str  # in config.json, or in its text_config
    plan: Callable[[CheckpointReader], Plan] | None = None  # for generating
    encoder: Callable[[CheckpointReader], EncoderBody] | None = None  # for embedding and reranking
    # A pattern for the names under which it is published as a reranker that answers yes or no.
    rerankers: str | None = None
    # What transformers takes for a key that the config leaves out. A null is not left out.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # Settings that `plan` implements in one way only. A config that sets one otherwise is refused.
    fixed: Mapping[str, Any] = field(default_factory=dict)
    renamed: Renames = field(default_factory=dict)  # from safetensors files' names to those that `plan` reads
    constants: str | None = None  # a pattern for the tensors of integers that join the config, by their names
    unquantized: tuple[str, ...] = ()  # how the names of its small, sensitive matrices end
    gguf: Mapping[str, GgufMapping] = field(default_factory=dict)  # by general.architecture
    head: Callable[[CheckpointReader], Head] | None = None  # for multi-token prediction
    head_is_next_layer: bool = False  # whether safetensors files number the head on from the layers
    heads: tuple[PublishedHead, ...] = ()  # the best first
    drafts: tuple[PublishedDraft, ...] = ()

    def reader(self, checkpoint: Checkpoint) -> CheckpointReader:
        reader = CheckpointReader(checkpoint, self.defaults)
        reader.require(**self.fixed)
        return reader
