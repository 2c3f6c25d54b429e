"""Every protocol's endpoints."""

from forerun.server import anthropic, llamacpp, openai, responses
from forerun.server.endpoint import Endpoint


def endpoints() -> list[Endpoint]:
    return [*openai.ENDPOINTS, *responses.ENDPOINTS, *anthropic.ENDPOINTS, *llamacpp.ENDPOINTS]
