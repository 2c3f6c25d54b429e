"""Calls that are JSON objects: Hermes and Qwen put them between tags, and Llama 3 makes them the answer."""

import re
from collections.abc import Mapping

from forerun.chat.conversation import Tool
from forerun.chat.cursor import Cursor, Sink, Waiting
from forerun.chat.dialects.dialect import Demands
from forerun.chat.dialects.tagged import Tagged
from forerun.chat.transcript import Transcript
from forerun.sampling.schemas.lark import ANY, escaped, json_rule, literal
from forerun.sampling.schemas.reading import Schema, moved

_PYTHON_TAG = "<|python_tag|>"
_NAME = re.compile(r'[^"\s<]*')
_IN_STRING = re.compile(r'[^"\\]*')
_OUTSIDE = re.compile(r'[^"{}<]*')
_BETWEEN_CALLS = re.compile(r"[ \t\r\n;]*")
# Whatever the reader could take for a call of Llama's, up to the tool's name.
_CALL_START = r' (<\|python_tag\|> )?\{ ("type" : "function" , )?"name" : "'.replace(" ", r"[ \t\r\n]*")


class Hermes(Tagged):
    def read_call(self, cursor: Cursor, out: Transcript, tools: Mapping[str, Tool]) -> Waiting[bool]:
        return _read_call(cursor, out, tools)

    def call(self, name: str, arguments: str) -> str:
        head = f'\n{{"name": "{name}", "arguments": '
        return f'{literal(head)} {arguments} "}}\\n"'

    def arguments(self, rule: str, schema: Schema) -> str:
        return f"{rule}: {json_rule(schema)}"


class Llama3:
    """A call is told from an answer in JSON by coming first and naming a tool."""

    tags = ()

    def read(self, cursor: Cursor, out: Transcript, tools: Mapping[str, Tool]) -> Waiting[None]:
        cursor.record()
        yield from cursor.take_spaced(_PYTHON_TAG)
        while True:
            finished = yield from _read_call(cursor, out, tools)
            out.end_call(cursor.recorded(), finished)
            if not finished:
                break
            cursor.record()
            yield from cursor.word(_BETWEEN_CALLS)
            if (yield from cursor.ended()):
                break
        yield from cursor.rest(out.text)

    def arguments(self, rule: str, schema: Schema) -> str:
        return f"{rule}: {json_rule(schema)}"

    def grammar(self, demands: Demands) -> str:
        asked = demands.conversation
        if demands.answer is not None and not asked.must_call:
            return f"start: {json_rule(_call_or_answer(demands.schemas, demands.answer))}"
        names = "|".join(escaped(tool.name) for tool in asked.tools)
        text = f'TEXT: /{ANY}/ & ~/{_CALL_START}({names})"{ANY}/'
        if not demands.schemas:
            return f"start: TEXT\n{text}"
        tag = f"<[{demands.controls[_PYTHON_TAG]}]>? " if _PYTHON_TAG in demands.controls else ""
        more = '(("; " | "\\n") call)*' if asked.many_calls else ""
        rules = [f"start: {tag}call {more}"] if asked.must_call else [f"start: TEXT | {tag}call {more}", text]
        calls = []
        for n, (name, schema) in enumerate(demands.schemas.items()):
            # One terminal up to the arguments: the lexer ends none while free text could also match.
            tail = literal(f'"name": "{name}", "parameters": ')
            rules += [
                f'HEAD{n}: "{{" "\\"type\\": \\"function\\", "? {tail}',
                self.arguments(f"tool{n}", schema),
            ]
            calls.append(f'HEAD{n} tool{n} "}}"')
        return "\n".join([*rules, f"call: {' | '.join(calls)}"])


def _call_or_answer(schemas: Mapping[str, Schema], answer: Schema) -> Schema:
    """Both start with a brace, so they must be one schema."""
    choices = [
        {
            "type": "object",
            "properties": {
                "name": {"const": name},
                "parameters": moved(schema, f"/anyOf/{n}/properties/parameters"),
            },
            "required": ["name", "parameters"],
            "additionalProperties": False,
        }
        for n, (name, schema) in enumerate(schemas.items())
    ]
    return {"anyOf": [*choices, moved(answer, f"/anyOf/{len(choices)}")]}


def _read_call(cursor: Cursor, out: Transcript, tools: Mapping[str, Tool]) -> Waiting[bool]:
    if not (yield from cursor.take_spaced("{")):
        return False
    typed = yield from cursor.take_spaced('"type"')
    if typed and not (yield from cursor.take_spaced(":", '"function"', ",")):
        return False
    if not (yield from cursor.take_spaced('"name"', ":", '"')):
        return False
    name = yield from cursor.word(_NAME)
    if name not in tools or not (yield from cursor.take('"')) or not (yield from cursor.take_spaced(",")):
        return False
    keyed = (yield from cursor.take_spaced('"arguments"')) or (yield from cursor.take('"parameters"'))
    if not keyed or not (yield from cursor.take_spaced(":", "{")):
        return False
    out.start_call(name)
    out.arguments("{")
    return (yield from _read_members(cursor, out.arguments)) and (yield from cursor.take_spaced("}"))


def _read_members(cursor: Cursor, sink: Sink) -> Waiting[bool]:
    """An object's inside, up to a closing brace that is not passed on. A tag outside a string ends it."""
    depth = 1
    while True:
        yield from cursor.span(_OUTSIDE, sink)
        if (yield from cursor.ended()) or (yield from cursor.sees("<")):
            return False
        mark = yield from cursor.character()
        depth += {"{": 1, "}": -1}.get(mark, 0)
        if depth == 0:
            return True
        sink(mark)
        while mark in ('"', "\\"):
            yield from cursor.span(_IN_STRING, sink)
            mark = yield from cursor.character()
            sink(mark)
            if mark != "\\":
                break
            sink((yield from cursor.character()))
