"""What one round asks of one arm, and the arithmetic on its arrivals."""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from threading import Thread

from forerun.measure.serving.clients import Client, Exchange, ask

_TURN_TOKENS = 16
_SETTLED = 4  # chunks that a stream has had when the long prompt is sent


@dataclass(frozen=True)
class Load:
    total: float  # tokens a second, from the first request to the last token
    decode: float | None  # tokens a second while every client is decoding, if there is such a time
    first_token: float  # seconds, the mean over clients

    @classmethod
    def of(cls, exchanges: Sequence[Exchange]) -> "Load":
        start, end = max(x.arrivals[0] for x in exchanges), min(x.arrivals[-1] for x in exchanges)
        decode = None
        if start < end:
            # A chunk may hold several tokens, so each counts for its stream's mean.
            decode = sum(
                sum(start < time <= end for time in x.arrivals) * (x.tokens - 1) / (len(x.arrivals) - 1)
                for x in exchanges
            ) / (end - start)
        seconds = max(x.arrivals[-1] for x in exchanges) - min(x.sent for x in exchanges)
        total = sum(x.tokens for x in exchanges) / seconds
        return cls(total, decode, fmean(x.first_token_seconds for x in exchanges))


@dataclass(frozen=True)
class Turn:
    prompt_tokens: int
    new_tokens: int  # that were in neither the first turn's prompt nor its answer
    prefilled_tokens: int | None
    first_token: float


@dataclass(frozen=True)
class Pause:
    longest: float | None  # seconds; None if the stream had ended before the long prompt was answered
    first_token: float  # the long prompt's

    @classmethod
    def of(cls, stream: Exchange, intruder: Exchange) -> "Pause":
        start, end = intruder.sent, intruder.arrivals[0]
        gaps = [b - a for a, b in pairwise(stream.arrivals) if b > start and a < end]
        covered = gaps and stream.arrivals[-1] >= end
        return cls(max(gaps) if covered else None, intruder.first_token_seconds)


def load(client: Client, prompts: list[str], max_tokens: int) -> Load:
    asked = [_in_background(client, Exchange.of(prompt, max_tokens)) for prompt in prompts]
    return Load.of([each.result() for each in asked])


def second_turn(client: Client, prompt: str) -> Turn:
    first = ask(client, Exchange.of(prompt, _TURN_TOKENS))
    more = [{"role": "assistant", "content": first.text}, {"role": "user", "content": "Who is named most?"}]
    second = ask(client, Exchange(first.messages + more, 1))
    size, cached = second.prompt_tokens, second.cached_tokens
    new = size - first.prompt_tokens - first.tokens
    return Turn(size, new, None if cached is None else size - cached, second.first_token_seconds)


def pause(client: Client, prompt: str, long_prompt: str, max_tokens: int) -> Pause:
    stream, intruder = Exchange.of(prompt, max_tokens, endless=True), Exchange.of(long_prompt, 1)
    asked = None
    with closing(client.stream(stream)) as arrivals:
        for _ in arrivals:
            if asked is None and len(stream.arrivals) >= _SETTLED:
                asked = _in_background(client, intruder)
            elif asked and asked.done() and stream.arrivals[-1] >= asked.result().arrivals[0]:
                break
    return Pause.of(stream, asked.result() if asked else ask(client, intruder))


def _in_background(client: Client, exchange: Exchange) -> Future[Exchange]:
    """Not an executor's thread, which Ctrl-C would have to wait for."""
    future: Future[Exchange] = Future()

    def run() -> None:
        try:
            future.set_result(ask(client, exchange))
        except Exception as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future
