"""Reads each request, since routing needs its text, and relays a replica's reply."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from ray.exceptions import RayActorError
from ray.serve.exceptions import RayServeException
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from forerun.server.app import with_cors
from forerun.server.cluster.affinity import Conversations
from forerun.server.errors import ApiError
from forerun.server.exchange import read_body
from forerun.server.guard import AccessGuard
from forerun.server.limits import ServerLimits
from forerun.server.routes import refusal_at

_CARRIED = ("type", "http_version", "method", "scheme", "query_string", "headers")
_TRIES = 2  # and no more, lest a request that crashes replicas visit them all


class Gateway:
    def __init__(self, replicas: Any, guard: AccessGuard) -> None:
        self._replicas, self._guard, self._limits = replicas, guard, ServerLimits()
        self._conversations = Conversations()

    async def __call__(self, request: Request) -> Response:
        return _Deferred(self._serve)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"].removeprefix(scope.get("root_path", "")) or "/"  # without the route prefix
        scope = {name: scope[name] for name in _CARRIED} | {"path": path}
        try:
            # A stranger's body is never read. The replica refuses the request, unless its route is public.
            if not self._admits(Headers(scope=scope)):
                await self._relay(scope, b"", send)
            elif (scope["method"], path) == ("GET", "/metrics"):
                await with_cors(await self._metrics(), self._guard)(scope, receive, send)
            else:  # with room for pictures; the replica knows which routes take them
                body = await read_body(Headers(scope=scope), receive, self._limits, large=lambda: None)
                if body is not None:
                    await self._relay(scope, body, send)
        except ApiError as error:
            await with_cors(refusal_at(path, error), self._guard)(scope, receive, send)

    def _admits(self, headers: Headers) -> bool:
        try:
            self._guard.check(headers, public=False)
        except ApiError:
            return False
        return True

    async def _relay(self, scope: Scope, body: bytes, send: Send) -> None:
        conversation = await asyncio.to_thread(self._conversations.name, body) if body else ""
        exchange = self._replicas.options(method_name="exchange", stream=True, session_id=conversation)
        for _ in range(_TRIES):
            reply, started = exchange.remote(scope, body), False
            try:
                batch = await asyncio.wait_for(anext(reply), self._limits.patience)
                started = True
                while batch:
                    for message in batch:
                        await send(message)
                    batch = await anext(reply, None)
                return
            except RayActorError:
                if started:
                    return  # The reply is left unfinished, so that no client takes it for an answer.
            except (asyncio.TimeoutError, RayServeException):
                break
            except BaseException:
                reply.cancel()
                raise
        reply.cancel()
        raise ApiError(503, "no replica answered; send the request again later")

    async def _metrics(self) -> Response:
        results: list[Any] = []
        with suppress(asyncio.TimeoutError, RayServeException):
            asked = self._replicas.broadcast("exposition")
            results = await asyncio.wait_for(
                asked.results_async(return_exceptions=True), self._limits.patience
            )
        registry = CollectorRegistry()
        registry.register(_Merged(x for x in results if not isinstance(x, BaseException)))
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)


class _Deferred(Response):
    """Ray hands the connection to a response, and so to any application that poses as one."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


class _Merged:
    """Every replica's metrics, told apart by a label."""

    def __init__(self, expositions: Iterable[tuple[str, bytes]]) -> None:
        self._families: dict[str, Metric] = {}
        for replica, text in expositions:
            for family in text_string_to_metric_families(text.decode()):
                merged = self._families.setdefault(
                    family.name, Metric(family.name, family.documentation, family.type)
                )
                merged.samples += [x._replace(labels=x.labels | {"replica": replica}) for x in family.samples]

    def collect(self) -> Iterable[Metric]:
        return self._families.values()
