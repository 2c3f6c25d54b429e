"""Reads a call's arguments, in whichever syntax, and passes them on as JSON while they arrive."""

import re
import sys
from functools import cache

from forerun.chat.conversation import Tool
from forerun.chat.cursor import Cursor, Sink, Waiting
from forerun.chat.dialects.bare_values import ArgumentTypes
from forerun.chat.dialects.dialect import (
    Arguments,
    GemmaArguments,
    JsonArguments,
    PythonArguments,
    TaggedArguments,
)
from forerun.chat.dialects.markers import (
    BLANKS,
    NEVER,
    NOTHING,
    CharacterRun,
    Marker,
    either,
    exact,
    sometimes,
)
from forerun.chat.transcript import arguments_object, json_text, json_value

_KEY = Marker((CharacterRun(r"[^<>\n]", 1, 256),))
_PAD = sometimes(exact("\n"))
_BRACE = BLANKS + exact("{")
_IN_STRING = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
_OUTSIDE = re.compile(r'[^"{}<]*')
_WORD = re.compile(r"""[^{}\[\](),:=<"'\n]*""")
_KEYWORD, _BARE_KEY = re.compile(r"[^=<\n]*"), re.compile(r"[^:<\n]*")
_NO_BARE_KEY = either(*map(exact, "\"'})"))
_AFTER_KEY = either(exact(":"), exact("="))
_HEX = Marker((CharacterRun("[0-9A-Fa-f]", 8, 8),))
_MARKS = {"{": "{", "[": "[", "(": "[", "}": "}", "]": "]", ")": "]", ":": ": ", "=": ": "}
_WORDS = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = {x: "\\" + x for x in '\\"bfnrtu'} | {"'": "'", "x": r"\u00", "a": r"\u0007", "v": r"\u000b"}
_TAG_START = exact("<")


def opening(syntax: Arguments) -> Marker:
    """What `read_arguments` expects to have been read."""
    return _BRACE if isinstance(syntax, JsonArguments | GemmaArguments) else NOTHING


def read_arguments(cursor: Cursor, sink: Sink, syntax: Arguments, tool: Tool, tail: Marker) -> Waiting[bool]:
    """Passes on the object without its braces, and says whether it came to an end."""
    match syntax:
        case JsonArguments():
            return read_json(cursor, sink)
        case PythonArguments():
            return _read_literals(cursor, sink, ")")
        case GemmaArguments(quote):
            return _read_literals(cursor, sink, "}", exact(quote))
        case TaggedArguments():
            return _read_tagged(cursor, sink, syntax, tool, tail)


def read_json(cursor: Cursor, sink: Sink) -> Waiting[bool]:
    """An object's inside, up to a closing brace that is not passed on. A tag outside a string ends it."""
    depth = 1
    while True:
        yield from cursor.span(_OUTSIDE, sink)
        if (yield from cursor.ended()) or (yield from cursor.sees(_TAG_START)):
            return False
        mark = yield from cursor.character()
        depth += {"{": 1, "}": -1}.get(mark, 0)
        if depth == 0:
            return True
        sink(mark)
        while mark in ('"', "\\"):
            yield from cursor.span(_IN_STRING['"'], sink)
            mark = yield from cursor.character()
            sink(mark)
            if mark != "\\":
                break
            sink((yield from cursor.character()))


def _read_literals(cursor: Cursor, sink: Sink, closer: str, quote: Marker = NEVER) -> Waiting[bool]:
    """Python's or Gemma's, word by word. Whether the words make an object shows when the JSON is parsed."""
    keyed, comma = [True], ""  # for each open bracket, whether its items have keys
    key_due = True
    while True:
        yield from cursor.blanks()
        bare_key = _KEYWORD if closer == ")" and len(keyed) == 1 else _BARE_KEY
        due, key_due = key_due and not (yield from cursor.sees(_NO_BARE_KEY)), False
        if word := (yield from cursor.word(bare_key if due else _WORD)).rstrip():
            yield from cursor.blanks()
            if not (yield from cursor.sees(_AFTER_KEY)):
                sink(comma + _WORDS.get(word, word))
                comma = " "  # so that no second word joins it
                continue
            sink(comma + json_text(word))
        elif (yield from cursor.skip(quote)):
            sink(comma + '"')
            if not (yield from cursor.until(quote, _inside_string(sink))):
                return False
            yield from cursor.skip(quote)
            sink('"')
        elif (yield from cursor.ended()) or (yield from cursor.sees(_TAG_START)):
            yield from cursor.skip_start_of(quote)
            return False
        elif (mark := (yield from cursor.character())) in _IN_STRING:
            sink(comma + '"')
            if not (yield from _read_string(cursor, sink, mark)):
                return False
            sink('"')
        elif mark == ",":
            comma, key_due = ", ", keyed[-1]  # it is held, since the last item may have one too
            continue
        else:
            if mark in "{[(":
                keyed.append(key_due := mark == "{")
            elif mark in "}])":
                keyed.pop()
            if not keyed:
                return mark == closer
            sink(("" if mark in "}])" else comma) + _MARKS[mark])
        comma = ""


