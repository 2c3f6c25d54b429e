"""Reads a checkpoint's `response_template`, in which transformers describes how to parse the model's answers.

Its regular expressions are turned into a sample of a call. One that allows more than one spelling gives none.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from forerun.chat.dialects.dialect import CallForm, ReasoningTags
from forerun.chat.dialects.samples import ARGUMENTS, NAMES, form_of

_GROUP = r"\(\?P<(\w+)>(?:\\.|\[(?:\\.|[^\]\\])*\]|[^()\[\\])*\)"
_PIECE = re.compile(rf"(?s){_GROUP}|(\\[sn][*+?]|\n[*+?])|\\n|\\(\W)|([^\\.*+?|()\[{{^$])")
_PLACEHOLDER = re.compile(r"\{(?:content\.)?(\w+)\}")


def stated_reasoning(template: Mapping[str, Any]) -> ReasoningTags | None:
    for name in ("thinking", "reasoning_content", "reasoning"):
        field = _mapping(template, "fields", name)
        opener, closer = _anchor(field, "open"), _anchor(field, "close")
        if opener and closer and opener.strip() and closer.strip():
            return ReasoningTags(opener.lstrip(), closer)
    return None


def stated_calls(template: Mapping[str, Any]) -> CallForm | None:
    field = _mapping(template, "fields", "tool_calls")
    opener, closer = _anchor(field, "open"), _anchor(field, "close") or ""
    if not opener or (body := _body(field, named=NAMES[0] in opener)) is None:
        return None
    other = body.replace(*NAMES)
    if field.get("content") == "python-call-list" or field.get("transform_each"):
        return form_of(f"{opener}[{body}]{closer}", f"{opener}[{body}, {other}]{closer}")
    one = opener + body + closer
    return form_of(one, one + one.replace(*NAMES))


def _body(field: Mapping[str, Any], named: bool) -> str | None:
    """What lies between the anchors. If `named`, the first of them holds the tool's name."""
    options, pairs = _mapping(field, "content_args"), ARGUMENTS.items()
    match field.get("content"), options.get("string_delims"):
        case "python-call-list", _:
            return NAMES[0] + "(" + ", ".join(f'{key}="{value}"' for key, value in pairs) + ")"
        case "xml-inline", _:
            members = [_sample(options.get("tag_pattern"), key=key, value=value) for key, value in pairs]
            return None if None in members else "".join(map(str, members))
        case "json", [[str(quote), _]]:
            return "{" + ",".join(f"{key}:{quote}{value}{quote}" for key, value in pairs) + "}"
        case "json", _ if named:
            return json.dumps(ARGUMENTS)
        case "json", _:
            function = _mapping(field, "transform", "function")
            found = {key: _PLACEHOLDER.fullmatch(str(function.get(key))) for key in ("name", "arguments")}
            keys = [match[1] if match else key for key, match in found.items()]
            return json.dumps(dict(zip(keys, (NAMES[0], ARGUMENTS), strict=True)))
    return None


def _anchor(field: Mapping[str, Any], key: str) -> str | None:
    match field.get(key):
        case str(text) | [str(text), *_]:
            return text
    return _sample(field.get(f"{key}_pattern"), name=NAMES[0])


def _sample(pattern: object, **groups: str) -> str | None:
    """A text that the pattern matches, with these texts in its groups and a line break for any blanks."""
    if not isinstance(pattern, str) or len(pattern) > 500:
        return None
    text, at = "", 0
    while at < len(pattern):
        if not (piece := _PIECE.match(pattern, at)) or (piece[1] and piece[1] not in groups):
            return None
        text += groups[piece[1]] if piece[1] else piece[3] or piece[4] or "\n"
        at = piece.end()
    return text


def _mapping(value: Any, *path: str) -> Mapping[str, Any]:
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value if isinstance(value, Mapping) else {}
