"""Reads tools' JSON Schemas. They come from clients, so any part may be of the wrong shape."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

ANY_OBJECT: Schema = {"type": "object"}
TOO_LARGE = "it is too large"
_ALL_KINDS = {"string", "number", "boolean", "null", "array", "object"}
_KINDS = {str: "string", int: "number", float: "number", bool: "boolean", list: "array", dict: "object"}
_OPEN_ENDED = {"additionalProperties", "patternProperties", "anyOf", "oneOf", "allOf", "$ref", "if"}
_OPEN_ENDED |= {"dependencies", "dependentSchemas", "unevaluatedProperties", "propertyNames"}
_MOST_BRANCHES = 256  # references can make a small schema branch without end


class Unenforceable(Exception):
    """No grammar holds a value to this schema."""


def as_arguments(schema: Schema | None) -> Schema:
    """An object. One that lists its properties gets no others unless it says so, or a model invents some."""
    top: dict[str, Any] = {"properties": {}} if schema is None else dict(schema)
    if "properties" in top and not _OPEN_ENDED & set(top):
        listed = members(top)
        if set(listed["required"]) <= set(listed["properties"]):
            top["additionalProperties"] = False
    return {**top, "type": "object"}


def members(root: Schema) -> dict[str, Any]:
    """The top of a schema, with a mapping of `properties` and a list of `required` names."""
    top = _followed(root, root)
    properties, required = top.get("properties"), top.get("required")
    top["properties"] = dict(properties) if isinstance(properties, Mapping) else {}
    top["required"] = [key for key in required if isinstance(key, str)] if isinstance(required, list) else []
    return top


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The alternatives that a value may fit, with references followed."""
    found: list[Schema] = []
    waiting = [schema]
    for _ in range(_MOST_BRANCHES):
        if not waiting:
            return found
        node = _followed(waiting.pop(), root)
        choices = node.pop("anyOf", None) or node.pop("oneOf", None)
        if isinstance(choices, list):
            waiting += [node | _followed(choice, root) for choice in reversed(choices)]
        else:
            found.append(node)
    return [{}]


def kinds(schema: Any, root: Schema) -> set[str]:
    """The JSON types that a value may have. An integer is a number."""
    found: set[str] = set()
    for branch in branches(schema, root):
        stated = branch.get("type")
        names = {str(name) for name in (stated if isinstance(stated, list) else [stated])}
        allowed = {"number" if name == "integer" else name for name in names} & _ALL_KINDS or _ALL_KINDS
        listed = [branch["const"]] if "const" in branch else branch.get("enum")
        found |= allowed & set(map(kind_of, listed)) if isinstance(listed, list) else allowed
    return found


def kind_of(value: Any) -> str:
    return _KINDS.get(type(value), "null")


def _followed(schema: Any, root: Schema) -> dict[str, Any]:
    """With its reference, or its `allOf` of one, folded in."""
    node = dict(schema) if isinstance(schema, Mapping) else {}
    for _ in range(32):
        if isinstance(parts := node.get("allOf"), list) and len(parts) == 1:
            target = node.pop("allOf")[0]
        elif isinstance(node.get("$ref"), str):
            target = root
            for step in unquote(node.pop("$ref")).split("/")[1:]:
                step = step.replace("~1", "/").replace("~0", "~")
                if isinstance(target, list):
                    target = {str(n): item for n, item in enumerate(target)}
                target = target.get(step) if isinstance(target, Mapping) else None
        else:
            break
        node = {**target, **node} if isinstance(target, Mapping) else node
    return node
