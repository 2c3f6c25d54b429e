"""From the name that a user gives to a checkpoint, read as its architecture says."""

import os
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from forerun.errors import ForerunError
from forerun.load import Checkpoint
from forerun.load.folder import open_folder, read_config
from forerun.load.gguf import gguf_checkpoint
from forerun.load.gguf_file import Metadata, TensorInfo, read_gguf
from forerun.load.gguf_pipeline import gguf_pipeline
from forerun.load.hub import cached, cached_gguf, fetch, fetch_gguf
from forerun.load.lora_notice import mention_adapter, refuse_adapter_file
from forerun.load.pipeline import Pipeline, Task
from forerun.load.safetensors import read_constants
from forerun.load.sentence_files import (
    model_class,
    module_files,
    module_tensors,
    read_pipeline,
    transformer_folder,
)
from forerun.load.text import read_json
from forerun.models import mtp, mtp_file
from forerun.models.architecture import Architecture
from forerun.models.encoding import HEADLESS_NAMES
from forerun.models.head import HeadFormat
from forerun.models.registry import architecture_of, gguf_architecture, head_formats

HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
HUB_GGUF = re.compile(r"(\w[\w.-]*/\w[\w.-]*):(\w[\w./-]*)", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".bin", ".json", ".pt", ".pth")


def open_checkpoint(
    model: str | os.PathLike[str], target: Checkpoint | None = None, cached_only: bool = False
) -> Checkpoint:
    """Describe a hub model, a folder of safetensors or a GGUF file. No weight is read.

    As a draft for `target` it may be a head, which then has its `HeadFormat`'s model_type.
    With `cached_only` the network is never used, and a hub name that the cache lacks raises HubError.
    """
    if not isinstance(model, str | os.PathLike):
        raise ForerunError(f"a model is a hub name, a folder or a GGUF file, not {model!r}")
    name = os.fspath(model)
    if not name:
        raise ForerunError("the model's name is empty; give a hub name, a folder or a GGUF file")
    path = os.path.expanduser(name)
    try:
        if os.path.isdir(path):
            return _open_folder(Path(path), name, target)
        if os.path.exists(path):
            return _open_gguf(Path(path), name, target)
        check = partial(check_gguf, name=name, target=target)
        if isinstance(model, str) and (tagged := HUB_GGUF.fullmatch(name)):
            repository, tag = tagged.groups()
            found = cached_gguf(repository, tag) if cached_only else fetch_gguf(repository, tag, check)
            return _open_gguf(found, name, target)
        if isinstance(model, str) and HUB_NAME.fullmatch(name) and not name.lower().endswith(_FILE_SUFFIXES):
            required = partial(required_files, name=name, target=target)
            found = cached(name, required) if cached_only else fetch(name, required, check)
            return _open_folder(found, name, target) if found.is_dir() else _open_gguf(found, name, target)
    except OSError as error:
        raise ForerunError(f"cannot read {error.filename or name}: {error.strerror}") from error
    raise ForerunError(
        f"{name}: no such file or folder; give a hub name (owner/model), a folder or a GGUF file"
    )


def task_at(path: Path) -> Task:
    """What the model in this folder or GGUF file is for. Neither its weights nor its tokenizer is read."""
    name = str(path)
    if path.is_dir():
        config = read_config(transformer_folder(path), name)
        pipeline = _pipeline(path, config, architecture_of(config, name))
    else:
        pipeline = _gguf_pipeline(*read_gguf(path), name)
    return pipeline.task if pipeline else "generate"


def required_files(folder: Path, name: str, target: Checkpoint | None = None) -> list[str]:
    """The files that a model needs beside its config and weights. A model that we lack is refused here."""
    if kind := head_format_of(folder):
        _target_of_head(name, kind, target)
        return []
    architecture = architecture_of(read_config(folder, name), name)
    return ["tokenizer.json", *(module_files(folder) if architecture.encoder else ())]


