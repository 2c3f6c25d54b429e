"""The one request type that every protocol makes, and the events that come back."""

from collections.abc import Sequence
from dataclasses import dataclass

from forerun import chat
from forerun.chat import CallEnd, Conversation, Reply
from forerun.engine.results import Output, Stats
from forerun.sampling.params import SamplingParams
from forerun.sampling.sampler import TokenLogprob

Part = chat.Delta
Prompt = str | Sequence[int] | Conversation


@dataclass(frozen=True, kw_only=True)
class Request:
    prompts: Sequence[Prompt]  # an answer's index is its prompt's times n, plus its choice
    params: SamplingParams
    n: int = 1
    thinking_budget: int | None = None
    echo: bool = False  # with `params.logprobs`, score the prompt too
    keep_special: Sequence[str] = ()  # control tokens whose spelling stays in the text
    speculate: bool = True
    cache_prompt: bool = True


@dataclass(frozen=True, slots=True)
class Delta:
    """One token, however many were accepted together, so that a stream does not depend on drafting."""

    index: int
    parts: list[Part]  # none while a character, a tag or a possible stop string is unfinished
    token_ids: list[int]  # empty only if the whole answer is
    logprobs: list[TokenLogprob] | None
    guessed_by: list[str | None]
    prompt_logprobs: list[TokenLogprob] | None = None  # on the first; from the prompt's second token on
    stats: Stats | None = None  # on the first; only the prompt's counts are final
    answer: "Answer | None" = None  # on the last


@dataclass(frozen=True, kw_only=True)
class Answer(Reply):
    index: int
    deltas: list[Delta]
    output: Output
    reasoning_tokens: int

    @property
    def parts(self) -> list[Part]:
        return [part for delta in self.deltas for part in delta.parts]

    @property
    def finish_reason(self) -> str:
        reason = self.output.finish_reason
        if reason != "stop" or not self.calls:
            return reason
        # A stream has carried the start of a call that a stop string cut, and no client should run that.
        whole = all(part.complete for part in self.parts if isinstance(part, CallEnd))
        return "tool_calls" if whole else reason

    @property
    def stop(self) -> str | None:
        """The stop string that ended it."""
        return self.output.stopped_by if isinstance(self.output.stopped_by, str) else None
