"""Bounds, from a grammar's text, the work that llguidance's own limits see only when it is done.

Its lexer counts fuel after each byte, and one byte costs the square of a run of optional parts, as in
`a?a?a?b`. Its parser counts items after each row, and one row costs the square of its choices. Either may lie
behind any prefix, so no trial would find them.
"""

import json
import re
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any, NamedTuple

_SMALL = 1000  # work that is counted once, however often its terminal is used
_COPY = 16  # the work of copying a part, where that of merging one is 1
_PARAMETER = 64  # bits
_COUNT = r"\{\s*(?P<least>\d*)[\d\s,]*\}"
_REGEX = re.compile(
    rf"""(?P<nothing>\(\?[a-zA-Z-]*\)|[$^]|\\[AzbB])
    |(?P<open>\((?:\?(?:P?<[^>]*>|[a-zA-Z-]*:))?)
    |(?:(?P<sign>[?*+])|{_COUNT})\??
    |\[\^?\]?|\\(?:[pPxuU]\{{[^}}]*\}}|[pP].|x..|u.{{4}}|U.{{8}}|.)|.""",
    re.VERBOSE | re.DOTALL,
)
_IN_CLASS = re.compile(r"\\.|\[\^?\]?|.", re.DOTALL)
_VERBOSE = re.compile(r"\(\?[a-zA-Z]*x")
_LARK = re.compile(
    rf"""(?P<blank>[ \t]+|(?:\#|//)[^\n]*)
    |(?P<text>"(?:\\.|[^"\\])*"i?)
    |/(?P<regex>(?:\\.|[^/\\])+)/(?P<flags>[imslux]*)
    |(?P<special><[^<>\s]+>)
    |(?:{_COUNT}|~[ \t]*(?P<fewest>\d+)(?:[ \t]*\.\.[ \t]*\d+)?)
    |(?P<json>%(?:json|regex|llguidance)\s*)|(?P<nested>%lark\s*\{{)
    |(?P<change>::\s*\w+\s*\([^)]*\))|%?[\w-]+|::|.""",
    re.VERBOSE | re.DOTALL,
)


class _Shape(NamedTuple):
    """What a regular expression adds to the cost of one byte."""

    empty: bool = True  # it matches the empty text
    first: int = 0  # its parts that may come first
    tail: int = 0  # optional parts at its end, each of which is merged with whatever may come next
    work: int = 0
    depth: int = 0  # groups around its first part, each of which copies what remains of the one inside


_NOTHING, _CHARACTER = _Shape(), _Shape(empty=False, first=1)
_Part = _Shape | str  # or one of ( ) | ? +, where + is any count that starts above 0


class Complexity:
    """Of a grammar in the form that llguidance takes. It may be malformed, which compiling will tell."""

    def __init__(self, source: str, count_choices: bool = True) -> None:
        self.work = 0  # about the most expressions that its lexer builds for one byte
        self.choices = 0  # alternatives and optional parts in its Lark rules
        self._changes: set[str] = set()  # of a rule's parameter, as in ::set_bit(3)
        self.specials: set[str] = set()  # as in <think> and <[7]>
        self._count_choices = count_choices
        self._regexes: dict[tuple[str, bool], _Shape] = {}
        if source.lstrip().startswith("{"):
            self._json(_decode(source.lstrip(), 0)[0])
        else:
            self._lark(source, 0)
        self.choices <<= min(sum(map(_bits, self._changes)), _PARAMETER)  # a row may hold each value

    def _json(self, value: Any) -> None:
        if isinstance(value, list):
            for item in value:
                self._json(item)
        elif isinstance(value, dict):
            for key, item in value.items():
                if key == "lark_grammar" and isinstance(item, str):
                    self._lark(item, 0)
                elif key in ("pattern", "whitespace_pattern") and isinstance(item, str):
                    self._regex(item)
                elif key == "patternProperties" and isinstance(item, dict):
                    for pattern in item:
                        self._regex(pattern)
                self._json(item)

    def _regex(self, pattern: str, verbose: bool = False) -> _Shape:
        if (key := (pattern, verbose)) not in self._regexes:
            if verbose or _VERBOSE.search(pattern):  # blanks and comments hide its parts, so take the worst
                parts = sum(map(pattern.count, "?*{|"))
                shape = _Shape(True, parts + 1, parts, parts * parts)
            else:
                shape = _fold(_regex_parts(pattern))
            self._regexes[key] = self._counted(shape)
        return self._regexes[key]

    def _counted(self, shape: _Shape) -> _Shape:
        self.work += shape.work
        return shape if shape.work > _SMALL else shape._replace(work=0)

    def _lark(self, text: str, at: int) -> int:
        """Reads to the end of the text, or of a nested grammar, and says where that is."""
        statements: list[list[_Part]] = [[]]
        while found := _LARK.match(text, at):
            at, word, kind = found.end(), found[0], found.lastgroup
            if word == "}":
                break
            if word == "\n":
                statements.append([])
            elif kind == "nested":
                at = self._lark(text, at)
            elif kind == "json":
                value, at = _decode(text, at)
                self._json(value)
                statements[-1].append(_optional(_CHARACTER))
            elif kind != "blank" and word != "\r":
                while word == "|" and len(statements) > 1 and not statements[-1]:
                    statements.pop()  # the statement goes on
                statements[-1].append(self._lark_part(found))
        self._statements([x for x in statements if x])
        return at

    def _lark_part(self, found: re.Match[str]) -> _Part:
        if found["text"]:
            return _NOTHING if found[0].startswith('""') else _CHARACTER
        if found["regex"]:
            return self._regex(found["regex"], "x" in found["flags"])
        if found["change"]:
            self._changes.add(found[0])
            return "::"
        if found["special"]:
            self.specials.add(found[0])
            return _CHARACTER
        least = found["least"] if found["fewest"] is None else found["fewest"]
        return found[0] if least is None else _count(least)

    def _statements(self, statements: list[list[_Part]]) -> None:
        """A terminal is one regular expression, and so are %ignore and a rule with attributes, like lazy."""
        terminals: dict[_Part, list[_Part]] = {}
        rules: dict[_Part, list[_Part]] = {}
        shapes: dict[_Part, _Shape] = {}
        for number, (name, *rest) in enumerate(statements):
            if name == "%ignore":
                terminals[f"{name} {number}"] = rest
            elif isinstance(name, str) and ":" in rest:
                head, body = rest[: rest.index(":")], rest[rest.index(":") + 1 :]
                if name.isupper() or "[" in head:
                    terminals[name] = body
                if self._count_choices and not name.isupper():
                    rules[name] = body

        def measure(name: _Part) -> _Shape:
            if name not in shapes and (body := terminals.get(name, rules.get(name))) is not None:
                shapes[name] = _CHARACTER  # for a cycle
                parts: list[_Part] = []
                for word in body:
                    if isinstance(word, _Shape):
                        parts.append(word)
                    else:
                        parts += _LARK_SIGNS[word] if word in _LARK_SIGNS else [measure(word)]
                shape = _fold(parts)
                shapes[name] = self._counted(shape) if name in terminals else _Shape(shape.empty, first=1)
            return shapes.get(name, _CHARACTER)

        for name in terminals:
            measure(name)
        for body in rules.values():
            self.choices += sum(x in ("|", "?", "*", "[") or measure(x).empty for x in body)


