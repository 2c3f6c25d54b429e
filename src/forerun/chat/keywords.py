"""The keyword arguments of the Python API's chats, and the conversation that they describe."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict, cast

from forerun.chat.conversation import EFFORTS, Conversation, effort_level, thinking_for
from forerun.chat.template import Messages
from forerun.chat.tools import ToolLike, tool_of
from forerun.errors import ForerunError
from forerun.load.picture_sources import PictureSources
from forerun.options import Spec

_Choice = Literal["auto", "none", "required"]
_SWITCH, _BUDGET = Spec(bool, ""), Spec(int, "", low=0)
_CHECKS = {"parallel_tool_calls": _SWITCH, "continue_final_message": _SWITCH, "thinking_budget": _BUDGET}


class ChatKeywords(TypedDict, total=False):
    """None is the same as leaving one out."""

    tools: Sequence[ToolLike] | None
    tool_choice: str | Mapping[str, Any] | None  # auto, none, required, or a tool by its name
    parallel_tool_calls: bool | None
    thinking: bool | str | None  # or "auto", which leaves it to the template, or one of EFFORTS
    thinking_budget: int | None
    continue_final_message: bool | None


def checked(keywords: Mapping[str, Any]) -> ChatKeywords:
    """Those that are given."""
    names = ChatKeywords.__annotations__
    if unknown := [name for name in keywords if name not in names]:
        raise ForerunError(
            f"a chat has no argument {unknown[0]!r}; it takes {', '.join(names)} and chat_template_kwargs, "
            "and sampling options in a SamplingParams"
        )
    given = {name: value for name, value in keywords.items() if value is not None}
    given |= {name: spec.check(name, given[name]) for name, spec in _CHECKS.items() if name in given}
    if not isinstance(given.get("tools", ()), list | tuple):
        raise ForerunError(f"tools must be a list, not {type(given['tools']).__name__}")
    thinking = given.get("thinking", "auto")
    if not isinstance(thinking, bool) and thinking not in ("auto", "none", *EFFORTS):
        raise ForerunError(
            f"thinking must be True, False, auto or a level ({', '.join(EFFORTS)}), not {thinking!r:.80}"
        )
    return cast(ChatKeywords, given)


def conversation_of(
    messages: Messages, variables: Mapping[str, Any] | None, keywords: ChatKeywords
) -> Conversation:
    """`keywords` have been checked."""
    if not isinstance(variables, Mapping | None):
        raise ForerunError(f"chat_template_kwargs must be a mapping, not {variables!r}")
    thinking = keywords.get("thinking", "auto")
    effort = effort_level(thinking) if isinstance(thinking, str) else None
    if keywords and thinking == "auto":
        thinking = (variables or {}).get("enable_thinking")  # as the server reads it
    choice, name = _choice(keywords.get("tool_choice", "auto"))
    return Conversation(
        messages=messages,
        tools=[tool_of(tool) for tool in keywords.get("tools") or ()],
        tool_choice=choice,
        tool_name=name,
        parallel_calls=bool(keywords.get("parallel_tool_calls", True)),
        thinking=thinking if isinstance(thinking, bool) else thinking_for(effort),
        effort=effort,
        continue_final=bool(keywords.get("continue_final_message")),
        other_roles=True,
        variables=variables,
        sources=PictureSources(paths=True),
    )


def _choice(given: object) -> tuple[_Choice, str | None]:
    match given:
        case "auto" | "none" | "required":
            return given, None
        case str(name) | {"function": {"name": str(name)}}:
            return "required", name
    raise ForerunError(f"tool_choice must be auto, none, required or a tool's name, not {given!r:.80}")
