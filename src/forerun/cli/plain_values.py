"""Spares a usual command line the import of pydantic, which takes as long as a small model's loading.

typer checks every parameter with it, given or not. Values that need no check are answered here, and typer
still reads all others, so every error is its own.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

_PLAIN = {
    str: re.compile(r"[^\ud800-\udfff]*"),
    int: re.compile(r"[0-9]{1,18}"),
    float: re.compile(r"[0-9]{1,18}(\.[0-9]+)?"),
}


def pass_plain_values(command: Any) -> None:
    """With a typer that checks values in another way, this does nothing."""
    for parameter in command.get_params(command.context_class(command, **command.context_settings)):
        if hasattr(parameter, "get_runtime_param"):
            parameter.get_runtime_param = partial(_Shortcut, parameter.get_runtime_param)


class _Shortcut:
    def __init__(self, checker: Callable[[], Any]) -> None:
        self._checker = checker

    def __getattr__(self, name: str) -> Any:
        return getattr(self._checker(), name)

    def coerce(self, value: Any, *others: Any, **named: Any) -> Any:
        with suppress(AttributeError, KeyError, ValueError):  # the first two, if typer's insides have changed
            return _plain(value, named["param"])
        return self._checker().coerce(value, *others, **named)


def _plain(value: Any, parameter: Any) -> Any:
    if value is None:
        return () if parameter.multiple else None
    kind = parameter.type_descriptor.annotation
    if parameter.min is None and parameter.max is None:
        if kind in (int, float) and type(value) is kind:  # a default
            return value
        if kind in _PLAIN and isinstance(value, str) and _PLAIN[kind].fullmatch(value):
            return kind(value)
        if kind == list[str] and isinstance(value, list) and all(map(_PLAIN[str].fullmatch, value)):
            return value
    raise ValueError("it needs checking")
