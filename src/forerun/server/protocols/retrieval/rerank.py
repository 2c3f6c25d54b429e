"""Reranking in Jina's and Cohere's shape, which llama-server and vLLM answer too, and in TEI's."""

import secrets
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from forerun.server.endpoint import PendingWork
from forerun.server.errors import ApiError
from forerun.server.limits import at_most
from forerun.server.parsing import Body, Json, ListOf, Refusals, aliased
from forerun.server.protocols.retrieval.fields import RetrievalFields, naming_the_text
from forerun.server.service import Service
from forerun.server.task import Task


class RankedDocument(Body):
    refused: ClassVar[Refusals] = {"image": ()}

    text: str


class RerankBody(RetrievalFields):
    refused: ClassVar[Refusals] = {
        "max_chunks_per_doc": (1,),
        "max_tokens_per_doc": (0,),
        "rank_fields": (["text"], []),
    }

    query: str
    documents: ListOf[str | RankedDocument] | None = None
    texts: ListOf[str] | None = Field(
        None, description="In place of `documents`, for a reply in TEI's shape."
    )
    top_n: int = aliased(0, "top_n", "top_k", ge=0, description="How many of the best to list; 0 lists all.")
    return_documents: bool = aliased(False, "return_documents", "return_text")
    raw_scores: bool = Field(False, description="Logits, where TEI's shape would have probabilities.")


def rerank(service: Service, body: RerankBody) -> PendingWork:
    encoder, tei = service.encoder, body.texts is not None
    if tei == (body.documents is not None):
        raise ApiError(400, "give either documents or texts", "documents", "missing_required_parameter")
    if body.raw_scores and encoder.probabilities:
        message = f"raw_scores is not supported: {service.name} scores with probabilities; leave it out"
        raise ApiError(400, message, "raw_scores", "unsupported_parameter")
    field, documents = ("texts", body.texts or []) if tei else ("documents", body.documents or [])
    at_most(len(documents), service.limits.inputs, f"the count of {field}", field)
    texts = [document if isinstance(document, str) else document.text for document in documents]

    def run(task: Task) -> Any:
        with naming_the_text(field):
            truncate = body.truncation_to(encoder.context)
            scores, tokens = encoder.rerank(body.query, texts, truncate=truncate, cancelled=task.cancelled)
        task.count(sum(tokens))
        order = np.argsort(-scores, kind="stable")[: min(body.top_n, len(texts)) or None].tolist()
        if tei:
            squashed = not (body.raw_scores or encoder.probabilities)
            shown = 1 / (1 + np.exp(-scores.astype(np.float64).clip(-700))) if squashed else scores
            return [{"index": n, "score": float(shown[n])} | _text(body, texts[n]) for n in order]
        results = [
            {"index": n, "relevance_score": float(scores[n])} | _document(body, documents[n]) for n in order
        ]
        return {
            "id": f"rerank-{secrets.token_hex(12)}",
            "object": "list",
            "model": service.name,
            "results": results,
            "data": results,  # Voyage's name, which Continue reads from an OpenAI-compatible server
            "usage": dict.fromkeys(("prompt_tokens", "total_tokens"), sum(tokens)),
        }

    return PendingWork(run)


def _text(body: RerankBody, text: str) -> Json:
    return {"text": text} if body.return_documents else {}


def _document(body: RerankBody, document: str | RankedDocument) -> Json:
    if not body.return_documents:
        return {}
    return {"document": {"text": document} if isinstance(document, str) else document.model_dump()}
