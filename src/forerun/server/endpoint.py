"""How a protocol plugs in: a body becomes a request, and a writer spells the events."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, get_type_hints

from forerun.server.errors import ApiError, as_api_error
from forerun.server.job import Job
from forerun.server.lazy_json import BlockEncoder
from forerun.server.parsing import Body, check_json, parse_body
from forerun.server.request import Answer, Delta
from forerun.server.run import Run
from forerun.server.service import Service

_ENCODER = BlockEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
_IMPOSSIBLE = -9999.0  # OpenAI's log-probability for a token that cannot occur
# Some clients split a stream at these, as `str.splitlines` does.
_LINE_BREAKS = {"\x85": "\\u0085", "\u2028": "\\u2028", "\u2029": "\\u2029"}


class Writer(Protocol):
    """One for each request. All but `whole` run on the event loop, so they must be quick."""

    def opening(self) -> bytes:
        return b""

    def heartbeat(self) -> bytes:
        return b": keep-alive\n\n"

    def delta(self, delta: Delta) -> bytes: ...

    def closing(self, answers: list[Answer]) -> bytes:
        return b""

    def failure(self, error: ApiError) -> bytes: ...

    def whole(self, answers: list[Answer]) -> Any: ...


@dataclass(frozen=True)
class PendingReply:
    """A job that has yet to run, and how its answers are to be written."""

    job: Job
    writer: Writer
    stream: bool


@dataclass(frozen=True)
class Endpoint:
    """A route. It is a POST if `handle` takes a `body` after the service, and else a GET.

    A POST's runs in a worker thread, and returns a `PendingReply`, a JSON value, or a stream's bytes.
    """

    path: str
    handle: Callable[..., Any]
    errors: Callable[[ApiError], Any]
    summary: str
    aliases: tuple[str, ...] = ()
    public: bool = False  # needs no key

    @cached_property
    def body(self) -> type[Body] | None:
        return get_type_hints(self.handle).get("body")

    def receive(self, service: Service, value: Any) -> Any:
        assert self.body is not None
        check_json(value, service.limits)
        return self.handle(service, parse_body(self.body, value))


async def answer(service: Service, endpoint: Endpoint, body: Any) -> Any:
    """The reply to a POST, with no HTTP, for a `BlockEncoder`. Any failure is an `ApiError`."""
    if isinstance(body, dict):
        body = {name: value for name, value in body.items() if name != "stream"}
    try:
        reply = await service.offload(lambda: endpoint.receive(service, body))
        if not isinstance(reply, PendingReply):
            return reply
        with service.running(reply.job) as run:
            return await whole(service, reply.writer, run)
    except Exception as error:
        raise as_api_error(error) from None


async def whole(service: Service, writer: Writer, run: Run) -> Any:
    async for _ in run:
        pass
    return await service.offload(lambda: writer.whole(run.answers))


def encoded(value: Any) -> bytes:
    return b"".join([data for data, _ in encoded_blocks(value)])


def encoded_blocks(value: Any) -> Iterator[tuple[bytes, bool]]:
    """Each says whether it is the last."""
    for text, last in _ENCODER.blocks(value):
        if not text.isascii():
            for character, escape in _LINE_BREAKS.items():
                text = text.replace(character, escape)
        yield text.encode(errors="replace"), last


def sse(data: Any, event: str | None = None) -> bytes:
    line = b"data: %b\n\n" % encoded(data)
    return b"event: %b\n%b" % (event.encode(), line) if event else line


def finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _IMPOSSIBLE
