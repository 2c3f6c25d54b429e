"""Tools for a template that knows none: they, the calls and the results become text, in Hermes' style."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from forerun.chat.conversation import Tool
from forerun.chat.dialects.tagged import CLOSE, OPEN
from forerun.chat.transcript import json_text

_INSTRUCTIONS = f"""You can call the tools below. Each line gives one, with a JSON Schema of its arguments.
<tools>
%s
</tools>

To call a tool, write its name and its arguments as JSON between these tags:
{OPEN}
{{"name": "the tool's name", "arguments": {{"an argument": "its value"}}}}
{CLOSE}
Its result will come between <tool_response> tags. If you need no tool, just answer."""


def spelled_out(messages: list[dict[str, Any]], tools: Sequence[Tool]) -> list[dict[str, Any]]:
    result: list[dict[str, Any]] = []
    for role, run in groupby(messages, lambda message: message["role"]):
        if role == "tool":
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            result.append({"role": "user", "content": "\n".join(results)})
        else:
            result += map(_with_calls_as_text, run)
    if not tools:
        return result
    instructions = _INSTRUCTIONS % "\n".join(json_text(tool.declaration()["function"]) for tool in tools)
    if result[0]["role"] != "system":
        return [{"role": "system", "content": instructions}, *result]
    return [result[0] | {"content": f"{result[0]['content']}\n\n{instructions}"}, *result[1:]]


def _with_calls_as_text(message: dict[str, Any]) -> dict[str, Any]:
    message = dict(message)
    calls = [f"{OPEN}\n{json_text(call['function'])}\n{CLOSE}" for call in message.pop("tool_calls", ())]
    return message | {"content": "\n".join(filter(None, [message["content"], *calls]))}
