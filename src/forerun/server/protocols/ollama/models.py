"""The models on this machine and in memory, as Ollama lists, shows, pulls and deletes them."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from starlette.responses import Response

from forerun.errors import ForerunError
from forerun.host.details import ModelDetails, details
from forerun.host.entry import ModelEntry
from forerun.host.pull import PullProgress
from forerun.server.endpoint import PendingWork
from forerun.server.host import Host
from forerun.server.parsing import Json
from forerun.server.protocols.ollama.bodies import Named
from forerun.server.protocols.ollama.writer import timestamp
from forerun.server.task import Task

_FOR_EVER = 2**63 / 1e9  # seconds: Go's longest duration, which Ollama's clients show as "Forever"
_OLLAMAS_NAMES = {"context": "num_ctx", "max_tokens": "num_predict"}
# Continue looks for these words of a Go template to tell what a model can do.
_TEMPLATE_WORDS = {"insert": ".Suffix", "tools": ".Tools"}


class PullBody(Named):
    stream: bool = True


def tags(host: Host) -> Json:
    return {
        "models": [
            _listing(entry) | {"modified_at": timestamp(entry.modified), "size": entry.size}
            for entry in host.entries()
        ]
    }


def running(host: Host) -> Json:
    return {
        "models": [
            _listing(model.entry)
            | {
                "size": model.size,
                "size_vram": model.on_gpu,
                "expires_at": timestamp(min(model.expires, time.time() + _FOR_EVER)),
                "context_length": model.context,
            }
            for model in sorted(host.loaded(), key=lambda model: -model.expires)
        ]
    }


def show(host: Host, body: Named) -> Json:
    entry = host.find(body.model)
    found, parameters = details(entry), list(_parameters(entry))
    words = " ".join(word for name, word in _TEMPLATE_WORDS.items() if name in found.capabilities)
    modelfile = [f"FROM {_tagged(entry.name)}", *(f"PARAMETER {name} {x}" for name, x in parameters)]
    optional = {
        "parameters": "\n".join(f"{name:30} {value}" for name, value in parameters),
        "system": entry.system,
        "messages": [dict(message) for message in entry.messages],
        "license": found.license,
    }
    return {
        "modelfile": "\n".join([*modelfile, *([f'SYSTEM """{entry.system}"""'] if entry.system else []), ""]),
        "template": (found.template or "{{ .Prompt }}") + (f"{{#- Takes {words} #}}" if words else ""),
        **{name: value for name, value in optional.items() if value},
        "details": _summary(found),
        "model_info": dict(found.info),
        "capabilities": found.capabilities,
        "modified_at": timestamp(entry.modified),
    }


def pull(host: Host, body: PullBody) -> PendingWork:
    def run(task: Task) -> Json:
        def report(progress: PullProgress) -> None:
            if progress.status != "success":
                line = {name: getattr(progress, name) for name in ("status", "digest", "total", "completed")}
                task.send({name: value for name, value in line.items() if value is not None})

        host.catalog.pull(body.model, report, task.cancelled)
        return {"status": "success"}

    return PendingWork(run, body.stream)


def delete(host: Host, body: Named) -> Response:
    host.remove(body.model)
    return Response()


def _tagged(name: str) -> str:
    """Open WebUI adds the tag to a name that has none, and then looks for that in the list."""
    return name if ":" in name else f"{name}:latest"


def _listing(entry: ModelEntry) -> Json:
    name = _tagged(entry.name)
    listing: Json = {"name": name, "model": name, "digest": entry.digest, "details": {}}
    with suppress(ForerunError):  # a damaged model stays on the list, so that it can be deleted
        found = details(entry)
        listing |= {"details": _summary(found), "capabilities": found.capabilities}
    return listing


def _summary(found: ModelDetails) -> Json:
    return {
        "parent_model": "",
        "format": found.format,
        "family": found.family,
        "families": [found.family],
        "parameter_size": _rounded(found.parameters),
        "quantization_level": found.type,
        "context_length": found.context,
        "embedding_length": found.width,
    }


def _rounded(count: int) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.1f}B"
    return f"{count / 1e6:.2f}M" if count >= 1e6 else f"{count / 1e3:.0f}K"


def _parameters(entry: ModelEntry) -> Iterator[tuple[str, str]]:
    """What is stated for the model, with a line for each stop string."""
    stated: dict[str, Any] = {"context": entry.settings.get("context"), **entry.sampling}
    for name, given in stated.items():
        for value in given if isinstance(given, list | tuple) else [given]:
            if isinstance(value, str | int | float):
                yield _OLLAMAS_NAMES.get(name, name), json.dumps(value, ensure_ascii=False)
