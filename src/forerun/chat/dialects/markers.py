"""Markup as a pattern that a reader can match, a grammar can hold, and a prompt can spell."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

from forerun.sampling.schemas.lark import escaped, literal

ID = "\0"  # in a sample of markup, where a call's id or number stands
TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_ATOM = re.compile(rf'{TAG.pattern}|<[^<>\s"=]+=?|"\w+"|[\w.]+|```|>+|\s+|.', re.DOTALL)
_PUNCTUATION = frozenset("{}[](),:;")


@dataclass(frozen=True)
class CharacterRun:
    """Up to `most` characters of a class. A run has a bound, so that a reader holds back little text."""

    characters: str
    least: int
    most: int
    usual: str = ""

    @property
    def regex(self) -> str:
        return f"{self.characters}{{{self.least},{self.most}}}"


@dataclass(frozen=True)
class OneOf:
    options: tuple["Marker", ...]  # the first is the usual one


Part = str | CharacterRun | OneOf

_BLANK = CharacterRun(r"[ \t\r\n]", 0, 160)
# A grammar allows less at a time: enough to lay text out, and too little for a weak model to run away in.
SPACING = r"[ \t]{1,8}|[ \t]{0,2}(?:\r?\n){1,4}[ \t]{0,%d}"
BLANK_RULE = f"BLANK: /{SPACING % 16}/"  # which `Marker.lark` refers to


@dataclass(frozen=True)
class Marker:
    parts: tuple[Part, ...] = ()

    def __add__(self, other: "Marker") -> "Marker":
        if self.parts and other.parts and _is_blank(self.parts[-1]) and _is_blank(other.parts[0]):
            blank = _blank(Marker((self.parts[-1], other.parts[0])).usual)
            return _marker((*self.parts[:-1], blank, *other.parts[1:]))
        return _marker(self.parts + other.parts)

    def __bool__(self) -> bool:
        """Whether it matches more than blanks."""
        return self != NEVER and not all(map(_is_blank, self.parts))

    def lstrip(self) -> "Marker":
        return _marker(self.parts[1:]) if self.parts and _is_blank(self.parts[0]) else self

    def rstrip(self) -> "Marker":
        return _marker(self.parts[:-1]) if self.parts and _is_blank(self.parts[-1]) else self

    def strip(self) -> "Marker":
        return self.lstrip().rstrip()

    @cached_property
    def usual(self) -> str:
        """As the template writes it."""
        return self._joined(str, lambda run: run.usual, lambda x: x[0].usual if x else "")

    @cached_property
    def regex(self) -> str:
        """For Python and for Lark alike."""
        return self._joined(escaped, lambda run: run.regex, lambda x: _any([option.regex for option in x]))

    @cached_property
    def whole(self) -> re.Pattern[str]:
        return re.compile(self.regex)

    @cached_property
    def begun(self) -> re.Pattern[str]:
        """Matches the end of a text, if the marker may start there and go on in what is yet to come."""
        return re.compile(rf"{self.prefixes}\Z")

    @cached_property
    def longest(self) -> int:
        def size(part: Part) -> int:
            if isinstance(part, OneOf):
                return max((option.longest for option in part.options), default=0)
            return len(part) if isinstance(part, str) else part.most

        return sum(map(size, self.parts))

    def lark(self, controls: Mapping[str, int]) -> str:
        """A rule's expression, which is empty for an empty marker. `controls` are written as tokens."""

        def text(part: str) -> str:
            pieces = re.split(f"({'|'.join(map(re.escape, found))})", part) if found else [part]
            return " ".join(f"<[{controls[x]}]>" if x in found else literal(x) for x in pieces if x)

        def run(part: CharacterRun) -> str:
            return "BLANK?" if _is_blank(part) else f"/{part.regex}/"

        def choice(options: tuple[Marker, ...]) -> str:
            ways = [option.lark(controls) for option in options]
            return f"({' | '.join(filter(None, ways))}){'' if all(ways) else '?'}" if any(ways) else ""

        found = self.controls(controls)
        return self._joined(text, run, choice, " ")

    def controls(self, controls: Mapping[str, int]) -> list[str]:
        """The control tokens in it, the longest first."""
        spelled = ID.join(self.texts())
        return sorted((text for text in controls if text in spelled), key=len, reverse=True)

    @cached_property
    def prefixes(self) -> str:
        return self._joined(
            lambda text: "".join(rf"(?:{escaped(character)}|\Z)" for character in text),
            lambda run: rf"(?:{run.regex}|{run.characters}{{0,{max(run.least - 1, 0)}}}\Z)",
            lambda options: _any([option.prefixes for option in options]),
        )

    def texts(self) -> Iterator[str]:
        for part in self.parts:
            if isinstance(part, OneOf):
                for option in part.options:
                    yield from option.texts()
            elif isinstance(part, str):
                yield part

    def _joined(
        self,
        text: Callable[[str], str],
        run: Callable[[CharacterRun], str],
        choice: Callable[[tuple["Marker", ...]], str],
        separator: str = "",
    ) -> str:
        return separator.join(
            text(x) if isinstance(x, str) else run(x) if isinstance(x, CharacterRun) else choice(x.options)
            for x in self.parts
        )


_marker = lru_cache(maxsize=4096)(Marker)  # readers join the same parts again, and find them compiled

NOTHING = Marker()
BLANKS = Marker((_BLANK,))
NEVER = Marker((OneOf(()),))  # matches no text, where NOTHING matches the empty text


def atoms(sample: str) -> list[str]:
    """Tags, words, marks and the blanks between them."""
    return _ATOM.findall(sample)


def spaced(sample: str) -> Marker:
    """This markup with any spacing: where it has blanks, and around its tags and punctuation."""
    marker = NOTHING
    for atom in atoms(sample):
        if atom.isspace():
            marker += Marker((_blank(atom),))
        elif atom in _PUNCTUATION or TAG.fullmatch(atom):
            marker += BLANKS + exact(atom) + BLANKS
        else:
            marker += Marker((CharacterRun("[A-Za-z0-9_-]", 1, 64, "0"),)) if atom == ID else exact(atom)
    return marker


def exact(text: str) -> Marker:
    return _marker((text,) if text else ())


def either(*options: Marker) -> Marker:
    distinct = tuple(option for option in dict.fromkeys(options) if option != NEVER)
    return distinct[0] if len(distinct) == 1 else _marker((OneOf(distinct),))


def sometimes(marker: Marker) -> Marker:
    """Markup that a model may add, and that the template does not write."""
    return either(NOTHING, marker)


def _blank(usual: str) -> CharacterRun:
    return CharacterRun(_BLANK.characters, _BLANK.least, _BLANK.most, usual)


def _is_blank(part: Part) -> bool:
    return isinstance(part, CharacterRun) and part.characters == _BLANK.characters


def _any(regexes: list[str]) -> str:
    """An empty alternative comes last, so that the longer match is tried first."""
    if not regexes:
        return r"[^\s\S]"
    return f"(?:{'|'.join(filter(None, regexes))}){'' if all(regexes) else '?'}"
