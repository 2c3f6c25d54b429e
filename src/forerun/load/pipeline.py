"""What an encoder does around its layers: how a text is prepared, and how its rows become one result."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Task = Literal["generate", "embed", "rerank"]

# By sentence-transformers' names.
POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


@dataclass(frozen=True)
class PipelineStep:
    """One of sentence-transformers' modules that work on the pooled vector."""

    kind: Literal["Dense", "LayerNorm", "Normalize"]
    path: str = ""  # its folder, with which its tensors' names start
    outputs: int = 0  # this and the rest are a Dense layer's
    bias: bool = False
    activation: str = "Identity"  # a class of torch.nn
    residual: bool = False


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    task: Literal["embed", "rerank"]
    pooling: tuple[str, ...] = ()  # their vectors go side by side; none for a reranker's own head
    include_prompt: bool = True  # in the pooling
    steps: tuple[PipelineStep, ...] = ()
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    max_length: int | None = None  # in tokens, if the model was trained on fewer than it has positions for
    lower_case: bool = False
    # The rest is a reranker's.
    activation: str = "Sigmoid"  # of the score
    # The tokens for yes and perhaps no, if the score is the difference of a language model's logits.
    answers: tuple[int | str, ...] = ()
    templated: bool = True  # whether a template may join the two texts, in place of the tokenizer's marks
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    pair_prompt: str | None = None  # a GGUF file's template, with {query} and {document} in it
