"""One streamed chat with a server or with the library, timed where the caller stands."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field, replace
from queue import SimpleQueue
from time import perf_counter
from typing import Any, Protocol

from forerun.engine.request import Extras
from forerun.engine.results import Piece
from forerun.errors import ForerunError
from forerun.llm import LLM
from forerun.measure.arm import greedy
from forerun.measure.peers.server import Address, stream_events
from forerun.measure.serving.settings import Target

_TOP = 5  # log-probabilities


@dataclass
class Exchange:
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
    def of(cls, prompt: str, max_tokens: int, endless: bool = False) -> "Exchange":
        return cls([{"role": "user", "content": prompt}], max_tokens, endless)

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0] - self.sent


class Client(Protocol):
    def stream(self, exchange: Exchange) -> Generator[None, None, None]:
        """Fills `exchange` in, and yields at each arrival. Closing the iterator cancels the request."""


def ask(client: Client, exchange: Exchange) -> Exchange:
    for _ in client.stream(exchange):
        pass
    return exchange


@dataclass(frozen=True)
class LibraryClient:
    llm: LLM
    target: Target

    def stream(self, exchange: Exchange) -> Generator[None, None, None]:
        logprobs = _TOP if self.target.logprobs else None
        params = replace(greedy(exchange.max_tokens, ignore_eos=exchange.endless), logprobs=logprobs)
        events: SimpleQueue[object] = SimpleQueue()
        exchange.sent = perf_counter()
        extras = Extras(stream=True, draft=self.target.drafts)
        job = self.llm._prepare(self.llm._encode_chat(exchange.messages), params, extras)
        job.start(lambda choice, event: events.put(event))
        try:
            while isinstance(piece := events.get(), Piece):
                exchange.arrivals.append(perf_counter())
                yield
                if output := piece.output:
                    exchange.text, exchange.tokens = output.text, len(output.token_ids)
                    exchange.prompt_tokens = output.stats.prompt_tokens
                    exchange.cached_tokens = output.stats.cached_tokens
                    return
            raise ForerunError(f"the library failed: {piece}")
        finally:
            job.cancel()


@dataclass(frozen=True)
class HttpClient:
    address: Address
    target: Target
    model: str

    def stream(self, exchange: Exchange) -> Generator[None, None, None]:
        name, scored = f"the server at {self.address.url}", False
        exchange.sent = perf_counter()
        with closing(stream_events(self.address, "/v1/chat/completions", self._body(exchange))) as events:
            for event in events:
                now = perf_counter()
                try:
                    choice = (event.get("choices") or [{}])[0]
                    scored = scored or bool(choice.get("logprobs"))
                    arrived = _read_choice(choice, exchange)
                    _read_counts(event, exchange)
                except (AttributeError, LookupError, TypeError, ValueError) as error:
                    raise ForerunError(f"{name} sent what is no chat chunk: {event!s:.200}") from error
                if arrived:
                    exchange.arrivals.append(now)
                    yield
        if not exchange.tokens:
            raise ForerunError(f"{name} ended its stream with no usage, so its tokens cannot be counted")
        if self.target.logprobs and exchange.text and not scored:
            raise ForerunError(f"{name} sent no log-probabilities; leave out +logprobs")
        if not exchange.arrivals:  # its one token was half a character
            exchange.arrivals.append(perf_counter())
            yield

    def _body(self, exchange: Exchange) -> dict[str, Any]:
        body = {
            "model": self.model,
            "messages": exchange.messages,
            "max_tokens": exchange.max_tokens,
            "temperature": 0,
            "top_k": 1,
            "repeat_penalty": 1,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if exchange.endless:
            body |= {"ignore_eos": True, "return_token_ids": True}
        if self.target.logprobs:
            body |= {"logprobs": True, "top_logprobs": _TOP}
        if not self.target.drafts:
            body |= {"speculate": False, "speculative.n_max": 0}  # forerun's name, and llama-server's
        return body


def _read_choice(choice: dict[str, Any], exchange: Exchange) -> bool:
    """Whether it stands for a token. An end token has no text, and shows only as the reason to stop."""
    delta = choice.get("delta") or {}
    exchange.text += delta.get("content") or ""
    held = delta.get("content") or delta.get("reasoning_content") or choice.get("token_ids")
    return bool(held) or choice.get("finish_reason") == "stop"


def _read_counts(event: dict[str, Any], exchange: Exchange) -> None:
    if usage := event.get("usage"):
        exchange.tokens, exchange.prompt_tokens = int(usage["completion_tokens"]), int(usage["prompt_tokens"])
        if (cached := (usage.get("prompt_tokens_details") or {}).get("cached_tokens")) is not None:
            exchange.cached_tokens = int(cached)
        elif (computed := (event.get("timings") or {}).get("prompt_n")) is not None:
            exchange.cached_tokens = exchange.prompt_tokens - int(computed)
