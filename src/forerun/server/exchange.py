"""One POST from its first byte to its last: reading, running, heartbeats, and the client's leaving."""

import asyncio
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from forerun.server.endpoint import Endpoint, PendingReply, encoded, encoded_blocks, whole
from forerun.server.errors import ApiError, as_api_error
from forerun.server.limits import ServerLimits
from forerun.server.parsing import parse_json
from forerun.server.request import Delta
from forerun.server.run import Run
from forerun.server.service import Service

_JSON, _EVENTS = "application/json", "text/event-stream; charset=utf-8"
_ADVICE = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: {"retry-after": "1"}}


def refusal(error: ApiError, shape: Callable[[ApiError], Any]) -> Response:
    return Response(encoded(shape(error)), error.status, _ADVICE.get(error.status), _JSON)


def as_response(result: Any) -> Response:
    """The response for an endpoint's finished result: a stream's bytes, a JSON value, or a response."""
    if isinstance(result, bytes):
        return Response(result, media_type=_EVENTS)
    return result if isinstance(result, Response) else Response(encoded(result), media_type=_JSON)


class Exchange(Response):
    def __init__(self, service: Service, endpoint: Endpoint, heartbeat: float) -> None:
        super().__init__()
        self._service, self._endpoint, self._heartbeat = service, endpoint, heartbeat
        self._started = False  # the status has gone out
        self._writing = False
        self._last_write = monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, service = send, self._service
        try:
            with service.admitted():
                data = await read_body(Headers(scope=scope), receive, service.limits)
                if data is None:
                    return
                result = await _first(
                    service.offload(lambda: self._handle(data), len(data)), _hang_up(receive)
                )
            if isinstance(result, PendingReply):
                with service.running(result.job, result.stream) as run:
                    reply = self._stream(result, run) if result.stream else self._whole(result, run)
                    await _first(reply, _hang_up(receive), self._watch(result))
            elif result is not None:
                await result(scope, receive, send)
        except Exception as error:
            failure = as_api_error(error)
            if self._started:
                # The status was 200, so the reply is left unfinished: no client then takes it for an answer.
                await self._write(encoded(self._endpoint.errors(failure)), _JSON)
            else:
                await refusal(failure, self._endpoint.errors)(scope, receive, send)

    def _handle(self, data: bytes) -> PendingReply | Response:
        result = self._endpoint.receive(self._service, parse_json(data, self._service.limits))
        return result if isinstance(result, PendingReply) else as_response(result)

    async def _stream(self, reply: PendingReply, run: Run) -> None:
        writer = reply.writer

        def spell(deltas: list[Delta]) -> bytes:
            return b"".join(map(writer.delta, deltas))

        await self._write(writer.opening(), _EVENTS)
        try:
            async for deltas in run:
                if any(delta.prompt_logprobs for delta in deltas):
                    data = await self._service.offload(lambda: spell(deltas))  # noqa: B023 (awaited at once)
                else:
                    data = spell(deltas)
                if data:
                    await self._write(data, _EVENTS)
            ending = writer.closing(run.answers)
        except Exception as error:
            ending = writer.failure(as_api_error(error))
        await self._write(ending, _EVENTS, last=True)

    async def _whole(self, reply: PendingReply, run: Run) -> None:
        blocks, last = encoded_blocks(await whole(self._service, reply.writer, run)), False
        while not last:
            data, last = await self._service.offload(blocks.__next__)
            await self._write(data, _JSON, last)

    async def _watch(self, reply: PendingReply) -> None:
        """Breaks each long silence."""
        self._last_write = monotonic()
        while True:
            silence = monotonic() - self._last_write
            if self._writing or silence < self._heartbeat:
                await asyncio.sleep(self._heartbeat - silence % self._heartbeat)
            elif reply.stream:
                await self._write(reply.writer.heartbeat(), _EVENTS)
            else:
                await self._write(b"\n", _JSON)  # JSON may begin with blanks

    async def _write(self, data: bytes, kind: str, last: bool = False) -> None:
        self._writing, self._last_write = True, monotonic()
        if not self._started:
            self._started = True
            headers = {"content-type": kind, "cache-control": "no-cache"}
            headers |= {"content-length": str(len(data))} if last else {"x-accel-buffering": "no"}
            await self._send({"type": "http.response.start", "status": 200, "headers": Headers(headers).raw})
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})
        self._writing, self._last_write = False, monotonic()


async def read_body(headers: Headers, receive: Receive, limits: ServerLimits) -> bytes | None:
    """None if the client left."""
    data = bytearray()
    too_large = ApiError(413, f"the body is over the limit of {limits.body} bytes; send less")
    if int(headers.get("content-length", 0)) > limits.body:
        raise too_large
    if headers.get("content-encoding", "identity").lower() != "identity":
        raise ApiError(415, "a compressed body is not supported; send plain JSON")

    async def gather() -> bytes | None:
        while (message := await receive())["type"] == "http.request":
            data.extend(message.get("body", b""))
            if len(data) > limits.body:
                raise too_large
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