def _open_folder(folder: Path, name: str, target: Checkpoint | None) -> Checkpoint:
    mention_adapter(folder, name)
    if (kind := head_format_of(folder)) and kind.open:
        return kind.open(folder, name, _target_of_head(name, kind, target))
    outer, folder = folder, transformer_folder(folder)
    stated = read_config(folder, name)
    architecture, layers = architecture_of(stated, name), stated.get("num_hidden_layers")
    pipeline = _pipeline(outer, stated, architecture)
    renamed, constants = dict(architecture.renamed), architecture.constants
    if pipeline:
        renamed |= HEADLESS_NAMES
    if (
        architecture.head_is_next_layer
        and type(layers) is int
        and stated.get("num_nextn_predict_layers") != 0
    ):
        renamed = {rf"^model\.layers\.{layers}\.": mtp.BLOCK, **renamed}
    if constants:
        renamed[constants] = None
    checkpoint = open_folder(folder, name, renamed, pipeline)
    if pipeline:
        checkpoint = replace(checkpoint, tensors={**checkpoint.tensors, **module_tensors(outer, pipeline)})
    config = {**checkpoint.config, **(read_constants(folder, constants) if constants else {})}
    return replace(checkpoint, config=config, unquantized=architecture.unquantized)


def _pipeline(folder: Path, config: dict[str, Any], architecture: Architecture) -> Pipeline | None:
    """With no files of sentence-transformers, it is what that library would make of the model."""
    if architecture.encoder is None:
        return None
    folder = folder.absolute()
    title = folder.parents[1].name if folder.parent.name == "snapshots" else folder.name  # in the hub's cache
    implied, kind = None, model_class(config)
    if kind.endswith("ForSequenceClassification"):
        implied = Pipeline(task="rerank")
    elif architecture.plan is None or (config.get("use_bidirectional_attention") and kind.endswith("Model")):
        implied = Pipeline(task="embed", pooling=("mean",))
    elif architecture.rerankers and re.search(architecture.rerankers, title):
        implied = Pipeline(task="rerank", answers=("yes", "no"))
    return read_pipeline(folder, config, implied)


def _gguf_pipeline(metadata: Metadata, entries: list[TensorInfo], name: str) -> Pipeline | None:
    kind = metadata.need("general.architecture", str)
    architecture = gguf_architecture(kind, name)
    return gguf_pipeline(metadata, entries, architecture.gguf[kind]) if architecture.encoder else None


def check_gguf(kind: str, name: str, target: Checkpoint | None = None) -> None:
    """Refuses a file by its architecture, before it is downloaded."""
    if head := _gguf_head_format(kind):
        _target_of_head(name, head, target)
    else:
        gguf_architecture(kind, name)


def _open_gguf(path: Path, name: str, target: Checkpoint | None) -> Checkpoint:
    metadata, entries = read_gguf(path)
    refuse_adapter_file(metadata, name)
    kind = metadata.need("general.architecture", str)
    if head := _gguf_head_format(kind):
        opened = head.gguf[kind](name, metadata, entries, _target_of_head(name, head, target))
        return replace(opened, path=path)
    architecture = gguf_architecture(kind, name)
    apart = mtp_file.holds_only_a_head(entries)
    tokenizer = _target_of_head(name, mtp_file.HEAD_FORMAT, target).tokenizer if apart else None
    pipeline = _gguf_pipeline(metadata, entries, name)
    checkpoint = gguf_checkpoint(name, metadata, entries, architecture.gguf[kind], tokenizer, pipeline)
    config = {"model_type": architecture.model_type, **checkpoint.config}
    checkpoint = replace(checkpoint, config=config, path=path, unquantized=architecture.unquantized)
    return mtp_file.as_head(checkpoint) if apart else checkpoint


def head_format_of(folder: Path) -> HeadFormat | None:
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    return next((kind for kind in head_formats().values() if kind.recognises(config)), None)


def _gguf_head_format(architecture: str) -> HeadFormat | None:
    return next((kind for kind in head_formats().values() if architecture in kind.gguf), None)


def _target_of_head(name: str, kind: HeadFormat, target: Checkpoint | None) -> Checkpoint:
    if target is None:
        raise ForerunError(f"{name} is {kind.title}, not a model; give it as the draft of its target")
    return target
