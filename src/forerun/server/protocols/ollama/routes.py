"""Ollama's routes."""

from collections.abc import Callable
from functools import partial
from typing import NoReturn

from forerun.server.endpoint import Endpoint
from forerun.server.errors import ApiError
from forerun.server.host import Host
from forerun.server.parsing import Json
from forerun.server.protocols.ollama import answers, embed, models
from forerun.server.protocols.ollama.writer import error_body

# Clients compare it with the release of Ollama that brought a feature, so it is Ollama's and not ours.
_VERSION = "0.24.0"
_NAME_IT = "give the model a name, with its file and settings, in forerun's models.toml"
_UPLOAD_IT = "upload the files to Hugging Face with `hf upload`"

_route = partial(Endpoint, errors=error_body)


def _version(host: Host) -> Json:
    return {"version": _VERSION}


def _lacking(what: str, instead: str) -> Callable[..., NoReturn]:
    def refuse(host: Host, name: str = "") -> NoReturn:
        raise ApiError(400, f"forerun does not {what}; {instead}")

    return refuse


ENDPOINTS = [
    _route("/api/chat", answers.chat, summary="Answer a conversation (Ollama)", ndjson=True),
    _route("/api/generate", answers.generate, summary="Answer a prompt, or fill a gap (Ollama)", ndjson=True),
    _route("/api/embed", embed.embed, summary="Embed texts (Ollama)"),
    _route("/api/embeddings", embed.embedding, summary="Embed one text (Ollama's older route)"),
    _route("/api/tags", models.tags, summary="The models on this machine (Ollama)"),
    _route("/api/ps", models.running, summary="The models in memory (Ollama)"),
    _route("/api/show", models.show, summary="A model's details and settings (Ollama)"),
    _route("/api/pull", models.pull, summary="Download a model (Ollama)", ndjson=True),
    _route("/api/delete", models.delete, summary="Delete a model from the disk (Ollama)", method="DELETE"),
    _route("/api/version", _version, summary="The release of Ollama whose API this is"),
    *(
        _route(path, _lacking(what, instead), summary=f"Refused: {instead}", method="POST")
        for path, what, instead in (
            ("/api/create", "create models", _NAME_IT),
            ("/api/copy", "copy models", _NAME_IT),
            ("/api/blobs/{name}", "take uploads", _NAME_IT),
            ("/api/push", "publish models", _UPLOAD_IT),
            ("/api/me", "sign in to publish models", _UPLOAD_IT),  # `ollama push` asks this first
        )
    ),
]
