"""Reads a schema's `pattern`, which is ECMAScript's and may match anywhere, into Rust's regexes."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

from pydantic_core import SchemaError, SchemaValidator, core_schema

ANY_CHARACTER = r"[\s\S]"
_ESCAPE = r"\\(?:u[dD][89abAB]\w\w\\u\w{4}|[pPux]\{[^{}]*\}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|k<\w+>|.)"
_PART = re.compile(
    rf"(?s)({_ESCAPE}|\[\^?(?:\[:\w+:\]|\\.|[^\]\\])*\]|\(\?(?:<?[=!]|P?<\w+>|i?:)|.)"
    r"(?:([*+?]|\{[0-9]{1,9}(?:,[0-9]{0,9})?\})[?+]?)?"
)
_IN_CLASS = re.compile(rf"(?s){_ESCAPE}|\[:\w+:\]|.")
_CLASSES = {
    "d": "[0-9]",
    "D": "[^0-9]",
    "w": "[0-9A-Za-z_]",
    "W": "[^0-9A-Za-z_]",
    "s": r"[\s]",
    "S": r"[\S]",
}
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "b": "\b", "0": "\0"}
_ANCHORS = {"^": "^", r"\A": "^", "$": "$", r"\z": "$", r"\Z": "$"}
_LOOKS = ("(?=", "(?!", "(?<=", "(?<!")
_DEEPEST = 50  # groups


class _Piece(NamedTuple):
    atom: str  # a character or a class, an anchor, or a group's opening
    repeat: str = ""
    inside: "_Choices | None" = None


_Choices = tuple[tuple[_Piece, ...], ...]
_ANYTHING = _Piece(ANY_CHARACTER, "*")


class Pattern(NamedTuple):
    """Regexes for a whole text. If it is not exact, it allows more than the schema's did."""

    wanted: tuple[_Choices, ...]
    unwanted: tuple[_Choices, ...]
    exact: bool

    def regexes(self, spell: Callable[[str], str]) -> tuple[list[str], list[str]]:
        """Those that must match and those that must not, with each character or class put through `spell`."""
        return [_regex(x, spell) for x in self.wanted], [_regex(x, spell) for x in self.unwanted]

    def matches(self, text: str) -> bool:
        wanted, unwanted = self.regexes(str)
        return all(matches(x, text) for x in wanted) and not any(matches(x, text) for x in unwanted)


def matches(regex: str, text: str) -> bool:
    """In linear time, since the regex is a client's. Raises SchemaError if Rust cannot compile it."""
    return _compiled(regex).isinstance_python(text)


@lru_cache(maxsize=256)
def _compiled(regex: str) -> SchemaValidator:
    return SchemaValidator(core_schema.str_schema(pattern=f"^(?:{regex})$"))


@lru_cache(maxsize=256)
def read_pattern(source: str) -> Pattern:
    """Look-aheads at the start are kept. Other assertions are dropped, and a backreference is any text."""
    flags = re.match(r"(?:\(\?([isu]+)\))?", source)
    assert flags
    reader = _PatternReader(source[flags.end() :], flags[1] or "")
    try:
        choices = reader.choices(0)
    except (ValueError, SchemaError):
        return Pattern((), (), False)
    wanted, unwanted = [], []
    if len(choices) == 1 and choices[0][:1] == (start := _Piece("^"),):
        rest = choices[0][1:]
        while rest and rest[0].atom in _LOOKS[:2] and not rest[0].repeat:
            look, rest = rest[0], rest[1:]
            before, reader.exact = reader.exact, True
            whole = reader.whole(((start, _Piece("(?:", "", look.inside)),))
            if look.atom == "(?=":
                wanted.append(whole)
            elif reader.exact:  # to forbid more than it did would not be easing
                unwanted.append(whole)
            reader.exact &= before
        choices = ((start, *rest),)
    wanted.append(reader.whole(choices))
    return Pattern(tuple(wanted), tuple(unwanted), reader.exact)


