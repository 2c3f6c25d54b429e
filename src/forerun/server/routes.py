"""Every endpoint: the protocols', and the server's own."""

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import Response

from forerun.server.endpoint import Endpoint
from forerun.server.errors import ApiError
from forerun.server.exchange import refusal
from forerun.server.host import Host
from forerun.server.protocols import endpoints
from forerun.server.protocols.llamacpp import writer as llamacpp
from forerun.server.protocols.openai import shapes as openai


def _health(host: Host) -> dict[str, str]:
    if failure := host.failure:
        raise failure
    return {"status": "ok"}


def _metrics(host: Host) -> Response:
    return Response(host.workload.metrics.exposition(), media_type=CONTENT_TYPE_LATEST)


ENDPOINTS = [
    *endpoints(),
    Endpoint(
        "/health",
        _health,
        llamacpp.error_body,
        "Whether requests can be served",
        ("/v1/health",),
        public=True,
        instant=True,
        quiet=True,
    ),
    Endpoint("/metrics", _metrics, openai.error_body, "Metrics for Prometheus", instant=True, quiet=True),
]
BY_PATH = {path: endpoint for endpoint in ENDPOINTS for path in (endpoint.path, *endpoint.aliases)}


def refusal_at(path: str, error: ApiError) -> Response:
    """In the shape of the protocol that was called."""
    endpoint = BY_PATH.get(path) or BY_PATH.get("/".join(path.split("/")[:3]))
    if endpoint is None and path.startswith("/api/"):
        endpoint = BY_PATH.get("/api/tags")
    return refusal(error, endpoint.errors if endpoint else openai.error_body)
