"""What a request gives back."""

from dataclasses import dataclass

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


@dataclass(frozen=True, kw_only=True)
class Output:
    text: str
    token_ids: list[int]  # with the end token, or the tokens of the stop string, that `text` leaves out
    finish_reason: str  # "stop" or "length"
    seed: int
    logprobs: list[TokenLogprob] | None  # one for each of `token_ids`, if asked for
    guessed_by: list[str | None]  # for each of `token_ids`, the drafter that had guessed it
    stats: Stats


@dataclass(frozen=True, kw_only=True)
class Piece:
    """One token of a stream. Its text is empty while a character or a possible stop string is unfinished."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None
    guessed_by: list[str | None]
    output: Output | None  # the whole result, on the last piece
