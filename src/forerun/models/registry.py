"""Finds a checkpoint's architecture among those that the modules of this package define."""

import importlib
import pkgutil
from collections.abc import Mapping
from functools import cache
from typing import Any

from forerun import models
from forerun.errors import ForerunError
from forerun.models.architecture import Architecture
from forerun.models.head import HeadFormat
from forerun.models.vision import VisionFamily


@cache
def architectures() -> dict[str, Architecture]:
    """Every family, by its model_type."""
    return _defined("ARCHITECTURE")


@cache
def head_formats() -> dict[str, HeadFormat]:
    return _defined("HEAD_FORMAT")


@cache
def vision_families() -> list[VisionFamily]:
    return _each("VISION")


def _defined(name: str) -> dict[str, Any]:
    return {x.model_type: x for x in _each(name)}


def _each(name: str) -> list[Any]:
    listed = pkgutil.iter_modules(models.__path__, "forerun.models.")
    found = (getattr(importlib.import_module(module.name), name, None) for module in listed)
    return [x for x in found if x]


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
