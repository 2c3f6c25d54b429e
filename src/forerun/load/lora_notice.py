"""What to tell a user who gives a LoRA adapter where a model is expected."""

import logging
from pathlib import Path

from forerun.errors import ForerunError
from forerun.load.gguf_file import Metadata
from forerun.load.safetensors import shard_names
from forerun.load.text import printable, read_json

ADAPTER_CONFIG = "adapter_config.json"

_log = logging.getLogger("forerun")


def mention_adapter(folder: Path, name: str) -> None:
    """transformers applies an adapter that lies in a model's folder. Here that has to be asked for."""
    refuse_lone_adapter(folder, name)
    if (folder / ADAPTER_CONFIG).exists():
        _log.warning("%s also holds a LoRA adapter, which is applied only with --lora %s", name, name)


def refuse_lone_adapter(folder: Path, name: str) -> None:
    if (folder / ADAPTER_CONFIG).exists() and not any((folder / x).exists() for x in shard_names(folder)):
        raise _not_a_model(name, read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path"))


def refuse_adapter_file(metadata: Metadata, name: str) -> None:
    if metadata.get("general.type", str) == "adapter":
        raise _not_a_model(name, None)


def _not_a_model(name: str, base: object) -> ForerunError:
    model = f", {printable(base)}," if base and isinstance(base, str) else ""
    return ForerunError(f"{name} is a LoRA adapter; name its base model{model} and add --lora {name}")
