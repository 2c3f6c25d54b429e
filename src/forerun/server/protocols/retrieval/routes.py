"""The routes of models that embed or rerank."""

from forerun.server.endpoint import Endpoint

ENDPOINTS: list[Endpoint] = []
