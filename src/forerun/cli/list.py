"""`forerun list`: the models on this machine."""

from datetime import datetime
from typing import Any

from forerun.cli.flags import Config, Json
from forerun.cli.terminal import note, write_columns, write_json
from forerun.host.entry import ModelEntry
from forerun.options import format_size


def list(*, as_json: Json = False, config: Config = None) -> None:
    """List the models on this machine: those of the hub's cache, of Ollama and of models.toml."""
    from forerun.host.catalog import Catalog

    catalog = Catalog(config)
    entries = catalog.entries()
    if as_json:
        write_json({"models": [as_listed(entry) for entry in entries]})
    elif entries:
        rows = [(x.name, format_size(x.size), x.origin, f"{_modified(x):%Y-%m-%d %H:%M}") for x in entries]
        write_columns([("NAME", "SIZE", "FROM", "MODIFIED"), *rows])
    else:
        note("there are no models yet; try `forerun pull HuggingFaceTB/SmolLM2-360M-Instruct`")
    for reason in catalog.left_out():
        note(f"left out: {reason}")


def as_listed(entry: ModelEntry) -> dict[str, Any]:
    return {
        "name": entry.name,
        "origin": entry.origin,
        "path": entry.source,
        "size": entry.size,
        "modified": _modified(entry).isoformat(timespec="seconds"),
        "digest": entry.digest,
    }


def _modified(entry: ModelEntry) -> datetime:
    return datetime.fromtimestamp(entry.modified).astimezone()
