"""Puts a client's messages into a shape that the template shows in full.

Every change depends on a message and those next to it, never on how the conversation goes on. So one turn's
prompt is the start of the next one's, as far as the template allows.

A few templates still leave things out, as they do in transformers. Mistral Nemo's and Mistral Small 3.2's
skip text beside calls, and gpt-oss's does in finished turns. Nemo's shows the system message only when a
user's message comes last.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from forerun.chat.conversation import Message, left_out, tool_call
from forerun.chat.dialects.dialect import CallForm
from forerun.chat.dialects.writing import with_calls_as_text, with_results_as_text, with_tools_as_text
from forerun.chat.template import plain_message, plain_messages
from forerun.chat.traits import Traits
from forerun.chat.transcript import json_text, json_value
from forerun.chat.turns import in_order
from forerun.errors import ForerunError

ROLE_ADVICE = "use system, developer, user, assistant or tool"
ROLES = {"system", "user", "assistant", "tool"}
_OTHER_NAMES = {"developer": "system", "function": "tool", "ipython": "tool"}


def normalised(messages: Sequence[Mapping[str, Any]], other_roles: bool) -> list[Message]:
    """Four roles, text for content, objects for arguments, and results in the order of their calls."""
    if isinstance(messages, list | tuple):
        messages = [_with_content(message) for message in messages]
    tidy = [_message(message, n, other_roles) for n, message in enumerate(plain_messages(messages))]
    result: list[Message] = []
    for role, group in groupby(tidy, lambda message: message["role"]):
        run = list(group)
        result += _matched(run, result[-1] if result else {}) if role == "tool" else run
    return result


def fitted(messages: list[Message], tools: list[Message], traits: Traits, form: CallForm) -> list[Message]:
    """`tools` are declarations, and `form` is how the model writes a call."""
    lead = next((n for n, message in enumerate(messages) if message["role"] != "system"), len(messages))
    if lead > 1 and (tools or not traits.late_system):  # templates put the tools beside just one
        messages = [_joined(messages[:lead]), *messages[lead:]]
    messages = _with_tools(messages, tools, traits, form)
    messages = [
        message | {"role": "user"}
        if message["role"] == "system" and not (traits.late_system if n else traits.system)
        else message
        for n, message in enumerate(messages)
    ]
    messages = in_order(messages, traits.turns, bool(tools))
    if traits.repeats:
        return messages
    result: list[Message] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        run = list(group)
        apart = role == "tool" or any("tool_calls" in message for message in run)
        result += run if apart else [_joined(run)]
    return result


def is_result(message: Mapping[str, Any]) -> bool:
    return message.get("role") in ("tool", "function", "ipython")


def text_of(message: Mapping[str, Any], index: int) -> str:
    """Its content, as `normalised` would make it."""
    return str(plain_message(_with_content(message), index)["content"])


def _with_content(message: Any) -> Any:
    """An assistant's message may hold only reasoning, a call in the older form, or a refusal."""
    if isinstance(message, Mapping) and message.get("refusal") and not message.get("content"):
        return {**message, "content": message["refusal"]}
    if isinstance(message, Mapping) and message.get("role") == "assistant":
        return {"content": None, **message}
    if isinstance(message, Mapping) and is_result(message):
        return _without_media(message)
    return message


def _without_media(result: Mapping[str, Any]) -> Mapping[str, Any]:
    """A note takes a line of its own, since the parts are joined with nothing between them.

    A protocol that sets its blocks apart by blank lines marks a picture as a `paragraph`.
    """
    if not isinstance(parts := result.get("content"), list | tuple):
        return result
    notes = [left_out(part) for part in parts]
    for n, note in enumerate(notes):
        if note:
            before, after = n > 0 and not notes[n - 1], n + 1 < len(notes)
            gap = "\n\n" if parts[n].get("paragraph") else "\n"
            notes[n] = gap * before + note + gap * after
    return {**result, "content": [note or part for note, part in zip(notes, parts, strict=True)]}


