"""The models of an Ollama store, which are used where they lie. Nothing here writes.

A store has a manifest at manifests/HOST/NAMESPACE/MODEL/TAG, whose layers name files under blobs/.
"""

import glob
import hashlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from forerun.errors import ForerunError
from forerun.host.details import details
from forerun.host.entry import GO_TEMPLATE_ONLY, ModelEntry
from forerun.host.files import check_runnable
from forerun.host.go_template import as_jinja
from forerun.host.names import key_of
from forerun.load.text import parse_json, printable, read_file
from forerun.sampling.params import SamplingParams

# A user's own store, and those of the Linux service as Ollama's installer and the distributions set it up.
_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models", "/var/lib/ollama")
_LAYER = "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})")
_ROLES = ("system", "user", "assistant")
_REPEAT_WINDOW = 64  # tokens that Ollama's penalties see unless a model says otherwise
_PENALTIES = {"repeat_penalty", "presence_penalty", "frequency_penalty"}
_UNSET: dict[str, tuple[Any, ...]] = {"num_predict": (-2, -1, 0), "seed": (-1,), "tfs_z": (1,), "stop": ([],)}
# These say how Ollama uses the machine, or what it keeps of a context that is full.
_NEEDLESS = (
    *("num_keep", "num_batch", "main_gpu", "num_thread", "num_gqa", "numa", "low_vram", "f16_kv"),
    *("use_mmap", "use_mlock", "penalize_newline"),
)


class OllamaStore:
    def names(self) -> Iterator[str]:
        return (name for name, _ in _manifests())

    def entry(self, name: str) -> ModelEntry | None:
        key = key_of(name)
        return next((_read(own, path) for own, path in _manifests() if key_of(own) == key), None)


def unreadable_stores() -> list[Path]:
    """Those behind a folder that this user may not enter, as the service's usually is."""
    denied = []
    for store in _stores():
        try:
            os.listdir(store / "manifests")
        except PermissionError:
            denied.append(store)
        except OSError:
            pass
    return denied


def _stores() -> list[Path]:
    named = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")
    return [Path(os.path.expanduser(x)) for x in ([named] if named else _STORES)]


def _manifests() -> Iterator[tuple[str, Path]]:
    """Each under the shortest name that `ollama list` would show."""
    for store in _stores():
        for found in sorted(glob.glob("*/*/*/*", root_dir=store / "manifests")):  # which skips hidden files
            path = store / "manifests" / found
            *places, model, tag = path.parts[-4:]
            if places[0] == "registry.ollama.ai":
                places = [] if places[1] == "library" else places[1:]
            yield "/".join([*places, f"{model}:{tag}"]), path


def _read(name: str, path: Path) -> ModelEntry:
    data = path.read_bytes()
    layers = _layers(name, path, data)
    if "model" not in layers:
        raise ForerunError(f"{name} has no GGUF weights in Ollama's store, as a cloud or MLX model has none")
    if len(layers["model"]) > 1 or len(layers.get("adapter", ())) > 1:
        raise ForerunError(f"{name} has several files of weights or adapters, and forerun takes one of each")
    [weights] = layers["model"]
    check_runnable(weights, name)
    entry = ModelEntry(
        name,
        str(weights),
        "ollama",
        size=sum(file.stat().st_size for files in layers.values() for file in files),
        modified=path.stat().st_mtime,
        digest=hashlib.sha256(data).hexdigest(),
    )
    own = details(entry)
    params = parse_json(read_file(layers["params"][-1]), f"{name}'s params") if "params" in layers else {}
    settings: dict[str, Any] = {"lora": str(layers["adapter"][0])} if "adapter" in layers else {}
    if "projector" in layers:
        settings["mmproj"] = str(layers["projector"][0])
    if type(context := params.pop("num_ctx", None)) is int and context > 0:
        settings["context"] = min(context, own.context or context)  # as Ollama does
    if type(layers_on_gpu := params.pop("num_gpu", None)) is int and layers_on_gpu >= 0:
        settings["gpu_layers"] = layers_on_gpu
    sampling, ignored = _sampling(params)
    notes = [f"{name} sets {printable(key)}, which forerun does not follow" for key in ignored]
    if own.template is None and "completion" in own.capabilities and (go := _go_template(layers)):
        if template := as_jinja(go):
            settings["chat_template"] = template
        else:
            notes.append(f"{name} {GO_TEMPLATE_ONLY}")
    return replace(
        entry,
        settings=settings,
        system=(read_file(layers["system"][-1]) or None) if "system" in layers else None,
        messages=_messages(name, layers["messages"][-1]) if "messages" in layers else (),
        sampling=sampling,
        notes=tuple(notes),
    )


def _layers(name: str, path: Path, data: bytes) -> dict[str, list[Path]]:
    """The blobs of each kind, such as model or params."""
    listed = parse_json(data, str(path)).get("layers") or []
    if not isinstance(listed, list):
        raise ForerunError(f"{path} is not one of Ollama's manifests")
    layers: dict[str, list[Path]] = {}
    for layer in listed:
        if not isinstance(layer, dict) or not (digest := _DIGEST.fullmatch(str(layer.get("digest")))):
            raise ForerunError(f"{path} is not one of Ollama's manifests")
        blob = path.parents[4] / "blobs" / f"sha256-{digest[1]}"
        if not blob.is_file() or blob.stat().st_size != layer.get("size"):
            raise ForerunError(f"{name} is incomplete in Ollama's store; run `ollama pull {name}` again")
        layers.setdefault(str(layer.get("mediaType")).removeprefix(_LAYER), []).append(blob)
    return layers


def _sampling(params: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """By our names, and the names of those that cannot be followed."""
    known = {item.name for item in fields(SamplingParams)}
    sampling, ignored = dict[str, Any](), list[str]()
    for key, value in params.items():
        if key in _NEEDLESS or value in _UNSET.get(key, ()):
            continue
        setting = {"max_tokens" if key == "num_predict" else key: value}
        try:
            if setting.keys() <= known:
                SamplingParams(**setting)
                sampling |= setting
                continue
        except ForerunError:
            pass
        ignored.append(key)
    if _PENALTIES & sampling.keys():
        sampling.setdefault("repeat_last_n", _REPEAT_WINDOW)
    return sampling, ignored


def _go_template(layers: dict[str, list[Path]]) -> str | None:
    """None if it has none, or the one that passes the prompt through."""
    files = layers.get("template") or layers.get("prompt")
    source = read_file(files[-1]) if files else ""
    return None if "".join(source.split()) in ("", "{{.Prompt}}") else source


def _messages(name: str, path: Path) -> tuple[dict[str, str], ...]:
    try:
        turns = tuple({"role": x["role"], "content": x["content"]} for x in json.loads(read_file(path)))
    except (ValueError, TypeError, KeyError, RecursionError):
        turns = ({},)
    if not all(x.get("role") in _ROLES and isinstance(x["content"], str) for x in turns):
        raise ForerunError(f"{name}'s messages are not a list of roles and texts; create the model again")
    return turns
