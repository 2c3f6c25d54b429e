"""Gives a value between tags its type. Nothing but the tool's schema tells 7 from "7" there."""

from contextlib import suppress
from typing import Any

from pydantic_core import SchemaError

from forerun.sampling.schemas.reading import Schema, Unenforceable
from forerun.sampling.schemas.shapes import Parts, Shapes, ValueShape
from forerun.sampling.schemas.strings import Limits

_UNREADABLE = (Unenforceable, RecursionError, SchemaError)  # such a schema has no grammar, and says nothing


class ArgumentTypes:
    """For one call. It reads the schema as the grammar does."""

    def __init__(self, schema: Schema) -> None:
        self._shapes = Shapes(schema, lambda what: None)
        self._objects: list[ValueShape] = []  # the schema's alternatives that the arguments so far fit
        with suppress(*_UNREADABLE):
            self._objects = [shape for shape in self._shapes.of((schema,)) if shape.kind == "object"]

    def is_string(self, key: str, flagged: bool) -> bool:
        """Whether it is one whatever its text. `flagged` says that the model has called it one."""
        with suppress(*_UNREADABLE):
            shapes = [shape for parts in self._schemas(key) for shape in self._shapes.of(parts)]
            strings = [shape for shape in shapes if shape.kind == "string"]
            free = flagged and any(x.values is None and x.limits == Limits() for x in strings)
            return free or 0 < len(strings) == len(shapes)
        return flagged

    def takes_strings(self, key: str) -> bool:
        with suppress(*_UNREADABLE):
            return any(x.kind == "string" for parts in self._schemas(key) for x in self._shapes.of(parts))
        return True

    def allows(self, key: str, value: Any) -> bool:
        with suppress(*_UNREADABLE):
            return any(self._shapes.allows(parts, value) for parts in self._schemas(key))
        return True

    def narrow(self, key: str, value: Any) -> None:
        """One argument may choose the alternative that gives the next its type."""
        if len(self._objects) > 1:
            with suppress(*_UNREADABLE):
                fitting = [x for x in self._objects if self._shapes.allows(x.member(key), value)]
                self._objects = fitting or self._objects

    def _schemas(self, key: str) -> list[Parts]:
        """An alternative that lists the key counts for more than one that only lets it pass."""
        objects = [shape for shape in self._objects if key in shape.names] or self._objects
        found = [shape.member(key) for shape in objects]
        return [parts for parts in found if self._shapes.of(parts)] or [()]
