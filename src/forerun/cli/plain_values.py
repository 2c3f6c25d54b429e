"""Spares a usual command line the import of pydantic, which takes as long as a small model's loading.

typer checks every parameter with it, given or not. Values that need no check are answered here, and typer
still reads all others, so every error is its own.
"""

import re
from collections.abc import Callable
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

    def coerce(self, value: Any, param: Any, ctx: Any) -> Any:
        if value is None:
            return () if param.multiple else None
        kind = param.type_descriptor.annotation
        if param.min is None and param.max is None:
            if kind in (int, float) and type(value) is kind:  # a default
                return value
            if kind in _PLAIN and isinstance(value, str) and _PLAIN[kind].fullmatch(value):
                return kind(value)
            if kind == list[str] and isinstance(value, list) and all(map(_PLAIN[str].fullmatch, value)):
                return value
        return self._checker().coerce(value, param=param, ctx=ctx)
