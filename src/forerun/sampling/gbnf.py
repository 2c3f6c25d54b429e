"""llama.cpp's grammar format, GBNF, as llguidance's Lark.

llguidance's own converter lets names collide, misreads several escapes, and has a dot that stops at newlines.
"""

import json
import re
from collections.abc import Iterator

from forerun.errors import GrammarError

_PART = re.compile(
    r"""(?P<blank>[\s\ufeff]+|\#[^\r\n]*)
    |(?P<rule>[\w-]+)\s*::=
    |(?P<name>[\w-]+)
    |"(?P<literal>(?:[^"\\]|\\.)*)"
    |\[(?P<set>(?:[^\]\\]|\\.)*)\]
    |(?P<repeat>[*+?]|\{\s*[0-9]+\s*(?:,\s*[0-9]*\s*)?\})
    |.""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = r"\\(?:x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8}|.)|."
_RANGE = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_CONTROLS = {"t": "\t", "r": "\r", "n": "\n"}
_ANY = r"\x00-\x{10ffff}"


class _Name(str):
    """A use of a rule, among the words of Lark."""


def to_lark(text: str) -> str:
    """A rule that never recurs becomes one lexeme, which is fast. If that is the root, it is also exact."""
    rules = dict(_rules(text))
    if "root" not in rules:
        raise GrammarError("the grammar has no rule named root; GBNF starts there")
    names: dict[str, str] = {}  # in Lark, where a lexeme's is in capitals

    def is_lexeme(name: str) -> bool:
        if name not in rules:
            raise GrammarError(f"the grammar uses the rule {name}, and does not define it")
        if name not in names:
            names[name] = f"r{len(names)}"  # as it stays if the rule leads back here
            below = [is_lexeme(word) for word in rules[name] if isinstance(word, _Name)]
            if all(below):
                names[name] = names[name].upper()
        return names[name].isupper()

    is_lexeme("root")
    lines = [f"start: {names['root']}"]
    for name, own in names.items():
        lines.append(f"{own}: {' '.join(names[x] if isinstance(x, _Name) else x for x in rules[name])}")
    return "\n".join(lines)


def _rules(text: str) -> Iterator[tuple[str, list[str]]]:
    parts = [part for part in _PART.finditer(text) if not part["blank"]]
    starts = [i for i, part in enumerate(parts) if part["rule"]]
    if parts and not parts[0]["rule"]:
        raise _invalid(parts[0], "a rule's name and ::= must come first")
    for start, end in zip(starts, [*starts[1:], len(parts)], strict=False):
        yield parts[start]["rule"], _words(parts[start + 1 : end])


def _words(parts: list[re.Match[str]]) -> list[str]:
    words: list[str] = []
    groups: list[tuple[int, re.Match[str]]] = []  # those that are open, each with where it begins in `words`
    item: int | None = None  # where the last item of this alternative begins
    for part in parts:
        if part[0] in ("|", ")") and item is None:
            words.append('""')
        if part["repeat"]:
            if item is None:
                raise _invalid(part, f"{part[0]} has nothing before it to repeat")
            count = "".join(part[0].split())
            if re.fullmatch(r"\{(0+,)?0+\}", count):
                words[item:] = ['""']
            elif words[-1][-1] in "*+?}":  # in Lark, no count may follow another
                words[item:] = ["(", *words[item:], ")", count]
            else:
                words.append(count)
        elif part[0] == ")":
            if not groups:
                raise _invalid(part, ") closes nothing")
            item = groups.pop()[0]
            words.append(")")
        elif part[0] in ("|", "("):
            if part[0] == "(":
                groups.append((len(words), part))
            item = None
            words.append(part[0])
        else:
            item = len(words)
            words.append(_atom(part))
    if groups:
        raise _invalid(groups[-1][1], "( is never closed")
    return [*words, '""'] if item is None else words


def _atom(part: re.Match[str]) -> str:
    if part["name"]:
        return _Name(part["name"])
    if part[0] == ".":
        return f"/[{_ANY}]/"
    if part["literal"] is not None:
        text = "".join(_character(x, part) for x in re.findall(_CHARACTER, part["literal"], re.DOTALL))
        return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
    if part["set"] is None:
        raise _invalid(part, f"{part[0]} is never closed" if part[0] in '"[' else f"{part[0]} is unexpected")
    negated, ranges = part["set"].startswith("^"), ""
    for first, last in _RANGE.findall(part["set"], negated):
        low, high = (ord(_character(x, part)) for x in (first, last or first))
        if low > high:
            raise _invalid(part, f"the range {first}-{last} runs backwards")
        ranges += f"\\x{{{low:x}}}-\\x{{{high:x}}}"
    if not ranges:
        negated, ranges = not negated, _ANY
    return f"/[{'^' * negated}{ranges}]/"


def _character(spelling: str, part: re.Match[str]) -> str:
    if len(spelling) > 2:
        code = int(spelling[2:], 16)
        if code <= 0x10FFFF and not 0xD800 <= code <= 0xDFFF:
            return chr(code)
    elif len(spelling) == 1 or not spelling[1].isalnum():
        return spelling[-1]
    elif spelling[1] in _CONTROLS:
        return _CONTROLS[spelling[1]]
    raise _invalid(part, f"{spelling} is no character")


def _invalid(part: re.Match[str], cause: str) -> GrammarError:
    line = part.string.count("\n", 0, part.start()) + 1
    return GrammarError(f"the grammar is not valid GBNF: on line {line}, {' '.join(cause.split())}")
