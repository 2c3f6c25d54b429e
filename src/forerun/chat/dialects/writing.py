"""Writes tools, calls and results as text, for a template that does not show them."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from forerun.chat.conversation import Message
from forerun.chat.dialects.dialect import (
    Arguments,
    CallForm,
    GemmaArguments,
    JsonArguments,
    PythonArguments,
    TaggedArguments,
)
from forerun.chat.transcript import json_text

_INSTRUCTIONS = """You can call the tools below. Each line gives one, with a JSON Schema of its arguments.
<tools>
{tools}
</tools>

To call a tool, write its name and its arguments {how}:
{example}
{results}If you need no tool, just answer."""
_EXAMPLE = {"name": "the tool's name", "arguments": {"an argument": "its value"}}


def written(form: CallForm, functions: Sequence[Mapping[str, Any]]) -> str:
    """Calls as the model writes them. Each function has a `name` and `arguments`."""
    shape = form.shapes[0]
    calls = [
        f"{shape.head.usual}{shape.quote}{function['name']}{shape.quote}{shape.neck.usual}"
        f"{_arguments(form.arguments, function['arguments'])}{shape.tail.usual}"
        for function in functions
    ]
    start = ("" if form.usually_bare else form.open.usual) + form.lead.usual
    sections = calls if form.separator is None else [form.separator.usual.join(calls)]
    return "\n".join(start + section + form.foot.usual + form.close.usual for section in sections)


def with_tools_as_text(
    messages: list[Message], tools: Sequence[Mapping[str, Any]], form: CallForm, tagged_results: bool
) -> list[Message]:
    """`tools` are declarations, which join the system message."""
    between_tags = isinstance(form.arguments, JsonArguments) and form.close and form.shapes[0].quote
    instructions = _INSTRUCTIONS.format(
        tools="\n".join(json_text(tool["function"]) for tool in tools),
        how="as JSON between these tags" if between_tags else "in this form",
        example=written(form, [_EXAMPLE]),
        results="Its result will come between <tool_response> tags. " if tagged_results else "",
    )
    if not messages or messages[0]["role"] != "system":
        return [{"role": "system", "content": instructions}, *messages]
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{instructions}"}, *messages[1:]]


def with_calls_as_text(message: Message, form: CallForm) -> Message:
    message = dict(message)
    if calls := message.pop("tool_calls", ()):
        text = written(form, [call["function"] for call in calls])
        message["content"] = "\n".join(filter(None, [message["content"], text]))
    return message


def with_results_as_text(messages: list[Message]) -> list[Message]:
    result: list[Message] = []
    for role, run in groupby(messages, lambda message: message["role"]):
        if role == "tool":
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            result.append({"role": "user", "content": "\n".join(results)})
        else:
            result += run
    return result


def _arguments(syntax: Arguments, arguments: Mapping[str, Any]) -> str:
    match syntax:
        case JsonArguments():
            return json_text(arguments)
        case PythonArguments():
            return ", ".join(f"{key}={_python(value)}" for key, value in arguments.items()) + ")"
        case GemmaArguments(quote):
            return _gemma(arguments, quote)
        case TaggedArguments():
            return "".join(_tagged(syntax, key, value) for key, value in arguments.items())


def _python(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{json_text(key)}: {_python(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_python, value))}]"
    return json_text(value) if isinstance(value, str) else repr(value)


def _gemma(value: Any, quote: str) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_gemma(item, quote)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(_gemma(item, quote) for item in value)}]"
    return f"{quote}{value}{quote}" if isinstance(value, str) else json.dumps(value)


def _tagged(tags: TaggedArguments, key: str, value: Any) -> str:
    pad, after_key = "\n" * tags.padded, tags.after_key.usual
    if not isinstance(value, str):
        value = json_text(value)
        after_key = after_key.replace(tags.string_flag, '"false"') if tags.string_flag else after_key
    return f"{tags.before_key.usual}{key}{after_key}{pad}{value}{pad}{tags.after_value.usual}"
