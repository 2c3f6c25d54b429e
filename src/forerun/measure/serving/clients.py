"""One streamed chat with a server or with the library, timed where the caller stands."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field, replace
from queue import SimpleQueue
from time import perf_counter
from typing import Any, Protocol

from forerun.chat import Chat
from forerun.engine import Engine
from forerun.engine.request import Extras
from forerun.engine.results import Piece
from forerun.errors import ForerunError
from forerun.measure.arm import greedy
from forerun.measure.peers.server import Address, stream_events
from forerun.options import Spec

_TOP = 5  # log-probabilities


@dataclass(frozen=True)
class Target:
    """An arm: a URL or the library, and how it is asked."""

    name: str
    place: str
    drafts: bool = True
    logprobs: bool = False

    @classmethod
    def parse(cls, name: str) -> "Target":
        place, *variants = name.split("+")
        for variant in variants:
            Spec(str, "", choices=("off", "logprobs")).check("what follows + in --url", variant)
        return cls(name, place, "off" not in variants, "logprobs" in variants)


@dataclass
class TimedChat:
    """A request, and what has come back so far."""

    messages: list[dict[str, str]]
    max_tokens: int
    endless: bool = False  # goes on past the end of text, and every token must be heard of
    sent: float = 0.0
    arrivals: list[float] = field(default_factory=list)  # of the chunks that hold tokens
    text: str = ""
    tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int | None = None  # if the server says

    @classmethod
    def of(cls, prompt: str, max_tokens: int, endless: bool = False) -> "TimedChat":
        return cls([{"role": "user", "content": prompt}], max_tokens, endless)

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0] - self.sent


class Client(Protocol):
    def stream(self, asked: TimedChat) -> Generator[None, None, None]:
        """Fills `asked` in, and yields at each arrival. Closing the iterator cancels the request."""


def ask(client: Client, asked: TimedChat) -> TimedChat:
    for _ in client.stream(asked):
        pass
    return asked


@dataclass(frozen=True)
class LibraryClient:
    engine: Engine
    chat: Chat
    target: Target

    def stream(self, asked: TimedChat) -> Generator[None, None, None]:
        logprobs = _TOP if self.target.logprobs else None
        params = replace(greedy(asked.max_tokens, ignore_eos=asked.endless), logprobs=logprobs)
        events: SimpleQueue[object] = SimpleQueue()
        asked.sent = perf_counter()
        extras = Extras(stream=True, draft=self.target.drafts)
        job = self.engine.prepare(self.chat.encode(asked.messages), params, extras)
        job.start(lambda choice, event: events.put(event))
        try:
            while isinstance(piece := events.get(), Piece):
                asked.arrivals.append(perf_counter())
                yield
                if output := piece.output:
                    asked.text, asked.tokens = output.text, len(output.token_ids)
                    asked.prompt_tokens = output.stats.prompt_tokens
                    asked.cached_tokens = output.stats.cached_tokens
                    return
            raise ForerunError(f"the library failed: {piece}")
        finally:
            job.cancel()


@dataclass(frozen=True)
class HttpClient:
    address: Address
    target: Target
    model: str

    def stream(self, asked: TimedChat) -> Generator[None, None, None]:
        name, scored = f"the server at {self.address.url}", False
        asked.sent = perf_counter()
        with closing(stream_events(self.address, "/v1/chat/completions", self._body(asked))) as events:
            for event in events:
                now = perf_counter()
                try:
                    choice = (event.get("choices") or [{}])[0]
                    scored = scored or bool(choice.get("logprobs"))
                    arrived = _read_choice(choice, asked)
                    _read_counts(event, asked)
                except (AttributeError, LookupError, TypeError, ValueError) as error:
                    raise ForerunError(f"{name} sent what is no chat chunk: {event!s:.200}") from error
                if arrived:
                    asked.arrivals.append(now)
                    yield
        if not asked.tokens:
            raise ForerunError(f"{name} ended its stream with no usage, so its tokens cannot be counted")
        if self.target.logprobs and asked.text and not scored:
            raise ForerunError(f"{name} sent no log-probabilities; leave out +logprobs")
        if not asked.arrivals:  # its one token was half a character
            asked.arrivals.append(perf_counter())
            yield

    def _body(self, asked: TimedChat) -> dict[str, Any]:
        body = {
            "model": self.model,
            "messages": asked.messages,
            "max_tokens": asked.max_tokens,
            "temperature": 0,
            "top_k": 1,
            "repeat_penalty": 1,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if asked.endless:
            body |= {"ignore_eos": True, "return_token_ids": True}
        if self.target.logprobs:
            body |= {"logprobs": True, "top_logprobs": _TOP}
        if not self.target.drafts:
            body |= {"speculate": False, "speculative.n_max": 0}  # forerun's name, and llama-server's
        return body


def _read_choice(choice: dict[str, Any], asked: TimedChat) -> bool:
    """Whether it stands for a token. An end token has no text, and shows only as the reason to stop."""
    delta = choice.get("delta") or {}
    asked.text += delta.get("content") or ""
    held = delta.get("content") or delta.get("reasoning_content") or choice.get("token_ids")
    return bool(held) or choice.get("finish_reason") == "stop"


def _read_counts(event: dict[str, Any], asked: TimedChat) -> None:
    if usage := event.get("usage"):
        asked.tokens, asked.prompt_tokens = int(usage["completion_tokens"]), int(usage["prompt_tokens"])
        if (cached := (usage.get("prompt_tokens_details") or {}).get("cached_tokens")) is not None:
            asked.cached_tokens = int(cached)
        elif (computed := (event.get("timings") or {}).get("prompt_n")) is not None:
            asked.cached_tokens = asked.prompt_tokens - int(computed)
