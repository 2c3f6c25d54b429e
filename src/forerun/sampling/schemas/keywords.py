"""Sorts a schema's keywords into those that a grammar can enforce, and those that are eased away."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from forerun.sampling.schemas.reading import Schema

KINDS = ("string", "number", "boolean", "null", "array", "object")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
UNBOUNDED = 1 << 24  # characters, items or properties: more than any answer holds
_UNSUPPORTED = {"not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas"}
_UNSUPPORTED |= {"unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"}


def _is(*kinds: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, kinds)


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


_WELL_FORMED: dict[str, Callable[[Any], bool]] = {
    "type": lambda x: isinstance(x, list) and all(name in (*KINDS, "integer") for name in x),
    "required": lambda x: isinstance(x, list) and all(isinstance(name, str) for name in x),
    "multipleOf": lambda x: _is_number(x) and x > 0,
    "uniqueItems": _is(bool),
    **dict.fromkeys(BOUNDS, _is_number),
    **dict.fromkeys(["minLength", "minItems", "minProperties"], lambda x: _is_count(x) and x < UNBOUNDED),
    **dict.fromkeys(["maxLength", "maxItems", "maxProperties"], _is_count),
    **dict.fromkeys(["$ref", "pattern", "format"], _is(str)),
    **dict.fromkeys(["enum", "allOf", "anyOf", "oneOf", "prefixItems"], _is(list)),
    **dict.fromkeys(["properties", "patternProperties"], _is(Mapping)),
    **dict.fromkeys(["items", "additionalProperties", "propertyNames"], _is(Mapping, bool)),
}


def cleaned(schema: Schema, ease: Callable[[str], None]) -> dict[str, Any]:
    """The keywords that can be enforced, as draft 2020-12 has them. `type` is a list, and `const` an enum."""
    node = dict(schema)
    if isinstance(node.get("type"), str):
        node["type"] = [node["type"]]
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
    for plain, exclusive in zip(BOUNDS[:2], BOUNDS[2:], strict=True):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and plain in node:
            node[exclusive] = node.pop(plain)
    if node.get("not") in ({}, True):  # Zod's way to say "never"
        return {"type": []}
    kept = {}
    for word, value in node.items():
        if word in _UNSUPPORTED:
            ease(word)
        elif word in _WELL_FORMED and _WELL_FORMED[word](value):
            kept[word] = value
        elif word in _WELL_FORMED:
            ease(f"{word} ({schema.get(word)!r:.60} is not a valid value)")
    if "const" in node:
        constant = {"enum": [node["const"]]}
        kept |= {"allOf": [*kept.get("allOf", ()), constant]} if "enum" in kept else constant
    return kept


def constant_schema(value: list[Any] | dict[str, Any]) -> Schema:
    """The cleaned schema of just this array or object."""
    if isinstance(value, list):
        return {"prefixItems": [{"const": x} for x in value], "items": False, "minItems": len(value)}
    properties = {key: {"const": item} for key, item in value.items()}
    return {"properties": properties, "required": list(value), "additionalProperties": False}
