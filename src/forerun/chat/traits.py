"""What a chat template can show, found by rendering small conversations and looking for their words."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from forerun.chat.conversation import EFFORTS, tool_call
from forerun.chat.dialects.dialect import Dialect
from forerun.chat.dialects.samples import ARGUMENTS
from forerun.chat.discovery import REASONING_KEYS
from forerun.chat.probes import USER, Prober, calling, results, said
from forerun.chat.template import ChatTemplate, Messages
from forerun.chat.turns import TurnRules, turn_rules

_SWITCHES = ("enable_thinking", "thinking")
_USUAL_EFFORTS = ("low", "medium", "high")


@dataclass(frozen=True, kw_only=True)
class Traits:
    system: bool  # it shows a first system message
    late_system: bool  # and one anywhere else
    repeats: bool  # it takes two messages in a row from one role
    turns: TurnRules

    switches: tuple[str, ...]  # the variables that turn reasoning on and off
    always_thinks: bool  # there is no switch, and the model reasons unasked
    efforts: tuple[str, ...]  # the levels of `reasoning_effort` that it knows
    reasoning_key: str  # of a message's reasoning

    needs_tools: bool  # `tools` must be a list, even if it is empty
    tools: bool = False  # it shows the tools
    tools_in_system: bool = False  # which it looks for in the system message, as JSON
    calls: bool = False  # it shows calls
    results: bool = False
    arguments_as_text: bool = False
    short_ids: bool = False  # a call's id must have nine characters
    many_calls: bool = True  # in one message
    text_beside_calls: bool = True  # false if it skips either, and shows the text in a message of its own
    reasoning_beside_text: bool = True  # in a message with calls


def traits_of(prober: Prober, dialect: Dialect) -> Traits:
    shows = prober.shows
    blind = not shows("user")  # it needs variables, or an opening, that the probes lack, so they tell nothing
    switches = tuple(
        x for x in _SWITCHES if prober.render([USER], **{x: True}) != prober.render([USER], **{x: False})
    )
    with_tools = {} if dialect.name == "generic" else _with_tools(prober)
    return Traits(
        system=blind or shows("system", "user"),
        late_system=blind or shows("system", "user", "assistant", "system", "user"),
        repeats=blind or shows("user", "user", "assistant", "assistant", "user"),
        turns=turn_rules(prober, json.dumps(ARGUMENTS) if with_tools.get("arguments_as_text") else ARGUMENTS),
        switches=switches,
        always_thinks=not switches and _thinks_unasked(prober, dialect),
        efforts=_efforts(prober),
        reasoning_key=_reasoning_key(prober),
        needs_tools=prober.needs_tools,
        **with_tools,
    )


def nearest_effort(effort: str, known: tuple[str, ...]) -> str:
    """Of two that are as near, the higher."""
    return min(reversed(known), key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort)))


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


def _with_tools(prober: Prober) -> dict[str, bool]:
    def exchange(count: int, content: str = "", **more: Any) -> str:
        asking = calling(count, arguments, content, **more)
        return prober.after_user(asking, *results(asking))

    arguments: Any = ARGUMENTS
    one = exchange(1)
    if as_text := not all(word in one for word in ARGUMENTS):
        arguments = json.dumps(ARGUMENTS)
        one = exchange(1)
    in_system = "probe_tools" in prober.render([said("system", "Hi", tools="probe_tools"), USER])
    found = {
        "tools": prober.shows_tools or in_system,
        "tools_in_system": in_system and not prober.shows_tools,
    }
    if "probe_v1" not in one:
        answered = prober.after_user(said("assistant", "Wait."), *results(calling(1, arguments)))
        return found | {"results": "probe_result" in answered}
    asking = calling(1, arguments)
    renamed = asking | {"tool_calls": [asking["tool_calls"][0] | {"id": "call_0123456789"}]}
    with_text = exchange(1, "probe_text")
    together = all(word in with_text for word in ("probe_text", "probe_v1"))
    aside = said("assistant", "probe_text")
    apart = prober.after_user(
        aside, asking, *results(asking), said("assistant", "Done."), said("user", "So?")
    )
    return found | {
        "calls": True,
        "results": "probe_result" in one,
        "arguments_as_text": as_text,
        "short_ids": not prober.after_user(renamed, *results(renamed)),
        "many_calls": exchange(2).count("probe_v1") == 2,
        "text_beside_calls": together or "probe_text" not in apart,
        "reasoning_beside_text": bool(exchange(1, "probe_text", **dict.fromkeys(REASONING_KEYS, "Hm."))),
    }


def _thinks_unasked(prober: Prober, dialect: Dialect) -> bool:
    """Mistral's templates know of reasoning whether their model does or not."""
    tags = dialect.reasoning
    return tags is not None and (tags.open != "[THINK]" or tags.open in prober.render([USER]))


def _reasoning_key(prober: Prober) -> str:
    for key in REASONING_KEYS:
        answers = (
            said("assistant", "Yes.", **{key: "probe_thought"}),
            calling(1, ARGUMENTS, **{key: "probe_thought"}),
        )
        if any("probe_thought" in prober.after_user(answer) for answer in answers):
            return key
    return REASONING_KEYS[0]


def _efforts(prober: Prober) -> tuple[str, ...]:
    """A template may refuse a level that it does not know, take it for its default, or print it."""

    def prompt(level: str) -> str:
        return prober.render([USER], reasoning_effort=level, **dict.fromkeys(_SWITCHES, True))

    if "reasoning_effort" not in prober.source:
        return ()
    prompts, unknown = {level: prompt(level) for level in EFFORTS}, prompt("probe")
    if len(set(prompts.values())) == 1:
        return ()
    taken = [level for level in EFFORTS if prompts[level]]
    named = [level for level in taken if re.search(f"""["']{level}["']""", prober.source)]
    if not unknown:
        return tuple(taken)
    if any(prompts[level] == unknown for level in named):  # so the others would get that level
        return tuple(named)
    return tuple(level for level in taken if level in named or level in _USUAL_EFFORTS)
