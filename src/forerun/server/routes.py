"""Every protocol's endpoints."""

from importlib import import_module
from importlib.util import find_spec

from forerun.server.endpoint import Endpoint


def endpoints() -> list[Endpoint]:
    names = [f"forerun.server.{name}" for name in ("openai", "responses", "anthropic", "llamacpp")]
    return [endpoint for name in names if find_spec(name) for endpoint in import_module(name).ENDPOINTS]
