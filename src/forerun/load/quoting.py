"""Keeps text that spells a control token from becoming one.

The tokenizer finds control tokens first and normalizes what lies between them afterwards. So quoting swaps
a spelling's first character for a stand-in, and a normalizer swaps it back: too late for a match, but in
time for the text to split and merge exactly as any other.
"""

import re
from collections.abc import Collection
from functools import cached_property
from itertools import groupby
from os.path import commonprefix

from forerun.errors import ForerunError

# A stand-in is this mark and one Yi syllable. All are printable and have no case, so they pass
# unchanged through a template's trim, upper and string filters.
_MARK = "\u2e0e"
_SYLLABLES, _MOST_OPENERS = 0xA000, 1165
_ESCAPED_STAND_IN = re.compile(r"\\u2e0e\\u(a[0-4][0-9a-f]{2})")


class Quoting:
    def __init__(self, spellings: Collection[str], tags: Collection[str] = (), extra: str = "") -> None:
        """`tags` are tokens such as <tool_call> and [THINK] that are not control tokens.

        The `extra` characters get stand-ins too, though quoting writes none for them.
        """
        self._spellings, self._tags = sorted(spellings), sorted(tags)
        self._longest = max(map(len, spellings), default=0)
        # The mark comes last, so that undoing the stand-ins in order never makes a new one.
        openers = [*sorted({spelling[0] for spelling in (*spellings, *tags, *extra)} - {_MARK}), _MARK]
        if len(openers) > _MOST_OPENERS:
            raise ForerunError(
                f"the tokenizer's control tokens start with {len(openers):,} different characters, "
                f"and forerun handles {_MOST_OPENERS:,}"
            )
        self.stand_ins = {opener: _MARK + chr(_SYLLABLES + n) for n, opener in enumerate(openers)}
        self._openers = re.compile("|".join(map(re.escape, openers)))

    def verbatim(self, text: str) -> str:
        """Text that reaches the tokenizer as it is, control tokens included."""
        return text.replace(_MARK, self.stand_ins[_MARK])

    def quote(self, text: str, tags: bool) -> str:
        """Text in which the tokenizer finds no control token, nor with `tags` a tag."""
        if not self._openers.search(text):
            return text
        # The start of a spelling, which the next string that a template writes could finish.
        end = len(text.rstrip())
        last = self._openers.finditer(text, max(end - self._longest + 1, 0), end)
        begun = [x.start() for x in last if not x[0].isalnum() and self._begins(text[x.start() : end])]
        places = {*begun, *(match.start() for match in self._spelled.finditer(text))}
        pieces: list[str] = []
        done = 0
        for at in sorted(places):
            pieces += text[done:at], self.stand_ins[text[at]]
            done = at + 1
        quoted = "".join([*pieces, text[done:]])
        return self._tagged.sub(lambda x: self.stand_ins[x[0]], quoted) if tags and self._tags else quoted

    def unquote(self, text: str) -> str:
        for opener, stand_in in self.stand_ins.items():
            text = text.replace(stand_in, opener)
        return text

    def _begins(self, tail: str) -> bool:
        return any(spelling.startswith(tail) for spelling in self._spellings)

    @cached_property
    def _spelled(self) -> re.Pattern[str]:
        """Matches the first character of each spelling, and the mark."""
        return _first_characters([*self._spellings, _MARK])

    @cached_property
    def _tagged(self) -> re.Pattern[str]:
        return _first_characters(self._tags)


def _first_characters(texts: list[str]) -> re.Pattern[str]:
    groups = groupby(sorted(texts), lambda text: text[0])
    return re.compile("|".join(f"{re.escape(c)}(?={_any_of([x[1:] for x in xs])})" for c, xs in groups))


def _any_of(texts: list[str], depth: int = 16) -> str:
    """A pattern for sorted texts, as a trie, so that a thousand cost little more to try than one."""
    shared = commonprefix(texts)  # noqa: RUF071 (these are no paths)
    if shared == texts[0]:  # the others only go on from it
        return re.escape(shared)
    groups = groupby((text[len(shared) :] for text in texts), lambda rest: rest[0] if depth else rest)
    return f"{re.escape(shared)}(?:{'|'.join(_any_of(list(rests), depth - 1) for _, rests in groups)})"


def keep_stand_ins(ascii_json: str) -> str:
    """Undo JSON's escaping of stand-ins, which would leave them in the prompt."""
    return _ESCAPED_STAND_IN.sub(lambda match: _MARK + chr(int(match[1], 16)), ascii_json)
