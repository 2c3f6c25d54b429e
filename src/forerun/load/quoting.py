"""Keeps text that spells a control token from becoming one.

The tokenizer finds control tokens first and normalizes what lies between them afterwards. So quoting swaps
a spelling's first character for a stand-in, and a normalizer swaps it back: too late for a match, but in
time for the text to split and merge exactly as any other.
"""

import re
from collections.abc import Collection

from forerun.errors import ForerunError

# A stand-in is this mark and one Yi syllable. All are printable and have no case, so they pass
# unchanged through a template's trim, upper and string filters.
_MARK = "\u2e0e"
_SYLLABLES, _MOST_OPENERS = 0xA000, 1165
_ESCAPED_STAND_IN = re.compile(r"\\u2e0e\\u(a[0-4][0-9a-f]{2})")


class Quoting:
    def __init__(self, spellings: Collection[str], tags: Collection[str] = ()) -> None:
        """`tags` are tokens such as <tool_call> that start with "<", and are not control tokens."""
        self._tags = re.compile(f"<(?={'|'.join(re.escape(tag[1:]) for tag in tags)})") if tags else None
        self._spellings = frozenset(spellings)
        self._lengths = sorted({len(spelling) for spelling in spellings})
        # The mark comes last, so that undoing the stand-ins in order never makes a new one.
        openers = [*sorted({spelling[0] for spelling in (*spellings, *tags)} - {_MARK}), _MARK]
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
        end = len(text.rstrip())

        def swap(match: re.Match[str]) -> str:
            opener, at = match[0], match.start()
            if opener == _MARK or any(text[at : at + length] in self._spellings for length in self._lengths):
                return self.stand_ins[opener]
            # The start of a spelling, which the next string that a template writes could finish.
            if 0 < end - at < max(self._lengths, default=0) and not opener.isalnum():
                tail = text[at:end]
                if any(spelling.startswith(tail) for spelling in self._spellings):
                    return self.stand_ins[opener]
            return opener

        quoted = self._openers.sub(swap, text)
        return self._tags.sub(self.stand_ins["<"], quoted) if tags and self._tags else quoted

    def unquote(self, text: str) -> str:
        for opener, stand_in in self.stand_ins.items():
            text = text.replace(stand_in, opener)
        return text


def keep_stand_ins(ascii_json: str) -> str:
    """Undo JSON's escaping of stand-ins, which would leave them in the prompt."""
    return _ESCAPED_STAND_IN.sub(lambda match: _MARK + chr(int(match[1], 16)), ascii_json)