class _PatternReader:
    def __init__(self, source: str, flags: str) -> None:
        self._parts: Iterator[re.Match[str]] = _PART.finditer(source)
        self._flags = flags
        self._repeat = ""  # of the group that was closed last
        self.exact = True

    def choices(self, depth: int) -> _Choices:
        """Up to the end of the group."""
        found: list[list[_Piece]] = [[]]
        for part in self._parts:
            text, repeat = part[1], part[2] or ""
            if (span := re.fullmatch(r"\{(\d+),(\d+)\}", repeat)) and int(span[1]) > int(span[2]):
                raise ValueError(repeat)
            if text == ")" and depth:
                self._repeat = repeat
                return tuple(map(tuple, found))
            if text in ")*+?[\\" or (repeat and text[0] in "(|") or depth > _DEEPEST:
                raise ValueError(text)
            if text == "|":
                found.append([])
            elif text[0] == "(":
                inside = self.choices(depth + 1)
                found[-1].append(_Piece(text if text in (*_LOOKS, "(?i:") else "(?:", self._repeat, inside))
            else:
                found[-1].append(_Piece(self._atom(text), repeat))
        if depth:
            raise ValueError("(")
        return tuple(map(tuple, found))

    def whole(self, choices: _Choices) -> _Choices:
        plain = self._unanchored(choices, True, True)
        return ((_Piece("(?i:", "", plain),),) if "i" in self._flags else plain

    def _unanchored(self, choices: _Choices, first: bool, last: bool) -> _Choices:
        """With any text before and after, where these are a search's ends and no anchor forbids it."""
        found = []
        for choice in choices:
            pieces, before, after = list(choice), first, last
            while first and pieces and pieces[0].atom == "^":
                before = not pieces.pop(0)
            while last and pieces and pieces[-1].atom == "$":
                after = not pieces.pop()
            kept = []
            for n, piece in enumerate(pieces):
                if piece.atom in (*_LOOKS, "^", "$", r"\b", r"\1"):
                    self.exact = False
                    kept += [_ANYTHING] * (piece.atom == r"\1")
                elif piece.inside is None:
                    kept.append(piece)
                else:
                    opens = before and n == 0 and not piece.repeat
                    closes = after and n == len(pieces) - 1 and not piece.repeat
                    before, after = before and not opens, after and not closes
                    kept.append(piece._replace(inside=self._unanchored(piece.inside, opens, closes)))
            found.append((*[_ANYTHING] * before, *kept, *[_ANYTHING] * after))
        return tuple(found)

    def _atom(self, text: str) -> str:
        if text in _ANCHORS:
            return _ANCHORS[text]
        if text in (r"\b", r"\B"):
            return r"\b"
        if re.match(r"\\([1-9]|k<)", text):
            return r"\1"
        if text == ".":
            return ANY_CHARACTER if "s" in self._flags else r"[^\n]"
        atom = _class(text) if text[0] == "[" else _character(text)
        if not atom.isalnum():
            _compiled(atom)
        return atom


def _class(text: str) -> str:
    if text == "[^]":
        return ANY_CHARACTER
    opening = "[^" if text[1] == "^" else "["
    parts = _IN_CLASS.findall(text[len(opening) : -1])
    items = [f"[{x}]" if x.startswith("[:") else _character(x) for x in parts]
    n = 1
    while n < len(items) - 1:
        if parts[n] == "-" and "[" not in (items[n - 1][0], items[n + 1][0]):
            items[n] = "-"
            n += 2
        n += 1
    return f"{opening}{''.join(items)}]"


def _character(text: str) -> str:
    """One character, or a class that an escape names."""
    if len(text) > 1:
        if text[1:] in _CLASSES:
            return _CLASSES[text[1:]]
        if re.fullmatch(r"\\[pP]\{[\w= ]+\}", text):
            return f"[{text}]"
        if len(text) > 2:
            units = "".join(chr(min(int(x, 16), 0x10FFFF)) for x in text[2:].strip("{}").split("\\u"))
            text = units.encode("utf-16", "surrogatepass").decode("utf-16")
        elif text[1].isalnum() and text[1] not in _CONTROLS:
            raise ValueError(text)
        else:
            text = _CONTROLS.get(text[1], text[1])
    return text if text.isascii() and text.isalnum() else f"\\x{{{ord(text):x}}}"


def _regex(choices: _Choices, spell: Callable[[str], str]) -> str:
    return "|".join(
        "".join(
            (spell(x.atom) if x.inside is None else f"{x.atom}{_regex(x.inside, spell)})") + x.repeat
            for x in choice
        )
        or "(?:)"
        for choice in choices
    )
