"""The TOML file in which a user names models, and states each one's options."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import platformdirs

from forerun.errors import ForerunError
from forerun.host.entry import Overrides, parse_keep_alive
from forerun.host.names import key_of
from forerun.load.home import home_or
from forerun.load.text import read_file
from forerun.options import Options
from forerun.sampling.params import SamplingParams

_VERSION = 1
_OWN_KEYS = ("model", "system", "keep_alive")
_MAY_BE_PATHS = ("model", "draft", "lora", "mmproj", "chat_template")  # or else names, or source
_MODELFILE = {"from": "model", "adapter": "lora", "num_ctx": "context", "num_predict": "max_tokens"}


@dataclass(frozen=True)
class NamedModel:
    """One table of the file."""

    name: str
    model: str  # a path, a hub name or the name of one of Ollama's models
    system: str | None
    overrides: Overrides


def default_config() -> Path:
    return home_or(platformdirs.user_config_path("forerun")) / "models.toml"


def read_named_models(path: Path) -> dict[str, NamedModel]:
    """By the key of each name."""
    if sys.version_info >= (3, 11):  # imported here, since most users have no such file
        import tomllib
    else:
        import tomli as tomllib

    try:
        content = tomllib.loads(read_file(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ForerunError(f"{path} is not valid TOML: {error}") from error
    if (version := content.pop("version", 1)) != _VERSION or type(version) is not int:
        raise ForerunError(f"{path} has version {version!r}, and this forerun reads `version = {_VERSION}`")
    tables = content.pop("models", {})
    if content or not isinstance(tables, dict):
        stray = next(iter(content), "models")
        raise ForerunError(f"{path}: {stray!r} is out of place; each model is a table, [models.NAME]")
    named: dict[str, NamedModel] = {}
    for name, table in tables.items():
        try:
            model = _named(name, table, path.absolute().parent)
            if (first := named.setdefault(key_of(name), model)) is not model:
                raise ForerunError(f"it is the same name as {first.name!r}")
        except ForerunError as error:
            raise ForerunError(f"{path}, model {name!r}: {error}") from error
    return named


def _named(name: str, table: Any, folder: Path) -> NamedModel:
    if not name.isprintable() or name.split() != [name]:
        raise ForerunError("a name must be one word")
    if not isinstance(table, dict):
        raise ForerunError("it must be a table, [models.NAME], with the key `model` below that")
    option_names, sampling_names = _names(Options), _names(SamplingParams)
    for key, value in table.items():
        if key not in (known := [*_OWN_KEYS, *option_names, *sampling_names]):
            raise _unknown(name, key, value, known)
    if not isinstance(table.get("model"), str) or not table["model"]:
        raise ForerunError("it needs `model`: a path, a hub name or the name of one of Ollama's models")
    if not isinstance(system := table.get("system"), str | None):
        raise ForerunError(f"system must be text, not {system!r:.60}")
    table = table | {key: _from(folder, key, table[key]) for key in _MAY_BE_PATHS if key in table}
    if isinstance(table.get("draft_costs"), str):  # which is written if it is missing
        table["draft_costs"] = os.path.join(folder, os.path.expanduser(table["draft_costs"]))
    options, sampling = _among(table, option_names), _among(table, sampling_names)
    Options(**options), SamplingParams(**sampling)  # each checks its own
    keep_alive = parse_keep_alive(table["keep_alive"]) if "keep_alive" in table else None
    return NamedModel(name, table["model"], system, Overrides(options, sampling, keep_alive))


def _unknown(name: str, key: str, value: Any, known: list[str]) -> ForerunError:
    if isinstance(value, dict) and "model" in value:
        return ForerunError(f'a name with a dot needs quotes, as in [models."{name}.{key}"]')
    if isinstance(value, dict) and key in ("options", "sampling", "parameters"):
        return ForerunError(f"there is no table {key!r}; put its keys beside `model`")
    close = get_close_matches(_MODELFILE.get(key.lower(), key.lower()), known, n=1)
    return ForerunError(f"there is no key {key!r}" + (f"; did you mean {close[0]!r}?" if close else ""))


def _from(folder: Path, key: str, value: Any) -> Any:
    """A path as seen from the file's folder. What is no path stays as it is."""
    if key == "draft" and isinstance(value, list):
        return [_from(folder, "a draft", item) for item in value]
    if not isinstance(value, str):
        raise ForerunError(f"{key} must be text, not {value!r:.60}")
    path = os.path.join(folder, os.path.expanduser(value))
    is_path = value.startswith(("./", "../", "~")) or (value.endswith(".gguf") and ":" not in value)
    return os.path.abspath(path) if is_path or (value and os.path.exists(path)) else value


def _names(group: Any) -> list[str]:
    return [item.name for item in fields(group) if "spec" in item.metadata]


def _among(table: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key in names}
