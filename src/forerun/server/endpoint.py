"""How a protocol plugs in: a body becomes a request, and a writer spells the events."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, get_type_hints

from forerun.server.errors import ApiError, as_api_error
from forerun.server.host import Host, ModelHold
from forerun.server.job import Job
from forerun.server.lazy_json import BlockEncoder
from forerun.server.log import RequestRecord
from forerun.server.parsing import Body, check_json, parse_body
from forerun.server.request import Answer, Delta
from forerun.server.run import Run, running
from forerun.server.service import Service
from forerun.server.task import Task, working
from forerun.server.workload import Workload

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
class PendingWork:
    """Slow work that is no generation. `run` blocks on a thread of its own, and returns a JSON value.

    With `stream`, the reply is a line of JSON for each `Task.send`, and one for that value unless it is None.
    """

    run: Callable[[Task], Any]
    stream: bool = False


@dataclass(frozen=True)
class OnModel:
    """The rest of a request, once its model is loaded. `name` and `keep_alive` are as they were sent."""

    name: Any
    then: Callable[[Service], Any]
    keep_alive: Any = None
    stream: bool = False  # for the heartbeats of a long load


@dataclass(frozen=True)
class Endpoint:
    """A route. `handle` takes the `service` of the model that the request names, or else the `host`.

    After that it may take a `body`, which makes it a POST, and the path's parameters. It runs in a worker
    thread, and returns a JSON value, a stream's bytes, a response, a `PendingReply` or a `PendingWork`.
    A host's may also return `OnModel`, and is then called again if the model had to be loaded.
    """

    path: str
    handle: Callable[..., Any]
    errors: Callable[[ApiError], Any]
    summary: str
    aliases: tuple[str, ...] = ()
    public: bool = False  # needs no key
    method: str | None = None  # in place of GET or POST
    ndjson: bool = False  # its streams are lines of JSON, and not server-sent events
    instant: bool = False  # it runs on the event loop, and so answers however busy the workers are
    quiet: bool = False  # it is called so often that the log shows only its failures

    @cached_property
    def body(self) -> type[Body] | None:
        return get_type_hints(self.handle).get("body")

    @cached_property
    def methods(self) -> list[str]:
        return [self.method] if self.method else ["POST"] if self.body else ["GET", "HEAD"]

    @cached_property
    def takes_host(self) -> bool:
        return "host" in get_type_hints(self.handle)

    def receive(
        self, host: Host, value: Any, model: str | None = None, path: Mapping[str, str] | None = None
    ) -> Any:
        """`model` is the name to go by if the body has none."""
        given: dict[str, Any] = dict(path or {})
        if self.body:
            check_json(value, host.limits)
            given["body"] = parse_body(self.body, value)
        if self.takes_host:
            return self.handle(host, **given)
        stated = value or {}
        return OnModel(
            getattr(given.get("body"), "model", None) or stated.get("model") or model,
            lambda service: self.handle(service, **given),
            stated.get("keep_alive"),
            stream=getattr(given.get("body"), "stream", False) is True,
        )


async def answer(host: Host, endpoint: Endpoint, body: Any) -> Any:
    """The reply to a POST, with no HTTP, for a `BlockEncoder`. Any failure is an `ApiError`."""
    if isinstance(body, dict):
        body = {name: value for name, value in body.items() if name != "stream"}
    workload, record = host.workload, RequestRecord()

    def handle() -> Any:
        asked = endpoint.receive(host, body)
        return hold.use(asked.name, asked.keep_alive, asked.then)

    try:
        with closing(ModelHold(host, record)) as hold:
            while (reply := await workload.offload(handle)) is None:
                await hold.wait()
            if isinstance(reply, PendingReply):
                with running(workload, reply.job, record) as run:
                    return await whole(workload, reply.writer, run)
            if isinstance(reply, PendingWork):
                with working(workload, reply.run, record) as task:
                    async for _ in task:
                        pass
                    return task.result
            return reply
    except Exception as error:
        raise as_api_error(error) from None


async def whole(workload: Workload, writer: Writer, run: Run) -> Any:
    async for _ in run:
        pass
    return await workload.offload(lambda: writer.whole(run.answers))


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


def ndjson(value: Any) -> bytes:
    return encoded(value) + b"\n"


def finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _IMPOSSIBLE
