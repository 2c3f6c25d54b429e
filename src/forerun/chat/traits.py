"""What a chat template can do, found by rendering small conversations and looking for their words."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from forerun.chat.conversation import Tool, tool_call, tool_result
from forerun.chat.template import ChatTemplate, Messages

_SPELLINGS = {
    "qwen-xml": r"<tool_call>\s*<function=probe_a>\s*<parameter=key>\s*probe_value",
    "hermes": r'<tool_call>\s*\{"name": ?"probe_a", ?"arguments": ?\{"key": ?"probe_value"',
    "llama3": r'\{"name": "probe_a", "parameters": \{"key": "probe_value"',
}
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOLS = [Tool(name, "probe_description", _SCHEMA).declaration() for name in ("probe_a", "probe_b")]


@dataclass(frozen=True, kw_only=True)
class Traits:
    dialect: str  # "generic" if the template spells calls in no way that is known here, or not at all
    thinks: bool
    system: bool  # it shows a first system message
    late_system: bool  # and one anywhere else
    repeats: bool  # it takes two messages in a row from one role
    arguments_as_text: bool = False
    many_calls: bool = True  # in one message
    text_beside_calls: bool = True


def traits_of(template: ChatTemplate) -> Traits:
    def render(*messages: dict[str, Any], tools: Any = None) -> str:
        return template.probe(messages, {"tools": tools})

    def shows(*roles: str) -> bool:
        text = render(*(_said(role, f"probe_{n}") for n, role in enumerate(roles)))
        return re.search(".*".join(f"probe_{n}" for n in range(len(roles))), text, re.DOTALL) is not None

    def called(names: list[str], arguments: Any, content: str = "") -> str:
        calls = [tool_call(f"call0000{n}", name, arguments) for n, name in enumerate(names)]
        results = [tool_result(x["id"], "probe_result") | {"name": x["function"]["name"]} for x in calls]
        return render(
            _said("user", "Hi"), _said("assistant", content) | {"tool_calls": calls}, *results, tools=_TOOLS
        )

    plain = {
        "thinks": "<think>" in template.source or "</think>" in template.source,
        "system": shows("system", "user"),
        "late_system": shows("system", "user", "assistant", "system", "user"),
        "repeats": shows("user", "user", "assistant", "assistant", "user"),
    }
    for arguments in ({"key": "probe_value"}, '{"key": "probe_value"}'):
        text = called(["probe_a"], arguments)
        dialect = next((name for name, spelling in _SPELLINGS.items() if re.search(spelling, text)), None)
        if dialect and "probe_description" in text and "probe_result" in text:
            return Traits(
                dialect=dialect,
                **plain,
                arguments_as_text=isinstance(arguments, str),
                many_calls=called(["probe_a", "probe_b"], arguments).count("probe_value") == 2,
                text_beside_calls="probe_text" in called(["probe_a"], arguments, "probe_text"),
            )
    if not shows("user"):  # it needs variables, or an opening, that the probes lack, so they tell nothing
        plain |= {"system": True, "late_system": True, "repeats": True}
    return Traits(dialect="generic", **plain)


def shows_all(template: ChatTemplate, messages: Messages, variables: Mapping[str, Any]) -> bool:
    """Whether the template has its own way to show each of these texts and calls."""
    marks: list[str] = []

    def mark() -> str:
        marks.append(f"probe_{len(marks)}_")
        return marks[-1]

    marked = [{**x, "content": x["content"] and mark()} for x in messages]
    for message in (x for x in marked if "tool_calls" in x):
        message["tool_calls"] = [tool_call(x["id"], mark(), {"key": mark()}) for x in message["tool_calls"]]
    return bool(marks) and set(marks) <= set(re.findall(r"probe_\d+_", template.probe(marked, variables)))


def _said(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}
