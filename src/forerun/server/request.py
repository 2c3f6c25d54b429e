"""The one request type that every protocol makes, and the events that come back."""

from array import array
from collections.abc import Sequence, Set
from dataclasses import dataclass

from forerun import chat
from forerun.chat import Conversation, Reply, Turn
from forerun.engine.results import Output, Stats
from forerun.sampling.params import SamplingParams
from forerun.sampling.sampler import TokenLogprob

Part = chat.Delta
Prompt = str | Sequence[int] | Conversation | Turn


@dataclass(frozen=True, kw_only=True)
class Request:
    prompts: Sequence[Prompt]  # an answer's index is its prompt's times n, plus its choice
    params: SamplingParams
    stated: Set[str] = frozenset()  # params that keep their values, even default ones, over the model's entry
    n: int = 1
    thinking_budget: int | None = None
    echo: bool = False  # with `params.logprobs`, score the prompt too
    keep_special: Sequence[str] = ()  # control tokens whose spelling stays in the text
    speculate: bool = True
    cache_prompt: bool = True
    cold_start: bool = False


class PackedLogprob:
    """A `TokenLogprob` in an eighth of the memory, for a reply that waits to be written."""

    __slots__ = ("_ids", "_values", "logprob", "token_id")

    def __init__(self, entry: TokenLogprob) -> None:
        self.token_id, self.logprob = entry.token_id, entry.logprob
        self._ids, self._values = array("i", list(entry.top)), array("d", list(entry.top.values()))

    @property
    def top(self) -> list[tuple[int, float]]:
        """Token ids and their log-probabilities, likeliest first."""
        return list(zip(self._ids, self._values, strict=True))


@dataclass(frozen=True, slots=True)
class Delta:
    """One token, however many were accepted together, so that a stream does not depend on drafting."""

    index: int
    parts: list[Part]  # none while a character, a tag or a possible stop string is unfinished
    token_ids: list[int]  # empty only if the whole answer is
    logprobs: list[PackedLogprob] | None
    guessed_by: list[str | None]
    prompt_logprobs: list[PackedLogprob] | None = None  # on the first; from the prompt's second token on
    stats: Stats | None = None  # on the first; only the prompt's counts are final
    answer: "Answer | None" = None  # on the last


@dataclass(frozen=True, kw_only=True)
class Answer(Reply):
    index: int
    deltas: list[Delta]  # none in a stream, which keeps nothing that it has sent
    output: Output
    reasoning_tokens: int
    finish_reason: str  # "stop", "length" or "tool_calls"

    @property
    def logprobs(self) -> list[PackedLogprob]:
        return [entry for delta in self.deltas for entry in delta.logprobs or ()]

    @property
    def parts(self) -> list[Part]:
        return [part for delta in self.deltas for part in delta.parts]

    @property
    def stop(self) -> str | None:
        """The stop string that ended it."""
        return self.output.stopped_by if isinstance(self.output.stopped_by, str) else None
