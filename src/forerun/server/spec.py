"""The OpenAPI spec. FastAPI cannot make it, since bodies are parsed off the event loop, out of its sight."""

import re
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
    "400": "The request is wrong, or over a limit",
    "401": "The key is missing or wrong",
    "403": "The host or the origin is not allowed",
    "404": "There is no such model",
    "503": "The engine has stopped, or the server is starting or stopping",
}
_BODY_ERRORS = {
    "408": "The body came too slowly",
    "413": "The body is too large",
    "415": "The body is compressed",
    "429": "The queue is full",
}


def describe(endpoints: Sequence[Endpoint], keyed: bool) -> dict[str, Any]:
    bodies, schemas = models_json_schema(
        [(x.body, "validation") for x in endpoints if x.body], ref_template="#/components/schemas/{model}"
    )
    paths: dict[str, dict[str, Any]] = {}
    for endpoint in endpoints:
        body, path = endpoint.body, endpoint.path.replace(":path}", "}")
        errors = _ERRORS | _BODY_ERRORS if body else _ERRORS
        content: dict[str, Any] = {"text/plain": _TEXT} if path == "/metrics" else _OBJECT
        if body and "stream" in body.model_fields:
            content = content | {"application/x-ndjson" if endpoint.ndjson else "text/event-stream": {}}
        operation: dict[str, Any] = {
            "summary": endpoint.summary,
            "responses": {"200": {"description": "The reply", "content": content}}
            | {status: {"description": text, "content": _OBJECT} for status, text in sorted(errors.items())},
        }
        if body:
            schema = bodies[body, "validation"]
            operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": schema}}}
        if names := re.findall(r"{(\w+)}", path):
            operation["parameters"] = [{"name": x, "in": "path", "required": True, **_TEXT} for x in names]
        if keyed and not endpoint.public:
            operation["security"] = [{name: []} for name in _KEYS]
        paths.setdefault(path, {})[endpoint.methods[0].lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "forerun", "version": "1"},
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": _KEYS},
    }
