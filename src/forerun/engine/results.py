"""What a request gives back."""

import json
from dataclasses import dataclass, field
from typing import Any

from forerun.errors import ForerunError
from forerun.sampling.sampler import TokenLogprob


@dataclass(kw_only=True)
class Stats:
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt, reused and not computed
    steps: int = 0  # passes of the model that gave tokens; the prompt's last is the first
    drafted: int = 0
    accepted: int = 0
    preemptions: int = 0
    prefill_seconds: float = 0.0  # from the request to its first token
    decode_seconds: float = 0.0  # from the first token to the last
    draft_seconds: float = 0.0  # of the decoding, in guessing
    target_seconds: float = 0.0  # and in the model's passes; a batch's sequences each count the whole
    drafted_by: dict[str, int] = field(default_factory=dict)  # `drafted`, by the drafter's name
    accepted_by: dict[str, int] = field(default_factory=dict)
    prediction_accepted: int = 0  # of the guesses that were taken from `prediction`
    prediction_rejected: int = 0
    attention_rows: int = 0  # tokens of the answer that were run with a guess of attention on offer
    # For each layer with attention, the share of `attention_rows` that took the guess.
    attention_hit_rates: list[float] = field(default_factory=list)
    pictures_encoded: int = 0  # for this request: not those that were cached, or encoded for another
    picture_seconds: float = 0.0  # that the vision tower ran for them; a part of `prefill_seconds`


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """A call that the model wrote in full."""

    id: str
    name: str
    arguments: dict[str, Any]

    def result(self, content: object) -> dict[str, Any]:
        """The message that answers this call. What is not text is written as JSON."""
        if not isinstance(content, str):
            from pydantic_core import to_jsonable_python  # which knows dates, dataclasses and models too

            try:
                content = json.dumps(to_jsonable_python(content), ensure_ascii=False)
            except ValueError as error:
                raise ForerunError(f"the result of {self.name} is not JSON: {error}; give text") from error
        return {"role": "tool", "tool_call_id": self.id, "content": content}


@dataclass(frozen=True, kw_only=True)
class Output:
    text: str
    token_ids: list[int]  # with the end token, or the tokens of the stop string, that `text` leaves out
    finish_reason: str  # "stop" or "length"; the chat layer may make it "tool_calls"
    seed: int
    logprobs: list[TokenLogprob] | None  # one for each of `token_ids`, if asked for
    guessed_by: list[str | None]  # for each of `token_ids`, the drafter that had guessed it
    stats: Stats
    stopped_by: str | int | None = None  # the stop string, or the token id, that ended the text
    # The chat layer fills these in, for the answer to a conversation.
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    message: dict[str, Any] = field(default_factory=dict)  # the answer, as the conversation's next message


@dataclass(frozen=True, kw_only=True)
class Piece:
    """One token of a stream. Its text is empty while a character or a possible stop string is unfinished."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None
    guessed_by: list[str | None]
    output: Output | None  # the whole result, on the last piece
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # those that this token completes


@dataclass(frozen=True)
class Echo:
    logprobs: list[TokenLogprob]  # for each token of the prompt after the first


@dataclass(frozen=True, kw_only=True)
class Status:
    """The engine at about this moment."""

    running: int = 0
    waiting: int = 0
    slots: int = 0  # the most sequences that may run at once
    drafting: bool = False  # it has drafters, and they have not failed
    pages_used: int = 0
    pages_idle: int = 0  # hold a prefix that no sequence is using
    pages_limit: int = 0
    placement: str = ""  # where the model lies, as a phrase
    failure: str | None  # why the engine has stopped, if it has
