"""The grammar of an answer that must fit a schema.

A schema that llguidance compiles is left to it. Any other gets the rules that a tool's would.
"""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from pydantic_core import SchemaError

from forerun.errors import GrammarError
from forerun.sampling.schemas.reading import Schema, Unenforceable
from forerun.sampling.schemas.rules import UNSUPPORTED, Check
from forerun.sampling.schemas.shapes import Shapes
from forerun.sampling.schemas.syntax import JSON
from forerun.sampling.schemas.values import RuleWriter
from forerun.sampling.schemas.widths import TOO_WIDE, Widths

MAX_SCHEMA = 256_000  # characters
_BLANKS = r" |\n{1,2}[ \t]{0,32}"  # between two parts of JSON: enough to indent, and too few to run away in
# Without this, a model that has begun to write \u00e9 is forced into a control character.
_ESCAPES = {"json_allow_general_unicode_escapes": True}
_STYLES = (
    _ESCAPES | {"whitespace_pattern": _BLANKS},
    _ESCAPES | {"whitespace_pattern": _BLANKS, "whitespace_flexible": True},
    _ESCAPES | {"whitespace_flexible": False},
)
_log = logging.getLogger("forerun")


def response_source(schema: Schema, strict: bool, check: Check) -> tuple[str, str]:
    """What to compile: a "schema" and its text, or a "grammar" and its Lark."""
    text = _schema_text(schema)
    rules = _own_rules("answer", text, strict, check)
    return ("grammar", f"start: answer\n{rules}") if rules else ("schema", text)


def response_rules(rule: str, schema: Schema, strict: bool, check: Check) -> str:
    """The same as Lark rules, to stand beside those of calls."""
    text = _schema_text(schema)
    return _own_rules(rule, text, strict, check) or f"{rule}: %json {text}"


@lru_cache(maxsize=32)  # a batch brings the same schema again and again
def _own_rules(rule: str, text: str, strict: bool, check: Check) -> str:
    """Nothing, if llguidance's will do."""
    schema = json.loads(text)
    narrow = True
    with suppress(Unenforceable, RecursionError, SchemaError):  # llguidance may still manage
        narrow = Widths(Shapes(schema, lambda what: None), ordered=True).fits((schema,))
    style = schema["x-guidance"]
    if style not in _STYLES:  # its own options are for llguidance alone
        if not narrow:
            raise _refusal(TOO_WIDE)
        return ""
    fault = check(f"start: %json {text}") if narrow else TOO_WIDE
    if not fault and '"patternProperties"' not in text:
        return ""
    syntax = replace(JSON, space=f"(?:{_BLANKS})?" if "whitespace_pattern" in style else "")
    writer = RuleWriter(rule, schema, syntax, check, strict)
    try:
        rules = writer.write()
    except Unenforceable as error:
        if not fault or "Unsatisfiable" in fault:  # llguidance says which bounds conflict
            return ""
        raise _refusal(str(error), strict and str(error).startswith(UNSUPPORTED)) from error
    # llguidance allows a comma even where the patterns leave no key to follow it.
    if not fault and not writer.spent_patterns:
        return ""
    if TOO_WIDE in writer.eased:
        raise _refusal(TOO_WIDE)
    if words := dict.fromkeys(what.partition(" (")[0] for what in writer.eased):
        _log.warning("a response schema is not strict, so this is not enforced in it: %s", ", ".join(words))
    return rules


def _refusal(cause: str, easable: bool = False) -> GrammarError:
    return GrammarError(f"the schema cannot be used: {cause}; simplify it" + ", or turn strict off" * easable)


def _schema_text(schema: Schema) -> str:
    own = schema.get("x-guidance", {})
    if not isinstance(own, Mapping):
        raise GrammarError(f"the schema's x-guidance must be an object, not {own!r:.80}")
    style = own if own.get("whitespace_flexible") is False else {"whitespace_pattern": _BLANKS, **own}
    try:
        whole = {**schema, "x-guidance": {**_ESCAPES, **style}}
        text = json.dumps(whole, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except RecursionError as error:
        raise GrammarError("the schema is nested too deeply; flatten it") from error
    except (TypeError, ValueError) as error:
        raise GrammarError(f"the schema is not JSON: {error}") from error
    if len(text) > MAX_SCHEMA:
        raise GrammarError(
            f"the schema has {len(text)} characters, and the limit is {MAX_SCHEMA}; send a smaller one"
        )
    return text
