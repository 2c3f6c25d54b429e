"""Finds a checkpoint's architecture among those that the modules of this package define."""

import importlib
import pkgutil
from collections.abc import Mapping
from functools import cache
from typing import Any

from forerun import models
from forerun.errors import ForerunError
from forerun.models.architecture import Architecture


@cache
def architectures() -> dict[str, Architecture]:
    """Every family, by its model_type."""
    listed = pkgutil.iter_modules(models.__path__, "forerun.models.")
    modules = (importlib.import_module(module.name) for module in listed)
    return {x.ARCHITECTURE.model_type: x.ARCHITECTURE for x in modules if hasattr(x, "ARCHITECTURE")}


def architecture_of(config: Mapping[str, Any], model: str) -> Architecture:
    return _among(architectures(), config.get("model_type"), model)


def gguf_architecture(kind: str, model: str) -> Architecture:
    return _among({name: x for x in architectures().values() for name in x.gguf}, kind, model)


def _among(known: Mapping[str, Architecture], kind: Any, model: str) -> Architecture:
    if not isinstance(kind, str) or kind not in known:
        raise ForerunError(
            f"{model} has the architecture {kind!r:.60}, which forerun lacks; it runs {', '.join(known)}"
        )
    return known[kind]
