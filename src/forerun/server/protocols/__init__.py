"""A folder for each protocol. Its `routes.py` lists its endpoints, and a writer spells its replies."""

from forerun.server.endpoint import Endpoint
from forerun.server.protocols.anthropic import routes as anthropic
from forerun.server.protocols.llamacpp import routes as llamacpp
from forerun.server.protocols.ollama import routes as ollama
from forerun.server.protocols.openai import routes as openai
from forerun.server.protocols.page import routes as page
from forerun.server.protocols.responses import routes as responses
from forerun.server.protocols.retrieval import routes as retrieval


def endpoints() -> list[Endpoint]:
    protocols = (openai, responses, anthropic, llamacpp, retrieval, ollama, page)
    return [endpoint for protocol in protocols for endpoint in protocol.ENDPOINTS]
