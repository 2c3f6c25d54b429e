"""How much text a template's operation would make, known before it is made."""

import re
from collections.abc import Collection, Mapping
from string import Formatter
from typing import Any

from jinja2.utils import Namespace

_PERCENT_SPEC = re.compile(r"[%)][-+# \d.*]+")
_DIGITS = re.compile(r"[1-9]\d{0,29}")


def text_size(value: Any, known: dict[int, tuple[int, Any]] | None = None) -> int:
    """A list can hold one long text many times over at no cost, until it is written out."""
    if isinstance(value, str):
        return len(value) + 1
    if isinstance(value, Namespace):
        value = value._Namespace__attrs
    if not isinstance(value, Collection):
        return 1
    known = {} if known is None else known
    if id(value) not in known:
        known[id(value)] = 1, value  # it may hold itself; and kept alive, no other takes its id
        parts = [*value, *value.values()] if isinstance(value, Mapping) else value
        known[id(value)] = 1 + sum(text_size(part, known) for part in parts), value
    return known[id(value)][0]


def result_size(name: str, subject: Any, arguments: list[Any], most: int) -> int:
    """For the filter or the method of this name, to within a small factor. "%" is printf's formatting.

    Operands that are larger than `most` are not looked into.
    """
    size, others = text_size(subject), text_size(arguments)
    if size + others > most:
        return size + others
    largest = max((abs(x) if isinstance(x, int) else text_size(x) for x in arguments), default=0)
    match name:
        case "batch" | "center" | "ljust" | "rjust" | "slice" | "zfill":
            return size + largest
        case "expandtabs" | "indent" | "tojson" | "translate" | "urlize":
            return size * max(largest, 1)
        case "wordwrap":
            return size * others
        case "join":
            return size + len(subject) * others
        case "replace" if len(arguments) > 1:
            return size + str(subject).count(str(arguments[0])) * text_size(arguments[1])
        case "%":
            text = str(subject)
            return size + text.count("%") * others + _widths(_PERCENT_SPEC.findall(text), arguments)
        case "format" | "format_map":
            specs = [spec or "" for _, field, spec, _ in Formatter().parse(subject) if field is not None]
            return size + len(specs) * others + _widths(specs, arguments)
    return size + others


def _widths(specs: list[str], arguments: list[Any]) -> int:
    """A width is written in its field, or taken from an argument."""
    taking = sum("*" in spec or "{" in spec for spec in specs)
    return _numbers_in(" ".join(specs)) + (taking and taking * _numbers_in(str(arguments)))


def _numbers_in(text: str) -> int:
    return sum(map(int, _DIGITS.findall(text)))
