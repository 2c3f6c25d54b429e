"""JSON whose long lists are made as they are written. As Python's objects, a reply is many times its size."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

_T = TypeVar("_T")
_BLOCK = 1 << 18  # characters


class _LazyList:
    def __init__(self, make: Callable[[Any], Any], items: Sequence[Any]) -> None:
        self.make, self.items = make, items


@dataclass(frozen=True)
class JsonText:
    """A value that is spelled already."""

    text: str


class _HoldsLazyList(Exception):
    pass


def lazy_list(make: Callable[[_T], Any], items: Sequence[_T]) -> Any:
    """Stands for `[make(item) for item in items]` in a value for a `BlockEncoder`."""
    return _LazyList(make, items) if len(items) > 1 else [make(item) for item in items]


class BlockEncoder(json.JSONEncoder):
    def default(self, o: Any) -> NoReturn:
        raise (
            _HoldsLazyList
            if isinstance(o, _LazyList | JsonText)
            else TypeError(f"{type(o).__name__} is not JSON")
        )

    def blocks(self, value: Any) -> Iterator[tuple[str, bool]]:
        """The text, cut where JSON allows blanks. Each block says whether it is the last."""
        held: list[str] = []
        size = 0
        for piece in self._pieces(value):
            if size >= _BLOCK:
                yield "".join(held), False
                held, size = [], 0
            held.append(piece)
            size += len(piece)
        yield "".join(held), True

    def _pieces(self, value: Any) -> Iterator[str]:
        if isinstance(value, JsonText):
            yield value.text
            return
        try:
            text = self.encode(value)
        except _HoldsLazyList:
            pass
        else:
            yield text
            return
        if isinstance(value, dict):
            for n, (name, item) in enumerate(value.items()):
                yield (self.item_separator if n else "{") + self.encode(name) + self.key_separator
                yield from self._pieces(item)
            yield "}"
        else:
            for n, item in enumerate(map(value.make, value.items) if isinstance(value, _LazyList) else value):
                yield self.item_separator if n else "["
                yield from self._pieces(item)
            yield "]"
