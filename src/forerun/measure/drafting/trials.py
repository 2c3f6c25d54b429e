"""What an arm is asked in the benchmark of drafting, and the raw numbers that it gives back."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Request:
    """Sampled from the whole distribution, with no penalty, so that every engine does the same work."""

    tokens: list[int]
    max_tokens: int
    temperature: float
    seed: int
    prediction: str | None = None
    json_schema: dict[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class Answer:
    tokens: int  # with the first
    steps: int  # after the first token
    drafted: int
    accepted: int
    accepted_from: dict[str, int] = field(default_factory=dict)
    token_ids: list[int] | None = None  # a server gives only text,
    text: str | None = None  # and the llama_cpp package only ids


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One arm's answers to the prompts that ran at once. Times and passes count from the first token."""

    answers: list[Answer]
    decode_seconds: float
    passes: int  # of the target
    draft_seconds: float | None = None  # a peer does not give these three
    target_seconds: float | None = None
    python_seconds: float | None = None  # outside every model's backend


@dataclass(frozen=True, kw_only=True)
class Heat:
    """Every arm's trial of the same prompts, one after another."""

    round: int
    prompts: list[int]  # as indexes, in the order of each trial's answers
    trials: dict[str, Trial]
