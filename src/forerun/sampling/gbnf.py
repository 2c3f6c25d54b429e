"""Reads llama.cpp's grammar format, GBNF.

llguidance's own reader lets names collide, misreads several escapes, and has a dot that stops at newlines.
"""

import re
from dataclasses import dataclass

from forerun.errors import GrammarError

_PART = re.compile(
    r"""(?P<blank>[\s\ufeff]+|\#[^\r\n]*)
    |(?P<rule>[\w-]+)\s*::=
    |(?P<name>[\w-]+)
    |"(?P<literal>(?:[^"\\]|\\.)*)"
    |\[(?P<set>(?:[^\]\\]|\\.)*)\]
    |\{\s*(?P<low>[0-9]{1,9})\s*(?P<comma>,\s*(?P<high>[0-9]{0,9})\s*)?\}
    |.""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = r"\\(?:x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8}|.)|."
_RANGE = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_CONTROLS = {"t": "\t", "r": "\r", "n": "\n"}
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_LAST = 0x10FFFF


@dataclass(frozen=True, eq=False)
class Literal:
    text: str


@dataclass(frozen=True, eq=False)
class Characters:
    ranges: list[tuple[int, int]]  # with both ends
    negated: bool = False


@dataclass(frozen=True, eq=False)
class Use:
    rule: str


@dataclass(frozen=True, eq=False)
class Repeat:
    item: "Item"
    low: int
    high: int | None


@dataclass(frozen=True, eq=False)
class Group:
    alternatives: "list[list[Item]]"


Item = Literal | Characters | Use | Repeat | Group


def parse(text: str) -> dict[str, Group]:
    """The rules, by name."""
    rules: dict[str, Group] = {}
    groups: list[tuple[Group, re.Match[str]]] = []  # the rule being read, then its open brackets
    for part in _PART.finditer(text):
        if part["blank"]:
            continue
        if part["rule"]:
            if len(groups) > 1:
                break
            groups = [(Group([[]]), part)]
            rules[part["rule"]] = groups[0][0]
            continue
        if not groups:
            raise _invalid(part, "a rule's name and ::= must come first")
        alternatives = groups[-1][0].alternatives
        items = alternatives[-1]
        if part[0] == "|":
            alternatives.append([])
        elif part[0] == "(":
            groups.append((Group([[]]), part))
            items.append(groups[-1][0])
        elif part[0] == ")":
            if len(groups) == 1:
                raise _invalid(part, ") closes nothing")
            groups.pop()
        elif part[0] in _COUNTS or part["low"]:
            if not items:
                raise _invalid(part, f"{part[0]} has nothing before it to repeat")
            items.append(_repeat(items.pop(), part))
        else:
            items.append(_atom(part))
    if len(groups) > 1:
        raise _invalid(groups[-1][1], "( is never closed")
    return rules


def _repeat(item: Item, part: re.Match[str]) -> Item:
    if part[0] in _COUNTS:
        return Repeat(item, *_COUNTS[part[0]])
    low = int(part["low"])
    high = int(part["high"]) if part["high"] else None if part["comma"] else low
    if high is not None and high < low:
        raise _invalid(part, f"the count {part[0]} runs backwards")
    return Literal("") if high == 0 else Repeat(item, low, high)


def _atom(part: re.Match[str]) -> Item:
    if part["name"]:
        return Use(part["name"])
    if part[0] == ".":
        return Characters([(0, _LAST)])
    if part["literal"] is not None:
        return Literal("".join(_character(x, part) for x in re.findall(_CHARACTER, part["literal"], re.S)))
    if part["set"] is None:
        raise _invalid(part, f"{part[0]} is never closed" if part[0] in '"[' else f"{part[0]} is unexpected")
    negated, ranges = part["set"].startswith("^"), []
    for first, last in _RANGE.findall(part["set"], negated):
        low, high = (ord(_character(x, part)) for x in (first, last or first))
        if low > high:
            raise _invalid(part, f"the range {first}-{last} runs backwards")
        ranges.append((low, high))
    return Characters(ranges, negated) if ranges else Characters([(0, _LAST)], not negated)


def _character(spelling: str, part: re.Match[str]) -> str:
    if len(spelling) > 2:
        code = int(spelling[2:], 16)
        if code <= _LAST and not 0xD800 <= code <= 0xDFFF:
            return chr(code)
    elif len(spelling) == 1 or not spelling[1].isalnum():
        return spelling[-1]
    elif spelling[1] in _CONTROLS:
        return _CONTROLS[spelling[1]]
    raise _invalid(part, f"{spelling} is no character")


def _invalid(part: re.Match[str], cause: str) -> GrammarError:
    line = part.string.count("\n", 0, part.start()) + 1
    return GrammarError(f"the grammar is not valid GBNF: on line {line}, {' '.join(cause.split())}")