def _read_string(cursor: Cursor, sink: Sink, quote: str) -> Waiting[bool]:
    """Python's. The digits of an escape follow as any other text does."""
    plain = _inside_string(sink)
    while True:
        yield from cursor.span(_IN_STRING[quote], plain)
        if (mark := (yield from cursor.character())) != "\\":
            return mark == quote
        letter = yield from cursor.character()
        digits = (yield from cursor.take(_HEX)) if letter == "U" else None
        if letter in _ESCAPES:
            sink(_ESCAPES[letter])
        elif digits and 0xE000 <= int(digits, 16) <= sys.maxunicode:
            plain(chr(int(digits, 16)))
        elif digits and digits.startswith("0000"):
            sink(f"\\u{digits[4:]}")
        else:
            plain(f"\\{letter}{digits or ''}")


def _inside_string(sink: Sink) -> Sink:
    return lambda text: sink(json_text(text)[1:-1])


def _read_tagged(
    cursor: Cursor, sink: Sink, tags: TaggedArguments, tool: Tool, tail: Marker
) -> Waiting[bool]:
    types = ArgumentTypes(tool.parameters or {})
    before_key, closer, end = _value_markers(tags, tail)
    separator = ""
    while (yield from cursor.skip(before_key)):
        if not (found := (yield from cursor.word_before(_KEY, tags.after_key))):
            yield from cursor.skip_start_of(_KEY + tags.after_key)
            return False
        key, after_key = found
        sink(f"{separator}{json_text(key)}: ")
        if tags.padded:
            yield from cursor.skip(_PAD)
        flagged = bool(tags.string_flag) and tags.string_flag in after_key
        if not (yield from _read_value(cursor, sink, types, key, flagged, end)):
            return False
        yield from cursor.skip(closer)
        separator = ", "
    return not (yield from cursor.skip_start_of(before_key))


@cache
def _value_markers(tags: TaggedArguments, tail: Marker) -> tuple[Marker, Marker, Marker]:
    """A closing tag ends a value only where the call goes on. Anywhere else it is part of the value."""
    closer = _PAD + tags.after_value if tags.padded else tags.after_value
    return BLANKS + tags.before_key, closer, closer + BLANKS + either(tags.before_key.lstrip(), tail.strip())


def _read_value(
    cursor: Cursor, sink: Sink, types: ArgumentTypes, key: str, flagged: bool, end: Marker
) -> Waiting[bool]:
    """A string is passed on as it arrives. A value of unknown type must wait for its end."""
    streamed = types.is_string(key, flagged)
    sink('"' * streamed)
    cursor.record()
    ended = yield from cursor.until(end, _inside_string(sink) if streamed else lambda text: None)
    text = cursor.recorded()
    if ended:
        spelled = json_text(text) if streamed else _typed(text, types, key, flagged)
        sink('"' if streamed else spelled)
        types.narrow(key, arguments_object(spelled))
    return ended


def _typed(text: str, types: ArgumentTypes, key: str, flagged: bool) -> str:
    """As JSON. Where a string will do, it is one unless it reads as another value that the schema allows."""
    spelled = text.strip()
    if json_value(spelled) is ... and json_value(spelled := _from_python(spelled)) is ...:
        return json_text(text)
    if not types.takes_strings(key):
        return spelled
    value = arguments_object(spelled)
    other = not isinstance(value, str) and types.allows(key, value)
    return spelled if other and not (flagged and types.allows(key, text)) else json_text(text)


def _from_python(text: str) -> str:
    """Templates' `string` filter writes True, None, lists and objects as Python does."""
    if not text.startswith(("[", "{")):
        return _WORDS.get(text, text)
    cursor, pieces = Cursor(), list[str]()
    cursor.extend(f"_={text})")
    cursor.close()
    next(_read_literals(cursor, pieces.append, ")"), None)
    return "".join(pieces).removeprefix('"_": ') if cursor.exhausted else text
