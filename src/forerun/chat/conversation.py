"""What a client asks of a chat model, whatever its protocol."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from forerun.errors import ForerunError
from forerun.load.picture_sources import PictureSources

Message = dict[str, Any]

# Templates write a name into JSON and XML without escaping it.
_NAME = re.compile(r"[\w.:/@+-]{1,256}")
_MEDIA = re.compile("image|screenshot|audio|video|file|document")  # in the type of a part
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")  # from the least


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None  # a JSON Schema; None takes no arguments
    strict: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not _NAME.fullmatch(self.name):
            raise ForerunError(
                f"{self.name!r:.80} cannot name a tool; use up to 256 letters, digits and any of _-.:/@+"
            )
        if not isinstance(self.description, str | None):
            raise ForerunError(f"the description of the tool {self.name} must be text")
        if not isinstance(self.parameters, Mapping | None):
            raise ForerunError(f"the parameters of the tool {self.name} must be a JSON Schema object")

    def declaration(self) -> dict[str, Any]:
        """In the shape that templates expect."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description or "", "parameters": parameters}
        return {"type": "function", "function": function}


def effort_level(name: str | None) -> str | None:
    """The level that a client means. Names such as "default" and "auto" leave it to the template."""
    return "minimal" if name == "none" else name if name in EFFORTS else None


def thinking_for(effort: str | None) -> bool | None:
    """Whether a client that names this level wants any reasoning."""
    return None if effort is None else effort not in ("none", "minimal")


def tool_call(call_id: str, name: str, arguments: str | Mapping[str, Any]) -> dict[str, Any]:
    """A call in the shape of OpenAI's chat."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_result(call_id: str, content: str | list[Any]) -> dict[str, Any]:
    """The message that answers a call."""
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def is_picture_part(part: object) -> bool:
    return _medium(part) in ("image", "screenshot")


def left_out(part: object) -> str | None:
    """The note that stands for a picture, a sound or a file in a tool's result. Any other part has none.

    An agent cannot take back what a tool returned, so a refusal would end its whole task.
    """
    medium = _medium(part)
    return f"[{medium} left out: this model reads only text]" if medium else None


def _medium(part: object) -> str | None:
    kind = part.get("type") if isinstance(part, Mapping) else None
    found = _MEDIA.search(kind) if isinstance(kind, str) else None
    return found[0] if found else None


@dataclass(frozen=True, kw_only=True)
class Conversation:
    messages: Sequence[Mapping[str, Any]]  # in the shape of OpenAI's chat
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str | None = None  # the answer is one call of this tool
    parallel_calls: bool = True
    thinking: bool | None = None  # None leaves it to the template
    effort: str | None = None  # how much to reason, as the client named it: one of EFFORTS
    continue_final: bool | None = None  # None continues a final assistant message that has no calls
    other_roles: bool = False  # a message may have any role that the template shows
    variables: Mapping[str, Any] | None = None
    sources: PictureSources = field(default_factory=PictureSources, compare=False, repr=False)

    def __post_init__(self) -> None:
        names: set[str] = set()
        for tool in self.tools:
            if tool.name in names:
                raise ForerunError(f"two tools are named {tool.name}; give each its own name")
            names.add(tool.name)
        if self.tool_choice not in ("auto", "none", "required"):
            raise ForerunError(
                f"tool_choice must be auto, none, required or a tool, not {self.tool_choice!r:.80}"
            )
        if self.tool_name is not None and self.tool_name not in names:
            raise ForerunError(f"tool_choice names {self.tool_name!r:.80}, which is not among the tools")
        if self.tool_choice == "required" and not names:
            raise ForerunError("tool_choice requires a call, and there are no tools; give at least one")

    @property
    def callable_tools(self) -> Sequence[Tool]:
        if self.tool_name is not None:
            return [tool for tool in self.tools if tool.name == self.tool_name]
        return () if self.tool_choice == "none" else self.tools

    @property
    def must_call(self) -> bool:
        return self.tool_choice == "required" or self.tool_name is not None

    @property
    def many_calls(self) -> bool:
        return self.parallel_calls and self.tool_name is None
