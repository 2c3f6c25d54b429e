"""The application: the endpoints, the playground and the OpenAPI spec, with the guard in front of them."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from time import perf_counter

from fastapi import FastAPI, Request
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forerun.server.endpoint import Endpoint
from forerun.server.errors import ApiError, as_api_error
from forerun.server.exchange import Exchange, as_response, refusal
from forerun.server.guard import AccessGuard
from forerun.server.routes import BY_PATH, ENDPOINTS, refusal_at
from forerun.server.service import Service
from forerun.server.spec import describe

HEARTBEAT = 10.0  # seconds

_log = logging.getLogger("forerun.server")
_MEDIA = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "content-security-policy": (
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; object-src 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def create_app(service: Service, guard: AccessGuard | None = None, heartbeat: float = HEARTBEAT) -> ASGIApp:
    guard = guard or AccessGuard()
    # FastAPI's pages for the spec load their scripts from a CDN.
    app = FastAPI(docs_url=None, redoc_url=None, redirect_slashes=False)
    for path, endpoint in BY_PATH.items():
        methods = ["POST"] if endpoint.body else ["GET", "HEAD"]
        app.add_api_route(path, _handler(service, endpoint, heartbeat), methods=methods)
    pages = _pages()
    for path, file in pages.items():
        page = Response(file.read_bytes(), headers=_PAGE_HEADERS, media_type=_MEDIA[file.suffix])
        app.router.routes.append(Route(path, page, methods=["GET", "HEAD"]))
    app.openapi = lambda: describe(ENDPOINTS, keyed=bool(guard.keys))  # type: ignore[method-assign]
    app.add_exception_handler(HTTPException, _no_route)
    return with_cors(_Gate(app, service, guard, list(pages)), guard)


def with_cors(app: ASGIApp, guard: AccessGuard) -> ASGIApp:
    if not guard.origins:
        return app
    return CORSMiddleware(app, guard.origins, ["*"], ["*"], expose_headers=["retry-after"])


def _handler(service: Service, endpoint: Endpoint, heartbeat: float) -> Callable[[], Awaitable[Response]]:
    async def respond() -> Response:
        if endpoint.body:
            return Exchange(service, endpoint, heartbeat)
        try:
            return as_response(endpoint.handle(service))
        except Exception as error:
            return refusal(as_api_error(error), endpoint.errors)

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
    """Holds each request to the guard, and counts every response."""

    def __init__(self, app: ASGIApp, service: Service, guard: AccessGuard, pages: Sequence[str]) -> None:
        self._app, self._service, self._guard = app, service, guard
        self._public = {*pages, *(path for path, x in BY_PATH.items() if x.public)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path, started = scope["path"], perf_counter()
        label = path if path in BY_PATH or path in self._public else "other"
        status = 499  # as nginx marks a client that left before any reply

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        app = self._app
        try:
            self._guard.check(Headers(scope=scope), public=path in self._public)
        except ApiError as error:
            app = refusal_at(path, error)
        await app(scope, receive, noting)
        self._service.metrics.response(label, status)
        _log.debug("%s %.200a %d in %.3f s", scope["method"], path, status, perf_counter() - started)
        return None
