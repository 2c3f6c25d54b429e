"""What a model is, from its headers alone: no weight is read and no tokenizer is built."""

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from forerun.chat.infill import GGUF_ROLES, SPELLINGS
from forerun.errors import ForerunError
from forerun.host.entry import ModelEntry
from forerun.host.hub_models import HubModels
from forerun.load.folder import read_config, read_template
from forerun.load.gguf_file import read_gguf
from forerun.load.safetensors import read_tensors
from forerun.load.sentence_files import transformer_folder
from forerun.load.text import read_file
from forerun.models import task_at
from forerun.models.registry import architecture_of
from forerun.models.sight import sees_at

_THINKS = re.compile(r"think>|enable_thinking|reasoning_content|reasoning_effort|\[THINK\]")
_CAPABILITIES = {"generate": "completion", "embed": "embedding", "rerank": "rerank"}
_COUNTS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "vocab_size": "vocab_size",
}


@dataclass(frozen=True)
class ModelDetails:
    format: Literal["gguf", "safetensors"]
    family: str  # by GGUF's name for it, if it has one
    parameters: int
    type: str  # of most of its weights, such as Q4_K_M or BF16
    context: int  # as trained; 0 if it is not stated
    width: int
    template: str | None
    capabilities: tuple[str, ...]  # completion, tools, thinking, insert and vision; or embedding; or rerank
    info: Mapping[str, Any]  # its numbers and names, under GGUF's keys
    license: str | None


def details(entry: ModelEntry) -> ModelDetails:
    """Kept for as long as the entry's digest stays the same."""
    path = Path(os.path.expanduser(entry.source))
    try:
        if not path.exists() and (cached := HubModels().entry(entry.source)):  # a hub name given to `serve`
            path = Path(cached.source)
        own = _read(path, entry.name, entry.digest)
        if "completion" not in own.capabilities:
            return own
        if (template := entry.settings.get("chat_template")) is not None:
            text = read_file(Path(file)) if os.path.isfile(file := os.path.expanduser(template)) else template
            insert = "insert" in own.capabilities
            own = replace(own, template=text, capabilities=_capabilities("generate", text, insert))
    except OSError as error:
        raise ForerunError(f"cannot read {entry.name}: {error.strerror}") from error
    # Its mmproj file may come later, and leaves the digest as it was.
    seeing = sees_at(path, entry.settings.get("mmproj"))
    return replace(own, capabilities=(*own.capabilities, "vision")) if seeing else own


@lru_cache(maxsize=1024)
def _read(path: Path, name: str, digest: str) -> ModelDetails:
    return _of_folder(path, name) if path.is_dir() else _of_gguf(path)


def _of_gguf(path: Path) -> ModelDetails:
    from gguf import GGMLQuantizationType, LlamaFileType

    metadata, tensors = read_gguf(path)
    family, values = metadata.need("general.architecture", str), metadata.values
    counts = _counts((x.type, math.prod(x.shape)) for x in tensors)
    stated = {x.value: x.name.partition("_")[2] for x in LlamaFileType if x is not LlamaFileType.GUESSED}
    file_type = metadata.get("general.file_type", int)
    most = {x.value: x.name for x in GGMLQuantizationType}.get(_commonest(counts), "unknown")
    template, tokens = (
        metadata.get("tokenizer.chat_template", str) or None,
        values.get("tokenizer.ggml.tokens"),
    )
    named = any(all(f"tokenizer.ggml.{x}_token_id" in values for x in roles) for roles in GGUF_ROLES)
    insert = named or (isinstance(tokens, list) and _fills_in(tokens.__contains__))
    info = {
        key: x for key, x in values.items() if _is_brief(x) and not key.startswith("tokenizer.chat_template")
    }
    return ModelDetails(
        format="gguf",
        family=family,
        parameters=counts.total(),
        type=most if file_type is None else stated.get(file_type, most),
        context=_count(values.get(f"{family}.context_length")),
        width=_count(values.get(f"{family}.embedding_length")),
        template=template,
        capabilities=_capabilities(task_at(path), template, insert),
        info=info | {"general.parameter_count": counts.total()},
        license=str(values.get("general.license", "")) or None,
    )


def _of_folder(outer: Path, name: str) -> ModelDetails:
    path = transformer_folder(outer)
    config = read_config(path, name)
    architecture = architecture_of(config, name)
    unread = {architecture.constants: None} if architecture.constants else {}
    tensors = read_tensors(path, {**architecture.renamed, **unread}, config.get("quantization_config"))
    counts = _counts((x.stored.name, math.prod(x.shape)) for x in tensors.values())
    family, template = next(iter(architecture.gguf), architecture.model_type), read_template(path)
    vocabulary = (path / "tokenizer.json").read_bytes()
    insert = _fills_in(lambda token: f'"{token}"'.encode() in vocabulary)
    info = {f"{family}.{key}": config[ours] for key, ours in _COUNTS.items() if _count(config.get(ours))}
    return ModelDetails(
        format="safetensors",
        family=family,
        parameters=counts.total(),
        type=_commonest(counts) or "unknown",
        context=_count(config.get("max_position_embeddings")),
        width=_count(config.get("hidden_size")),
        template=template,
        capabilities=_capabilities(task_at(outer), template, insert),
        info={"general.architecture": family, "general.parameter_count": counts.total(), **info},
        license=None,
    )


def _capabilities(task: str, template: str | None, insert: bool) -> tuple[str, ...]:
    """Going by the words in its template, since rendering that for a whole list would take seconds."""
    text = template or ""
    able = {"tools": "tools" in text, "thinking": bool(_THINKS.search(text)), "insert": insert}
    return (_CAPABILITIES[task], *(name for name in able if able[name] and task == "generate"))


def _fills_in(has: Callable[[str], bool]) -> bool:
    return any(all(map(has, tokens)) for tokens in SPELLINGS)


def _counts(sizes: Iterable[tuple[Any, int]]) -> Counter[Any]:
    counts: Counter[Any] = Counter()
    for kind, size in sizes:
        counts[kind] += size
    return counts


def _commonest(counts: Counter[Any]) -> Any:
    return max(counts, key=counts.__getitem__, default=None)


def _count(value: Any) -> int:
    return value if type(value) is int and value > 0 else 0


def _is_brief(value: Any) -> bool:
    """One value that JSON can hold."""
    return isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
