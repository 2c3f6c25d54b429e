"""What a request gives back."""

from dataclasses import dataclass, field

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


@dataclass(frozen=True, kw_only=True)
class Output:
    text: str
    token_ids: list[int]  # with the end token, or the tokens of the stop string, that `text` leaves out
    finish_reason: str  # "stop" or "length"
    seed: int
    logprobs: list[TokenLogprob] | None  # one for each of `token_ids`, if asked for
    guessed_by: list[str | None]  # for each of `token_ids`, the drafter that had guessed it
    stats: Stats
    stopped_by: str | int | None = None  # the stop string, or the token id, that ended the text


@dataclass(frozen=True, kw_only=True)
class Piece:
    """One token of a stream. Its text is empty while a character or a possible stop string is unfinished."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None
    guessed_by: list[str | None]
    output: Output | None  # the whole result, on the last piece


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
    failure: str | None  # why the engine has stopped, if it has
