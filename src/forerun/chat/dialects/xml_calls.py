"""Qwen's XML calls. A string is bare and anything else is JSON, so only the schema tells 7 from "7"."""

from collections.abc import Mapping

from forerun.chat.conversation import Tool
from forerun.chat.cursor import Cursor, Sink, Waiting
from forerun.chat.dialects.tagged import Tagged
from forerun.chat.dialects.xml_grammar import END, NAME, parameter_rules
from forerun.chat.transcript import Transcript, json_text, json_value
from forerun.sampling.schemas.lark import literal
from forerun.sampling.schemas.reading import Schema, kind_of, kinds, members

# A closing tag ends a value only where the call goes on. Anywhere else it is part of the value.
_ENDS = tuple(f"{newline}{END}\n<{after}" for newline in ("\n", "") for after in ("parameter=", "/function>"))
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as the templates' `string` filter writes them


class QwenXml(Tagged):
    def read_call(self, cursor: Cursor, out: Transcript, tools: Mapping[str, Tool]) -> Waiting[bool]:
        name = yield from _read_name(cursor, "<function=")
        if name is None or name not in tools:
            return False
        root = tools[name].parameters or {}
        top = members(root)
        out.start_call(name)
        out.arguments("{")
        separator = ""
        while not (yield from cursor.take_spaced("</function>")):
            if (key := (yield from _read_name(cursor, "<parameter="))) is None:
                yield from cursor.take_start_of("</function>")
                return False
            out.arguments(f"{separator}{json_text(key)}: ")
            allowed = kinds(top["properties"].get(key, top.get("additionalProperties", True)), root)
            if not (yield from _read_value(cursor, out.arguments, allowed)):
                return False
            separator = ", "
        return True

    def call(self, name: str, arguments: str) -> str:
        head = f"\n<function={name}>\n<"
        return f'{literal(head)} {arguments} "/function>\\n"'

    def arguments(self, rule: str, schema: Schema) -> str:
        return parameter_rules(rule, schema)


def _read_name(cursor: Cursor, tag: str) -> Waiting[str | None]:
    if not (yield from cursor.take_spaced(tag)):
        yield from cursor.take_start_of(tag)
        return None
    name = yield from cursor.word(NAME)
    return name if (yield from cursor.take(">")) else None


def _read_value(cursor: Cursor, sink: Sink, allowed: set[str]) -> Waiting[bool]:
    yield from cursor.take("\n")
    if allowed == {"string"}:
        sink('"')
        if ended := (yield from cursor.until(_ENDS, lambda text: sink(json_text(text)[1:-1]))):
            sink('"')
    else:
        pieces: list[str] = []
        if ended := (yield from cursor.until(_ENDS, pieces.append)):
            sink(_typed("".join(pieces), allowed))
    return ended and (yield from cursor.take_spaced(END))


def _typed(text: str, allowed: set[str]) -> str:
    """As JSON. Text that is no value of another allowed type is a string."""
    spelled = _PYTHON.get(text.strip(), text.strip())
    value = json_value(spelled)
    fits = value is not ... and ("string" not in allowed or kind_of(value) in allowed - {"string"})
    return spelled if fits else json_text(text)
