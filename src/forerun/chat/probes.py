"""Renders small conversations through a chat template, to see what it makes of them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from forerun.chat.conversation import Message, Tool, tool_call, tool_result
from forerun.chat.dialects.samples import ARGUMENTS, NAMES
from forerun.chat.template import ChatTemplate, Parted

_SCHEMA = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "A."} for key in ARGUMENTS},
}
TOOLS = [Tool(name, "probe_description", _SCHEMA | {"required": []}).declaration() for name in NAMES]
ID = re.compile(r"probeid0\d")  # of nine characters, as Mistral's templates demand


class Prober:
    """A probe that the template refuses renders as nothing."""

    def __init__(self, template: ChatTemplate, variables: Mapping[str, Any]) -> None:
        self.source, self.end_of_text = template.source, template.tokenizer.named.get("eos_token")
        self._template = template
        self._variables = {**variables, "add_generation_prompt": True}
        # A template that was written for tools alone may loop over them without asking if there are any.
        self.needs_tools = not self.render([USER]) and bool(self.render([USER], tools=[]))
        if self.needs_tools:
            self._variables["tools"] = []
        self.shows_tools = "probe_description" in self.render([USER], tools=TOOLS)

    def render(self, messages: Sequence[Message], **variables: Any) -> str:
        return self._template.probe(messages, self._variables | variables)

    def render_parted(self, messages: Sequence[Message], parted: Parted) -> str:
        return self._template.probe(messages, self._variables, parted)

    def after_user(self, *messages: Message, **variables: Any) -> str:
        """What follows a user's words, where there are tools. With no message: the generation prompt."""
        tools = {"tools": TOOLS} if self.shows_tools else {}
        text = self.render([USER, *messages], add_generation_prompt=not messages, **tools, **variables)
        return text.partition(USER["content"])[2]

    def shows(self, *roles: str) -> bool:
        text = self.render([said(role, f"probe_{n}") for n, role in enumerate(roles)])
        return re.search(".*".join(f"probe_{n}" for n in range(len(roles))), text, re.DOTALL) is not None


def said(role: str, content: str, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


USER = said("user", "probe_user")


def calling(count: int, arguments: Any, content: str = "", **more: Any) -> Message:
    calls = [tool_call(f"probeid0{n}", name, arguments) for n, name in enumerate(NAMES[:count])]
    return said("assistant", content, tool_calls=calls, **more)


def results(asking: Message) -> list[Message]:
    return [
        tool_result(x["id"], "probe_result") | {"name": x["function"]["name"]} for x in asking["tool_calls"]
    ]
