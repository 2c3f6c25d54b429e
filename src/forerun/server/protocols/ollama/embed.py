"""/api/embed, and the older /api/embeddings."""

from functools import partial

from pydantic import Field

from forerun.engine.encoder import Embeddings
from forerun.errors import ContextOverflowError
from forerun.server.endpoint import PendingWork
from forerun.server.errors import ApiError
from forerun.server.lazy_json import lazy_list
from forerun.server.limits import at_most
from forerun.server.parsing import Body, Json, ListOf
from forerun.server.protocols.ollama.bodies import Loading
from forerun.server.protocols.ollama.writer import durations
from forerun.server.protocols.retrieval.embeddings import floats
from forerun.server.service import Service
from forerun.server.task import Task


class EmbedOptions(Body):
    num_ctx: int = Field(default=0, ge=0, description="The most tokens of a text; 0 is the context.")


class OllamaEmbedBody(Loading):
    input: str | ListOf[str] = Field("", description="An empty one only loads the model.")
    truncate: bool = Field(True, description="Keep the start of a text that is too long.")
    dimensions: int = Field(0, ge=0, description="Keep so many of a vector's first numbers; 0 keeps all.")
    options: EmbedOptions = Field(default_factory=EmbedOptions)


class OllamaEmbeddingBody(Loading):
    prompt: str = Field("", description="An empty one only loads the model.")
    options: EmbedOptions = Field(default_factory=EmbedOptions)


def embed(service: Service, body: OllamaEmbedBody) -> PendingWork:
    texts = [body.input] if body.input and isinstance(body.input, str) else list(body.input)
    at_most(len(texts), service.limits.inputs, "the count of inputs", "input")
    most = min(body.options.num_ctx or service.context, service.context)
    run = partial(
        service.encoder.embed,
        texts,
        dimensions=body.dimensions or None,
        truncate=body.truncate and most,
        normalize=True,
    )

    def reply(task: Task) -> Json:
        found = _checked(run, body.options, task)
        vectors = lazy_list(lambda row: floats(found.vectors[row]), range(len(texts)))
        counts = {**durations(service), "prompt_eval_count": sum(found.tokens)}
        return {"model": body.model, "embeddings": vectors, **counts}

    return PendingWork(reply)


def embedding(service: Service, body: OllamaEmbeddingBody) -> PendingWork:
    run = partial(service.encoder.embed, [body.prompt] if body.prompt else [])
    return PendingWork(lambda task: {"embedding": _checked(run, body.options, task).vectors.ravel().tolist()})


def _checked(run: "partial[Embeddings]", options: EmbedOptions, task: Task) -> Embeddings:
    opening = "the input length exceeds the context length"  # Ollama's words, which clients look for
    try:
        found = run(cancelled=task.cancelled)
    except ContextOverflowError as error:
        raise ApiError(400, f"{opening}: {error}") from None
    task.count(sum(found.tokens))
    if 0 < options.num_ctx < (longest := max(found.tokens, default=0)):
        raise ApiError(400, f"{opening}: a text has {longest} tokens, and num_ctx is {options.num_ctx}")
    return found