_LARK_SIGNS = {"[": "(", "]": ")?", "*": "?", "&": "|"} | {sign: sign for sign in "()|?+~."}


def _decode(text: str, at: int) -> tuple[Any, int]:
    try:
        return json.JSONDecoder(parse_int=float).raw_decode(text, at)
    except ValueError:
        return None, len(text)


def _bits(change: str) -> int:
    """How many bits of a parameter it can vary."""
    if "incr" not in change and "decr" not in change:
        return 1
    span = re.search(r"\[\s*(\d{1,2})\s*:\s*(\d{1,2})\s*\]", change)
    return abs(int(span[2]) - int(span[1])) if span else _PARAMETER


def _count(least: str) -> str:
    return "+" if least.strip("0") else "?"


def _regex_parts(pattern: str) -> Iterator[_Part]:
    at = 0
    while found := _REGEX.match(pattern, at):
        at, word = found.end(), found[0]
        depth = int(word[0] == "[")
        while depth and (inner := _IN_CLASS.match(pattern, at)):
            at, depth = inner.end(), depth + (inner[0][0] == "[") - (inner[0] == "]")
        if found["open"] or word in (")", "|"):
            yield word[0]
        elif found["sign"]:
            yield "+" if found["sign"] == "+" else "?"
        elif found["least"] is not None:
            yield _count(found["least"])
        elif not found["nothing"]:
            yield _CHARACTER


def _fold(parts: Iterable[_Part]) -> _Shape:
    """Also takes ~, the complement of what follows it, and the dots of a range of characters."""
    groups: list[list[list[_Shape | None]]] = [[[]]]  # those that are open, each with its alternatives
    for part in parts:
        items = groups[-1][-1]
        if isinstance(part, _Shape):
            items.append(part)
        elif part == "(":
            groups.append([[]])
        elif part == "|":
            groups[-1].append([])
        elif part == ")" and len(groups) > 1:
            closed = _choice(groups.pop())
            groups[-1][-1].append(closed)
        elif part == "~":
            items.append(None)
        elif part == "." and items and items[-1] == _CHARACTER:
            items[-1] = _NOTHING  # the range's other end stands for it
        elif part in "?+" and items and (item := items[-1]):
            items[-1] = _optional(item)._replace(empty=item.empty or part == "?")
    return _choice(groups[0])


def _optional(shape: _Shape) -> _Shape:
    work = shape.work + shape.first + _COPY * shape.depth
    return _Shape(True, shape.first, shape.tail + 1, work, shape.depth + 1)


def _choice(alternatives: list[list[_Shape | None]]) -> _Shape:
    shapes = []
    for items in alternatives:
        pairs = zip([_NOTHING, *items], items, strict=False)
        shapes.append(reduce(_then, (x if before else _optional(x) for before, x in pairs if x), _NOTHING))
    if len(shapes) == 1:
        return shapes[0]
    empty, first = any(x.empty for x in shapes), sum(x.first for x in shapes)
    tail, depth = max(x.tail for x in shapes), max(x.depth for x in shapes)
    return _Shape(empty, first, tail + empty, sum(x.work for x in shapes) + first + _COPY * depth, depth + 1)


def _then(a: _Shape, b: _Shape) -> _Shape:
    first, tail = a.first + b.first * a.empty, b.tail + a.tail * b.empty
    depth = max(a.depth, b.depth * a.empty)
    return _Shape(a.empty and b.empty, first, tail, a.work + b.work + a.tail * b.first, depth)
