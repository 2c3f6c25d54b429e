"""The routes of models that embed or rerank."""

from forerun.server.endpoint import Endpoint
from forerun.server.protocols.llamacpp import writer as llamacpp
from forerun.server.protocols.openai.shapes import error_body
from forerun.server.protocols.retrieval.embeddings import llama_server_embeddings, openai_embeddings
from forerun.server.protocols.retrieval.rerank import rerank

_RERANK = ("/rerank", "/v2/rerank", "/reranking", "/v1/reranking")

ENDPOINTS = [
    Endpoint("/v1/embeddings", openai_embeddings, error_body, "Turn texts into vectors"),
    Endpoint(
        "/embedding",
        llama_server_embeddings,
        llamacpp.error_body,
        "Turn texts into vectors (llama-server)",
        ("/embeddings",),
    ),
    Endpoint("/v1/rerank", rerank, error_body, "Order documents by how well they match a query", _RERANK),
]
