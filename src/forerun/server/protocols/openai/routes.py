"""OpenAI's chat completions, text completions and list of models."""

from contextlib import suppress

from forerun.engine import Engine
from forerun.errors import ForerunError
from forerun.host.details import details
from forerun.host.entry import ModelEntry
from forerun.server.endpoint import Endpoint, OnModel
from forerun.server.host import Host
from forerun.server.parsing import Json
from forerun.server.protocols.anthropic.models import model_info
from forerun.server.protocols.openai.chat import chat
from forerun.server.protocols.openai.shapes import error_body
from forerun.server.protocols.openai.text import complete
from forerun.server.service import Service

_TASKS = {"completion": "generate", "embedding": "embed", "rerank": "rerank"}  # by capability


def _described(
    name: str, created: int, task: str | None, loaded: bool, context: int | None, meta: Json, sees: bool
) -> Json:
    """With the fields that OpenAI's, Anthropic's and llama-server's clients each look for."""
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "forerun",
        **model_info(name, created, context, sees),
        "architecture": {"input_modalities": ["text", "image"] if sees else ["text"]},
        "max_model_len": context,
        "meta": meta,
        "task": task,
        "status": {"value": "loaded" if loaded else "unloaded"},
    }


def _served(host: Host, service: Service) -> Json:
    task = "generate" if isinstance(service.model, Engine) else service.model.task
    meta = {"n_vocab": service.vocabulary, "n_ctx": service.context, "n_ctx_train": service.context}
    return _described(service.name, host.created, task, True, service.context, meta, service.sees)


def _listed(host: Host, entry: ModelEntry) -> Json:
    """Loads nothing. Until a model has been loaded, only its options can tell its context."""
    context = host.models.context_of(entry)
    loaded, context = context is not None, context or entry.settings.get("context")
    task, trained, sees = None, None, False
    with suppress(ForerunError):  # a damaged model is listed, and says what is wrong when it is used
        found = details(entry)
        task, trained = next((_TASKS[x] for x in found.capabilities if x in _TASKS), None), found.context
        sees = "vision" in found.capabilities
        if context and trained and not loaded:
            context = min(context, trained)
    meta = {"n_ctx": context, "n_ctx_train": trained}
    return _described(entry.name, int(entry.modified) or host.created, task, loaded, context, meta, sees)


def _page(models: list[Json]) -> Json:
    first, last = (models[0]["id"], models[-1]["id"]) if models else (None, None)
    return {"object": "list", "data": models, "has_more": False, "first_id": first, "last_id": last}


def _model(host: Host, name: str) -> Json | OnModel:
    if host.only:
        return OnModel(name, lambda service: _served(host, service))
    return _listed(host, host.find(name))


def _models(host: Host) -> Json | OnModel:
    if host.only:
        return OnModel(None, lambda service: _page([_served(host, service)]))
    return _page([_listed(host, entry) for entry in host.entries()])


ENDPOINTS = [
    Endpoint("/v1/chat/completions", chat, error_body, "Answer a conversation", ("/chat/completions",)),
    Endpoint("/v1/completions", complete, error_body, "Continue text or token ids"),
    Endpoint("/v1/models", _models, error_body, "List the models", ("/models",)),
    Endpoint("/v1/models/{name:path}", _model, error_body, "Describe a model"),
]
