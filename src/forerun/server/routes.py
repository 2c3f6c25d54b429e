"""Every endpoint: the protocols', and the server's own."""

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import Response

from forerun.server.endpoint import Endpoint
from forerun.server.errors import ApiError
from forerun.server.exchange import refusal
from forerun.server.protocols import endpoints
from forerun.server.protocols.llamacpp import writer as llamacpp
from forerun.server.protocols.openai import shapes as openai
from forerun.server.service import Service


def _health(service: Service) -> dict[str, str]:
    if failure := service.failure:
        raise failure
    return {"status": "ok"}


def _metrics(service: Service) -> Response:
    return Response(service.metrics.exposition(), media_type=CONTENT_TYPE_LATEST)


ENDPOINTS = [
    *endpoints(),
    Endpoint(
        "/health", _health, llamacpp.error_body, "Whether requests can be served", ("/v1/health",), True
    ),
    Endpoint("/metrics", _metrics, openai.error_body, "Metrics for Prometheus"),
]
BY_PATH = {path: endpoint for endpoint in ENDPOINTS for path in (endpoint.path, *endpoint.aliases)}


def refusal_at(path: str, error: ApiError) -> Response:
    """In the shape of the protocol that was called."""
    endpoint = BY_PATH.get(path) or BY_PATH.get("/".join(path.split("/")[:3]))
    return refusal(error, endpoint.errors if endpoint else openai.error_body)
