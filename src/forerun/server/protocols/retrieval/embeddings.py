"""OpenAI's /v1/embeddings, and llama-server's /embedding."""

import base64
from collections.abc import Callable
from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, Field, StrictInt
from pydantic_core import to_json

from forerun.engine.encoder import Embeddings
from forerun.plan.blocks import Floats
from forerun.server.endpoint import PendingWork
from forerun.server.errors import ApiError
from forerun.server.lazy_json import JsonText, lazy_list
from forerun.server.limits import at_most
from forerun.server.parsing import Json, ListOf, Refusals
from forerun.server.protocols.retrieval.fields import RetrievalFields, naming_the_text
from forerun.server.service import Service
from forerun.server.task import Task

# What Cohere's, Voyage's and NVIDIA's clients call a text's part, and what models call their prompt for it.
_PROMPTS = {
    **dict.fromkeys(("query", "search_query"), ("query",)),
    **dict.fromkeys(("document", "passage", "search_document"), ("document", "passage", "corpus")),
}


class EmbeddingsBody(RetrievalFields):
    refused: ClassVar[Refusals] = {
        "embed_dtype": ("float32",),
        "endianness": ("little", "native"),
        "late_chunking": (False,),
        "output_dtype": ("float",),
    }

    input: str | ListOf[StrictInt] | ListOf[str | ListOf[StrictInt]] = Field(
        validation_alias=AliasChoices("input", "content")
    )
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, description="Keep so many of a vector's first numbers.")
    normalize: bool = Field(True, description="Scale each vector to a length of 1.")
    embd_normalize: Literal[-1, 2] = Field(2, description="llama-server's `normalize`: -1 is false.")
    prompt_name: str | None = Field(None, description="Put the model's prompt of this name before each text.")
    input_type: Literal["query", "search_query", "document", "passage", "search_document"] | None = Field(
        None, description="Takes the model's prompt for queries or for documents, if it has one."
    )

    def texts(self) -> list[str | list[int]]:
        given: Any = self.input
        return [given] if isinstance(given, str) or (given and isinstance(given[0], int)) else given


def openai_embeddings(service: Service, body: EmbeddingsBody) -> PendingWork:
    spell = _base64 if body.encoding_format == "base64" else floats

    def reply(result: Embeddings) -> Json:
        def entry(index: int) -> Json:
            return {"object": "embedding", "index": index, "embedding": spell(result.vectors[index])}

        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(result.tokens))
        data = lazy_list(entry, range(len(result.tokens)))
        return {"object": "list", "data": data, "model": service.name, "usage": usage}

    return _embed(service, body, reply)


def llama_server_embeddings(service: Service, body: EmbeddingsBody) -> PendingWork:
    """Its `embedding` is a list of vectors, since without pooling it has one for each token."""

    def reply(result: Embeddings) -> Any:
        vectors = result.vectors
        return lazy_list(lambda n: {"index": n, "embedding": floats(vectors[n : n + 1])}, range(len(vectors)))

    return _embed(service, body, reply)


def _embed(service: Service, body: EmbeddingsBody, reply: Callable[[Embeddings], Any]) -> PendingWork:
    encoder, texts = service.encoder, body.texts()
    if not texts:
        raise ApiError(400, "input is empty; give at least one text", "input", "invalid_value")
    at_most(len(texts), service.limits.inputs, "the count of inputs", "input")
    implied = next(
        (name for name in _PROMPTS.get(body.input_type or "", ()) if name in encoder.prompts), None
    )

    def run(task: Task) -> Any:
        with naming_the_text("input"):
            result = encoder.embed(
                texts,
                prompt_name=implied if body.prompt_name is None else body.prompt_name,
                dimensions=body.dimensions,
                truncate=body.truncation_to(encoder.context),
                normalize=body.normalize and body.embd_normalize == 2,
                cancelled=task.cancelled,
            )
        task.count(sum(result.tokens))
        return reply(result)

    return PendingWork(run)


def floats(values: Floats) -> JsonText:
    """Python's own spelling of floats would take longer than a small model does."""
    return JsonText(to_json(values.tolist()).decode())


def _base64(vector: Floats) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()
