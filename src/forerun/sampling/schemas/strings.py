"""Lark terminals for strings and keys, in each way of quoting them."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from forerun.sampling.schemas.lark import ANY, escaped, literal
from forerun.sampling.schemas.patterns import ANY_CHARACTER, Pattern, matches

_HEX = "[0-9a-fA-F]"
_DAY = "(0[13578]|1[02])-31|(0[13-9]|1[0-2])-30|(0[1-9]|1[0-2])-(0[1-9]|[12][0-9])"
_DATE = f"[0-9]{{4}}-({_DAY})"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:([0-5][0-9]|60)(\.[0-9]{{1,9}})?([Zz]|[+-]{_CLOCK})"
_LABEL = "[A-Za-z0-9]+(-+[A-Za-z0-9]+)*"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_WORD = r"[\w!#$%&'*+/=?^`{|}~-]+"
_GROUP = f"{_HEX}{{1,4}}"
_SHORTENED = [
    (f"({_GROUP}:){{{n}}}" if n else ":") + (f"(:|(:{_GROUP}){{1,{7 - n}}})" if n < 7 else ":")
    for n in range(8)
]
_IN_URI = rf"([\w.~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": rf"P(\d+W|{_HOURS}|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?)",
    "email": rf"{_WORD}(\.{_WORD})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join([f"({_GROUP}:){{7}}{_GROUP}", *_SHORTENED]),
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:(//\[[0-9a-fA-F:.]+\])?{_IN_URI}(#{_IN_URI})?",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}
FORMATS = {name: f"^({pattern})$" for name, pattern in _FORMATS.items()}
# One character: half of a surrogate pair is none.
_PAIR = rf"[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_CODE = f"u(?:[0-9a-cA-Ce-fE-F]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}|{_PAIR})"
_LONG_CODE = f"U00(?:0[1-9a-fA-F]|10){_HEX}{{4}}"


@dataclass(frozen=True)
class Limits:
    """What a string must be."""

    least: int = 0
    most: int | None = None
    patterns: tuple[Pattern, ...] = ()

    def allow(self, text: str) -> bool:
        fits = self.least <= len(text) and (self.most is None or len(text) <= self.most)
        return fits and all(pattern.matches(text) for pattern in self.patterns)


@dataclass(frozen=True)
class StringStyle:
    """One way to write a text: between quotes with escapes, or as it is."""

    quote: str = ""
    python: bool = False  # it has Python's escapes, and may hold a line break or a tab as it is
    marker: str = ""  # stands at both ends, in place of quotes
    end: str = ""  # a regex for what follows it, and so cannot be in it
    banned: str = ""  # the inside of a class of characters that cannot be written
    unfit: str = ""  # a regex for whole texts that cannot be written

    def constants(self, texts: Iterable[str]) -> list[str]:
        """The literals that spell these."""
        found = []
        for text in texts:
            if self.quote:
                bodies = [json.dumps(text, ensure_ascii=x)[1:-1] for x in (False, True)]
                if self.quote != '"':
                    bodies = [x.replace('\\"', '"').replace(self.quote, f"\\{self.quote}") for x in bodies]
            else:
                bodies = [] if self.end and re.search(self.end, text) else [text]
            edge = self.quote or self.marker
            found += [literal(edge + x + edge) for x in bodies if x == x.encode(errors="replace").decode()]
        return list(dict.fromkeys(found))

    def terminal(self, limits: Limits, outside: Sequence[Pattern] = (), names: Sequence[str] = ()) -> str:
        """Any text within the limits that fits no pattern of `outside`, and is none of the names."""
        span = f"{{{limits.least},{'' if limits.most is None else limits.most}}}".replace("{0,}", "*")
        if limits.patterns or outside:
            parts = [f"/{self._spell(ANY_CHARACTER)}{span}/", *map(self._fitting, limits.patterns)]
            parts += [f"~({self._fitting(pattern)})" for pattern in outside]
        else:
            parts = [f"/{self._character(counted=limits.most is not None)}{span}/"]
        if self.end:
            parts.append(f"~/{ANY}(?:{self.end}){ANY}/")
        if self.unfit:
            parts.append(f"~/{self.unfit}/")
        edge = self.quote or self.marker
        body = " & ".join(parts)
        whole = f"{literal(edge)} ({body}) {literal(edge)}" if edge else body
        return f"({whole}) & ~({' | '.join(taken)})" if (taken := self.constants(names)) else whole

    def _fitting(self, pattern: Pattern) -> str:
        wanted, unwanted = pattern.regexes(self._spell)
        return " & ".join([*(f"/{x}/" for x in wanted), *(f"~/{x}/" for x in unwanted)]) or f"/{ANY}/"

    def _character(self, counted: bool) -> str:
        """Any one, in any spelling. Unless it is `counted`, so is an escape that Python does not know."""
        if not self.quote:
            return self._spell(ANY_CHARACTER)
        if not self.python:
            return rf'(?:[^"\\\x00-\x1F]|\\(?:["\\\x2fbfnrt]|{_CODE}))'
        letter = r"""["'\\abfnrtv]""" if counted else r"[^0-7NUux\x00-\x1F]"
        escape = f"{letter}|x{_HEX}{{2}}|{_CODE}|{_LONG_CODE}"
        return rf"(?:[^{self.quote}\\\x00-\x08\x0B-\x1F]|\\(?:{escape}))"

    def _spell(self, atom: str) -> str:
        """Under a pattern each character has one spelling, so that a regex can be negated."""
        if self.quote:
            return _quoted(atom, self.quote)
        return f"[{atom}&&[^{self.banned}]]" if self.banned else atom


@lru_cache(maxsize=1024)
def _quoted(atom: str, quote: str) -> str:
    special = [x for x in (quote, "\\", *map(chr, range(32))) if not atom.isalnum() and matches(atom, x)]
    if not special:
        return atom
    letters = {quote: quote, "\\": "\\", "\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f"}
    short = escaped("".join(letters[x] for x in special if x in letters))
    plain = rf"[{atom}&&[^{quote}\\\x00-\x1F]]"
    return rf"(?:{plain}|\\[{short}])" if short else plain
