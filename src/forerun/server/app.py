"""The application: the endpoints, the playground and the OpenAPI spec, with the guard in front of them."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from fastapi import FastAPI, Request
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forerun.server.endpoint import Endpoint
from forerun.server.errors import ApiError
from forerun.server.exchange import Exchange
from forerun.server.guard import AccessGuard
from forerun.server.host import Host
from forerun.server.log import RequestRecord
from forerun.server.routes import BY_PATH, ENDPOINTS, refusal_at
from forerun.server.spec import describe

HEARTBEAT = 10.0  # seconds

_log = logging.getLogger("forerun.server")
_LEFT = 499  # as nginx marks a client that left before the reply
_MEDIA = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "content-security-policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; object-src 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def create_app(host: Host, guard: AccessGuard | None = None, heartbeat: float = HEARTBEAT) -> ASGIApp:
    guard = guard or AccessGuard()
    # FastAPI's pages for the spec load their scripts from a CDN.
    app = FastAPI(docs_url=None, redoc_url=None, redirect_slashes=False)
    for endpoint in ENDPOINTS:
        for path in (endpoint.path, *endpoint.aliases):
            app.add_api_route(path, _handler(host, endpoint, heartbeat), methods=endpoint.methods)
    pages = _pages()
    for path, file in pages.items():
        page = Response(file.read_bytes(), headers=_PAGE_HEADERS, media_type=_MEDIA[file.suffix])
        app.router.routes.append(Route(path, page, methods=["GET", "HEAD"]))
    app.openapi = lambda: describe(ENDPOINTS, keyed=bool(guard.keys))  # type: ignore[method-assign]
    app.add_exception_handler(HTTPException, _no_route)
    return with_cors(_Gate(app, host, guard, list(pages)), guard)


def with_cors(app: ASGIApp, guard: AccessGuard) -> ASGIApp:
    if not guard.origins:
        return app
    return CORSMiddleware(app, guard.origins, ["*"], ["*"], expose_headers=["retry-after"])


def _handler(host: Host, endpoint: Endpoint, heartbeat: float) -> Callable[[], Awaitable[Response]]:
    async def respond() -> Response:
        return Exchange(host, endpoint, heartbeat)

    return respond


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"]
    message = f"there is no {request.method} {path!r:.200}; /openapi.json lists what there is"
    response = refusal_at(path, ApiError(error.status_code, message))
    response.headers.update(error.headers or {})
    return response


def _pages() -> dict[str, Path]:
    """Listed once, so that no request ever names a file."""
    files = [file for file in Path(__file__).with_name("playground").glob("*") if file.suffix in _MEDIA]
    return {"/" if file.name == "index.html" else f"/playground/{file.name}": file for file in files}


class _Gate:
    """Holds each request to the guard, and counts and logs every response."""

    def __init__(self, app: ASGIApp, host: Host, guard: AccessGuard, pages: Sequence[str]) -> None:
        self._app, self._metrics, self._guard = app, host.workload.metrics, guard
        self._public = {*pages, *(path for path, x in BY_PATH.items() if x.public)}
        self._quiet = {*pages, *(path for path, x in BY_PATH.items() if x.quiet)} - {"/"}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path, record = scope["path"], RequestRecord.of(scope)
        label = path if path in BY_PATH or path in self._public else "other"
        status, ended = _LEFT, False

        async def noting(message: Message) -> None:
            nonlocal status, ended
            status = message.get("status", status)
            ended = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        app = self._app
        try:
            self._guard.check(Headers(scope=scope), public=path in self._public)
        except ApiError as error:
            app = refusal_at(path, error)
        await app(scope, receive, noting)
        self._metrics.response(label, status)
        # A path that is no route is a user's text, and a probe every few seconds would bury the rest.
        route = str(getattr(scope.get("route"), "path", label)).replace(":path}", "}")
        outcome = record.ending or (status if ended else _LEFT)
        probe = path in self._quiet and outcome in (200, 503)
        _log.log(logging.DEBUG if probe else logging.INFO, "%s", record.line(scope["method"], route, outcome))
        return None
