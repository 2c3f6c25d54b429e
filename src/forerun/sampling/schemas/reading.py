"""What all readers of JSON Schemas share. Schemas come from clients, so any part may be malformed."""

from collections.abc import Mapping
from typing import Any

Schema = Mapping[str, Any]

ANY_OBJECT: Schema = {"type": "object"}
TOO_LARGE = "it is too large"
_KINDS = {str: "string", int: "number", float: "number", bool: "boolean", list: "array", dict: "object"}
_OPEN_ENDED = {"additionalProperties", "patternProperties", "anyOf", "oneOf", "allOf", "$ref", "if"}
_OPEN_ENDED |= {"dependencies", "dependentSchemas", "unevaluatedProperties", "propertyNames"}


class Unenforceable(Exception):
    """No grammar holds a value to this schema."""


def as_arguments(schema: Schema | None) -> Schema:
    """An object. One that lists its properties gets no others unless it says so, or a model invents some."""
    top: dict[str, Any] = {"properties": {}} if schema is None else dict(schema)
    if "properties" in top and not _OPEN_ENDED & set(top):
        listed = top["properties"] if isinstance(top["properties"], Mapping) else {}
        required = top["required"] if isinstance(top.get("required"), list) else []
        if all(key in listed for key in required if isinstance(key, str)):
            top["additionalProperties"] = False
    return {**top, "type": "object"}


def kind_of(value: Any) -> str:
    return _KINDS.get(type(value), "null")
