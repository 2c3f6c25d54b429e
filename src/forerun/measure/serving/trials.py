"""What one round asks of one arm, and the arithmetic on its arrivals."""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import closing
from itertools import pairwise
from statistics import fmean
from threading import Thread

from forerun.measure.rounds import Finding
from forerun.measure.serving.clients import Client, TimedChat, ask

_TURN_TOKENS = 16
_SETTLED = 4  # chunks that a stream has had when the long prompt is sent


def throughput(chats: Sequence[TimedChat]) -> Finding:
    """The total runs from the first request to the last token, and decode while every client is decoding."""
    start, end = max(x.arrivals[0] for x in chats), min(x.arrivals[-1] for x in chats)
    decode = None
    if start < end:
        # A chunk may hold several tokens, so each counts for its stream's mean.
        decode = sum(
            sum(start < time <= end for time in x.arrivals) * (x.tokens - 1) / (len(x.arrivals) - 1)
            for x in chats
        ) / (end - start)
    seconds = max(x.arrivals[-1] for x in chats) - min(x.sent for x in chats)
    return Finding(
        total_tokens_per_second=sum(x.tokens for x in chats) / seconds,
        decode_tokens_per_second=decode,
        first_token_seconds=fmean(x.first_token_seconds for x in chats),
    )


def longest_pause(stream: TimedChat, intruder: TimedChat) -> float | None:
    """None if the stream had ended before the intruder was answered."""
    start, end = intruder.sent, intruder.arrivals[0]
    gaps = [b - a for a, b in pairwise(stream.arrivals) if b > start and a < end]
    return max(gaps) if gaps and stream.arrivals[-1] >= end else None


def load(client: Client, prompts: list[str], max_tokens: int) -> Finding:
    asked = [_in_background(client, TimedChat.of(prompt, max_tokens)) for prompt in prompts]
    return throughput([each.result() for each in asked])


def second_turn(client: Client, prompt: str) -> Finding:
    """Its new tokens were in neither the first turn's prompt nor its answer."""
    first = ask(client, TimedChat.of(prompt, _TURN_TOKENS))
    more = [{"role": "assistant", "content": first.text}, {"role": "user", "content": "Who is named most?"}]
    second = ask(client, TimedChat(first.messages + more, 1))
    size, cached = second.prompt_tokens, second.cached_tokens
    return Finding(
        prompt_tokens=size,
        new_tokens=size - first.prompt_tokens - first.tokens,
        prefilled_tokens=None if cached is None else size - cached,
        first_token_seconds=second.first_token_seconds,
    )


def pause(client: Client, prompt: str, long_prompt: str, max_tokens: int) -> Finding:
    """The first token is the long prompt's."""
    stream, intruder = TimedChat.of(prompt, max_tokens, endless=True), TimedChat.of(long_prompt, 1)
    asked = None
    with closing(client.stream(stream)) as arrivals:
        for _ in arrivals:
            if asked is None and len(stream.arrivals) >= _SETTLED:
                asked = _in_background(client, intruder)
            elif asked and asked.done() and stream.arrivals[-1] >= asked.result().arrivals[0]:
                break
    longest = longest_pause(stream, asked.result() if asked else ask(client, intruder))
    return Finding(longest_pause_seconds=longest, first_token_seconds=intruder.first_token_seconds)


def _in_background(client: Client, chat: TimedChat) -> Future[TimedChat]:
    """Not an executor's thread, which Ctrl-C would have to wait for."""
    future: Future[TimedChat] = Future()

    def run() -> None:
        try:
            future.set_result(ask(client, chat))
        except Exception as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future
