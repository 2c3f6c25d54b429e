"""The OpenAPI spec. FastAPI cannot make it, since bodies are parsed off the event loop, out of its sight."""

from collections.abc import Sequence
from typing import Any

from pydantic.json_schema import models_json_schema

from forerun.server.endpoint import Endpoint

_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
_OBJECT = {"application/json": {"schema": {"type": "object"}}}
_TEXT = {"schema": {"type": "string"}}
_ERRORS = {
    "401": "The key is missing or wrong",
    "403": "The host or the origin is not allowed",
    "503": "The engine has stopped",
}
_BODY_ERRORS = {
    "400": "The request is wrong, or over a limit",
    "408": "The body came too slowly",
    "413": "The body is too large",
    "415": "The body is compressed",
    "429": "The queue is full",
}


def describe(endpoints: Sequence[Endpoint], keyed: bool) -> dict[str, Any]:
    bodies, schemas = models_json_schema(
        [(x.body, "validation") for x in endpoints if x.body], ref_template="#/components/schemas/{model}"
    )
    paths = {}
    for endpoint in endpoints:
        body, path = endpoint.body, endpoint.path.replace(":path}", "}")
        errors = _ERRORS | _BODY_ERRORS if body else _ERRORS
        content: dict[str, Any] = {"text/plain": _TEXT} if path == "/metrics" else _OBJECT
        if body and "stream" in body.model_fields:
            content = content | {"text/event-stream": {}}
        operation: dict[str, Any] = {
            "summary": endpoint.summary,
            "responses": {"200": {"description": "The reply", "content": content}}
            | {status: {"description": text, "content": _OBJECT} for status, text in sorted(errors.items())},
        }
        if body:
            schema = bodies[body, "validation"]
            operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": schema}}}
        if "{name}" in path:
            operation["parameters"] = [{"name": "name", "in": "path", "required": True, **_TEXT}]
        if keyed and not endpoint.public:
            operation["security"] = [{name: []} for name in _KEYS]
        paths[path] = {"post" if body else "get": operation}
    return {
        "openapi": "3.1.0",
        "info": {"title": "forerun", "version": "1"},
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": _KEYS},
    }
