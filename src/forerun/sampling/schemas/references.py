"""Finds what a `$ref` names within its own document."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urljoin

from forerun.sampling.schemas.reading import Schema

_BASE = "https://schema.invalid/"  # of a root without an `$id`; nothing is fetched


class References:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._named: dict[str, Schema] = {}  # by `$id` or `$anchor`
        self._bases: dict[int, str] = {}  # of each schema that has a reference

    def target(self, schema: Schema) -> Any:
        """None if it is in another document, or nowhere."""
        if not self._named:
            self._index()
        base = self._bases.get(id(schema), _BASE)
        document, _, fragment = _joined(base, schema["$ref"]).partition("#")
        if fragment and not fragment.startswith("/"):
            return self._named.get(f"{document}#{fragment}")
        found = _pointed(self._named.get(document), fragment)
        # Generators give an `$id` to each part, and still point from the root.
        return _pointed(self._root, fragment) if found is None and document == base else found

    def _index(self) -> None:
        self._named[_BASE] = self._root
        waiting: list[tuple[Any, str]] = [(self._root, _BASE)]
        while waiting:
            node, base = waiting.pop()
            if isinstance(node, list):
                waiting += [(item, base) for item in node]
            elif isinstance(node, Mapping):
                if isinstance(name := node.get("$id", node.get("id")), str):
                    address = _joined(base, name).removesuffix("#")
                    self._named.setdefault(address, node)
                    base = address.partition("#")[0]
                    self._named.setdefault(base, node)
                if isinstance(anchor := node.get("$anchor"), str):
                    self._named.setdefault(f"{base}#{anchor}", node)
                if "$ref" in node:
                    self._bases[id(node)] = base
                waiting += [(item, base) for item in node.values()]


def _joined(base: str, reference: str) -> str:
    if reference.startswith("#"):
        return base + reference
    with suppress(ValueError):
        return urljoin(base, reference)
    return reference


def _pointed(node: Any, pointer: str) -> Any:
    for step in unquote(pointer).split("/")[1:]:
        if isinstance(node, list):
            node = {str(n): item for n, item in enumerate(node)}
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, Mapping) else None
    return node
