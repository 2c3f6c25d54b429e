"""One request from its first byte to its last: reading, loading, running, heartbeats, and hang-ups."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, closing
from time import monotonic
from typing import Any

from starlette.datastructures import Headers, QueryParams
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from forerun.server.endpoint import (
    Endpoint,
    OnModel,
    PendingReply,
    PendingWork,
    encoded,
    encoded_blocks,
    ndjson,
    sse,
    whole,
)
from forerun.server.errors import ApiError, as_api_error
from forerun.server.host import Host, ModelHold
from forerun.server.limits import ServerLimits
from forerun.server.log import RequestRecord
from forerun.server.parsing import parse_json
from forerun.server.request import Delta
from forerun.server.run import Run, running
from forerun.server.task import Task, working

_JSON, _EVENTS, _LINES = "application/json", "text/event-stream; charset=utf-8", "application/x-ndjson"
# JSON may begin with blanks. Readers of lines fail on an empty one.
_BEATS = {_JSON: b"\n", _EVENTS: b": keep-alive\n\n", _LINES: b" "}
_LOADING = 3  # heartbeats' worth of silence while a model loads, since the first gives the status away
_ADVICE = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: {"retry-after": "1"}}


def refusal(error: ApiError, shape: Callable[[ApiError], Any]) -> Response:
    return Response(encoded(shape(error)), error.status, _ADVICE.get(error.status), _JSON)


class Exchange(Response):
    def __init__(self, host: Host, endpoint: Endpoint, heartbeat: float) -> None:
        super().__init__()
        self._host, self._workload, self._endpoint, self._heartbeat = host, host.workload, endpoint, heartbeat
        self._streamed = _LINES if endpoint.ndjson else _EVENTS
        self._kind = _JSON
        self._started = False  # the status has gone out
        self._writing = False
        self._last_write = monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, self._scope, self._record = send, scope, RequestRecord.of(scope)
        try:
            with closing(ModelHold(self._host, self._record)) as hold:
                await self._answer(hold, receive)
        except Exception as error:
            failure = as_api_error(error)
            if not self._started:
                return await refusal(failure, self._endpoint.errors)(scope, receive, send)
            self._record.ending, body = failure.status, self._endpoint.errors(failure)
            if self._kind == _JSON:
                # The status was 200, so the reply is left unfinished: no client then takes it for an answer.
                await self._write(encoded(body))
            else:
                await self._write(ndjson(body) if self._kind == _LINES else sse(body, "error"), last=True)
        return None

    async def _answer(self, hold: ModelHold, receive: Receive) -> None:
        workload = self._workload
        data: bytes | None = b""
        with ExitStack() as places:
            if body := self._endpoint.body:
                places.enter_context(workload.admitted())
                large = (lambda: places.enter_context(workload.large_body())) if body.holds_pictures else None
                data = await read_body(Headers(scope=self._scope), receive, workload.limits, large)
            if data is None:
                return
            result = await _first(self._prepare(hold, data), _hang_up(receive))
        del data  # an answer may take minutes
        if isinstance(result, PendingReply | PendingWork):
            self._kind = self._streamed if result.stream else _JSON
        if isinstance(result, PendingReply):
            with running(workload, result.job, self._record, result.stream) as run:
                reply = self._stream(result, run) if result.stream else self._whole(result, run)
                beat = result.writer.heartbeat if result.stream else None
                await _first(reply, _hang_up(receive), self._watch(self._heartbeat, beat))
        elif isinstance(result, PendingWork):
            with working(workload, result.run, self._record, result.stream) as task:
                await _first(
                    self._report(task, result.stream), _hang_up(receive), self._watch(self._heartbeat)
                )
        elif result is not None and self._started:
            await self._write(result.body, last=True)
        elif result is not None:
            await result(self._scope, receive, self._send)

    async def _prepare(self, hold: ModelHold, data: bytes) -> Any:
        """A request that must wait for its model keeps only its bytes, and is parsed again."""
        if self._endpoint.instant:
            return self._handle(hold, data)
        while (result := await self._workload.offload(lambda: self._handle(hold, data), len(data))) is None:
            await _first(hold.wait(), self._watch(self._heartbeat * _LOADING))
        return result

    def _handle(self, hold: ModelHold, data: bytes) -> PendingReply | PendingWork | Response | None:
        """None while the model is not loaded."""
        value = parse_json(data, self._workload.limits) if self._endpoint.body else None
        asked = QueryParams(self._scope.get("query_string", b"")).get("model")
        result = self._endpoint.receive(self._host, value, asked, self._scope.get("path_params", {}))
        if isinstance(result, OnModel):
            kind = self._streamed if result.stream else _JSON
            if (result := hold.use(result.name, result.keep_alive, result.then)) is None:
                self._kind = kind
                return None
        if isinstance(result, PendingReply | PendingWork | Response):
            return result
        if isinstance(result, bytes):
            return Response(result, media_type=self._streamed)
        return Response(encoded(result), media_type=_JSON)

    async def _stream(self, reply: PendingReply, run: Run) -> None:
        writer = reply.writer

        def spell(deltas: list[Delta]) -> bytes:
            return b"".join(map(writer.delta, deltas))

        await self._write(writer.opening())
        try:
            async for deltas in run:
                if any(delta.prompt_logprobs for delta in deltas):
                    data = await self._workload.offload(lambda: spell(deltas))  # noqa: B023 (awaited at once)
                else:
                    data = spell(deltas)
                if data:
                    await self._write(data)
            ending = writer.closing(run.answers)
        except Exception as error:
            failure = as_api_error(error)
            self._record.ending, ending = failure.status, writer.failure(failure)
        await self._write(ending, last=True)

    async def _whole(self, reply: PendingReply, run: Run) -> None:
        await self._write_json(await whole(self._workload, reply.writer, run))

    async def _report(self, task: Task, stream: bool) -> None:
        async for value in task:
            await self._write(ndjson(value))
        if stream:
            await self._write(b"" if task.result is None else ndjson(task.result), last=True)
        else:
            await self._write_json(task.result)

    async def _write_json(self, value: Any) -> None:
        blocks, last = encoded_blocks(value), False
        while not last:
            data, last = await self._workload.offload(blocks.__next__)
            await self._write(data, last)

    async def _watch(self, most: float, beat: Callable[[], bytes] | None = None) -> None:
        """Breaks each long silence."""
        if not self._started:
            self._last_write = monotonic()
        while True:
            silence = monotonic() - self._last_write
            if self._writing or silence < most:
                await asyncio.sleep(most - silence % most)
            else:
                await self._write(beat() if beat else _BEATS[_LINES if self._endpoint.ndjson else self._kind])

    async def _write(self, data: bytes, last: bool = False) -> None:
        self._writing, self._last_write = True, monotonic()
        try:
            if not self._started:
                self._started = True
                headers = {"content-type": self._kind, "cache-control": "no-cache"}
                headers |= {"content-length": str(len(data))} if last else {"x-accel-buffering": "no"}
                start = {"type": "http.response.start", "status": 200, "headers": Headers(headers).raw}
                await self._send(start)
            await self._send({"type": "http.response.body", "body": data, "more_body": not last})
        finally:
            self._writing, self._last_write = False, monotonic()


async def read_body(
    headers: Headers, receive: Receive, limits: ServerLimits, large: Callable[[], object] | None = None
) -> bytes | None:
    """None if the client left. With `large` there is room for pictures, and it is called if that is used."""
    data, most = bytearray(), limits.body + (limits.pictures if large else 0)
    more = f", and {limits.pictures} more for pictures" if large else ""
    too_large = ApiError(413, f"the body is over the limit of {limits.body} bytes{more}; send less")
    if int(headers.get("content-length", 0)) > most:
        raise too_large
    if headers.get("content-encoding", "identity").lower() != "identity":
        raise ApiError(415, "a compressed body is not supported; send plain JSON")

    async def gather() -> bytes | None:
        while (message := await receive())["type"] == "http.request":
            before = len(data)
            data.extend(message.get("body", b""))
            if len(data) > most:
                raise too_large
            if large and before <= limits.body < len(data):
                large()
            if not message.get("more_body"):
                return bytes(data)
        return None

    try:
        return await asyncio.wait_for(gather(), limits.patience)
    except asyncio.TimeoutError:
        raise ApiError(408, f"the body did not arrive within {limits.patience:g} seconds") from None


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _first(*calls: Coroutine[Any, Any, Any]) -> Any:
    """The result of whichever ends first. The others are cancelled."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