def _message(message: Message, index: int, other_roles: bool) -> Message:
    role = _OTHER_NAMES.get(message["role"], message["role"])
    if role not in ROLES and not other_roles:
        raise ForerunError(f"message {index} has the role {role!r:.40}; {ROLE_ADVICE}")
    if role == "user" and message.get("images"):
        raise ForerunError(
            f"message {index} has images, which only Ollama's routes read; make them parts of its content"
        )
    # Templates ask whether a key is there, not whether it holds anything.
    result = {key: value for key, value in message.items() if value is not None} | {"role": role}
    calls, old_call = result.pop("tool_calls", []), result.pop("function_call", None)
    if not isinstance(calls, list | tuple):
        raise ForerunError(f"the tool_calls of message {index} must be a list")
    if calls := calls or ([old_call] if old_call else []):
        if role != "assistant":
            raise ForerunError(f"message {index} has tool_calls, which only the assistant can make")
        result["tool_calls"] = [_call(call, index) for call in calls]
    reasoning = result.pop("reasoning_content", None) or result.pop("reasoning", None)
    if not isinstance(reasoning, str | None):
        raise ForerunError(f"the reasoning of message {index} must be text")
    return result | {"reasoning_content": reasoning} if reasoning else result


def _call(call: Any, index: int) -> Message:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ForerunError(f"a tool call in message {index} has no function's name")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str) and isinstance(json_value(arguments.strip() or "{}"), dict):
        try:
            arguments = json.loads(arguments.strip() or "{}")
        except ValueError as error:
            raise ForerunError(f"a tool call in message {index} holds too long a number") from error
    if not isinstance(arguments, Mapping):
        # Agents send back calls that were cut off. Refusing one would end the whole session.
        arguments = {"invalid_arguments": arguments}
    return tool_call(str(call.get("id") or ""), function["name"], arguments)


def _matched(results: list[Message], asking: Message) -> list[Message]:
    """Few templates show ids, so only its place tells the model which call a result answers."""
    calls = asking.get("tool_calls", [])
    places = {call["id"]: n for n, call in enumerate(calls)}
    found = [places.get(str(result.get("tool_call_id"))) for result in results]
    if None in found or len(places) < len(calls):
        return results
    ordered = sorted(results, key=lambda result: places[str(result["tool_call_id"])])
    return [
        {"name": calls[places[str(item["tool_call_id"])]]["function"]["name"], **item} for item in ordered
    ]


def _with_tools(
    messages: list[Message], tools: list[Message], traits: Traits, form: CallForm
) -> list[Message]:
    """Whichever of tools, calls and results the template does not show becomes text."""
    messages = [_in_templates_terms(message, traits) for message in messages]
    messages = (
        _calls_apart(messages, traits) if traits.calls else [with_calls_as_text(x, form) for x in messages]
    )
    if not traits.results:
        messages = with_results_as_text(messages)
    if tools and traits.tools_in_system:
        system = [] if messages and messages[0]["role"] == "system" else [{"role": "system", "content": ""}]
        first, *rest = system + messages
        return [first | {"tools": json_text([tool["function"] for tool in tools])}, *rest]
    if tools and not traits.tools:
        return with_tools_as_text(messages, tools, form, tagged_results=not traits.results)
    return messages


def _in_templates_terms(message: Message, traits: Traits) -> Message:
    message = dict(message)
    if reasoning := message.get("reasoning_content"):
        if message["content"] and "tool_calls" in message and not traits.reasoning_beside_text:
            message["content"] = f"{message.pop('reasoning_content')}\n\n{message['content']}"
        else:
            message.setdefault(traits.reasoning_key, reasoning)
    if traits.short_ids and message["role"] == "tool":
        message["tool_call_id"] = _short(str(message.get("tool_call_id", "")))
    if traits.short_ids and "tool_calls" in message:
        message["tool_calls"] = [call | {"id": _short(call["id"])} for call in message["tool_calls"]]
    return message


def _short(call_id: str) -> str:
    return call_id if len(call_id) == 9 else hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _calls_apart(messages: list[Message], traits: Traits) -> list[Message]:
    result: list[Message] = []
    waiting: list[Message] = []  # calls that each follow the result of the one before
    for message in messages:
        if message["role"] != "tool":
            result += waiting
            waiting = []
        elif waiting and result[-1]["role"] == "tool":
            result.append(waiting.pop(0))
        if calls := message.get("tool_calls"):
            if traits.arguments_as_text:
                calls = [_as_text(call) for call in calls]
            if message["content"] and not traits.text_beside_calls:
                result.append({key: value for key, value in message.items() if key != "tool_calls"})
                message = {"role": "assistant", "content": ""}
            if not traits.many_calls:
                waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]]
                calls = calls[:1]
            message = message | {"tool_calls": calls}
        result.append(message)
    return result + waiting


def _as_text(call: Message) -> Message:
    return tool_call(call["id"], call["function"]["name"], json_text(call["function"]["arguments"]))


def _joined(messages: list[Message]) -> Message:
    return messages[0] | {"content": "\n\n".join(message["content"] for message in messages)}
