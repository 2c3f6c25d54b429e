"""Pieces of llguidance's Lark."""

import json
import re

from forerun.sampling.schemas.reading import Schema

ANY = "(?s:.*)"
# As templates write JSON. The next turn's prompt then repeats the call's tokens, and they are in the cache.
_SPACING = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
# Without it, a model that has begun `\u00e9` can only end it as a control character.
_STYLE = _SPACING | {"json_allow_general_unicode_escapes": True}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def escaped(text: str) -> str:
    """A regular expression for just this text."""
    return re.sub(r"[\x00-/:-@\[-^`{-\x7f]", lambda found: f"\\x{ord(found[0]):02x}", text)


def without(text: str) -> str:
    """A terminal for any text that does not hold this one."""
    return f"/{ANY}/ & ~/{ANY}{escaped(text)}{ANY}/"


def json_rule(schema: Schema) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _STYLE})
