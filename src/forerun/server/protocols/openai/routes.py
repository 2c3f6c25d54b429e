"""OpenAI's chat completions, text completions and list of models."""

from forerun.server.endpoint import Endpoint
from forerun.server.parsing import Json
from forerun.server.protocols.anthropic.models import model_info
from forerun.server.protocols.openai.chat import chat
from forerun.server.protocols.openai.shapes import error_body
from forerun.server.protocols.openai.text import complete
from forerun.server.service import Service


def _model(service: Service) -> Json:
    """With the fields that OpenAI's, Anthropic's and llama-server's clients each look for."""
    return {
        "id": service.name,
        "object": "model",
        "created": service.created,
        "owned_by": "forerun",
        **model_info(service),
        "max_model_len": service.context,
        "meta": {"n_vocab": service.vocabulary, "n_ctx": service.context, "n_ctx_train": service.context},
    }


def _models(service: Service) -> Json:
    page = {"has_more": False, "first_id": service.name, "last_id": service.name}
    return {"object": "list", "data": [_model(service)], **page}


ENDPOINTS = [
    Endpoint("/v1/chat/completions", chat, error_body, "Answer a conversation", ("/chat/completions",)),
    Endpoint("/v1/completions", complete, error_body, "Continue text or token ids"),
    Endpoint("/v1/models", _models, error_body, "List the model", ("/models",)),
    Endpoint("/v1/models/{name:path}", _model, error_body, "Describe the model, under any name"),
]
