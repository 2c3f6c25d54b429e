"""Pieces of llguidance's Lark."""

import json
import re

ANY = "(?s:.*)"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def escaped(text: str) -> str:
    """A regular expression for just this text."""
    return re.sub(r"[\x00-/:-@\[-^`{-\x7f]", lambda found: f"\\x{ord(found[0]):02x}", text)
