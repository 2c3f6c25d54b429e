"""From the Responses API's input items to the messages that chat templates read."""

from typing import Any

from forerun.chat import tool_call, tool_result
from forerun.chat.conversation import is_picture_part, left_out
from forerun.server.errors import ApiError
from forerun.server.messages import content_of, joined, without_billing
from forerun.server.parsing import Json
from forerun.server.protocols.responses.tools import Toolbox, fault, flat_name

_NEEDS = {
    "message": "a role (user, assistant, system or developer) and content",
    "function_call": "call_id, name and arguments, as strings",
    "custom_tool_call": "call_id, name and input, as strings",
    "function_call_output": "call_id and output",
    "custom_tool_call_output": "call_id and output",
    "tool_search_call": "an object as arguments",
    "tool_search_output": "a list of tools",
    "additional_tools": "a list of tools",
}


def chat_messages(instructions: str | None, items: str | list[Json], toolbox: Toolbox) -> list[Json]:
    """Tools that the items bring along go into `toolbox`."""
    instructions = without_billing(instructions or "")
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    if isinstance(items, str):
        return [*messages, {"role": "user", "content": items}]
    for n, item in enumerate(items):
        if message := _message(item, f"input[{n}]", toolbox):
            _append(messages, message)
    return messages


def _append(messages: list[Json], message: Json) -> None:
    """A turn's reasoning, text and calls come as separate items, and a template wants them as one message."""
    last = messages[-1] if messages else {}
    if message["role"] != "assistant" or last.get("role") != "assistant":
        messages.append({"content": ""} | message)
        return
    for key, value in message.items():
        if key == "tool_calls":
            last.setdefault(key, []).extend(value)
        elif key != "role":
            last[key] = joined([last.get(key), value])


def _message(item: Json, where: str, toolbox: Toolbox) -> Json | None:
    kind = item.get("type") or ("item_reference" if item.keys() - {"type"} == {"id"} else "message")
    match kind, item:
        case "message", {"role": "user", "content": content}:
            return {"role": "user", "content": _content(content, f"{where}.content")}
        case "message", {"role": "assistant" | "system" | "developer" as role, "content": content}:
            text = _text(content, f"{where}.content")
            return {"role": role, "content": text if role == "assistant" else without_billing(text)}
        case "reasoning", _:  # another server's may hold only a summary, or nothing that we can read
            thought = _text(item.get("content") or item.get("summary"), where)
            return {"role": "assistant", "reasoning_content": thought} if thought else None
        case "function_call", {"call_id": str(call), "name": str(name), "arguments": str(arguments)}:
            return _call(call, flat_name(name, item.get("namespace")), arguments)
        case "custom_tool_call", {"call_id": str(call), "name": str(name), "input": str(text)}:
            return _call(call, flat_name(name, item.get("namespace")), {"input": text})
        case "function_call_output" | "custom_tool_call_output", {"call_id": str(call), "output": output}:
            return tool_result(call, _content(output, f"{where}.output", in_result=True))
        case "tool_search_call", {"arguments": dict(query)}:
            return _call(str(item.get("call_id")), "tool_search", query)
        case "tool_search_output" | "additional_tools", {"tools": list(tools)}:
            found = [t for n, t in enumerate(tools) if toolbox.declare(t, f"{where}.tools[{n}]")]
            if kind == "additional_tools":
                return None
            names = ", ".join(str(tool.get("name")) for tool in found) or "none"
            return tool_result(str(item.get("call_id")), f"Tools found: {names}")
        case "web_search_call", _:  # of a conversation begun elsewhere; what it found is in the next message
            return None
        case "item_reference", _:
            problem = (
                "an item_reference needs a server that stores items; send the item itself (store: false)"
            )
        case str(), _ if kind in _NEEDS:
            problem = f"a {kind} needs {_NEEDS[kind]}"
        case _:
            problem = f"an item of type {kind!r:.80} is not supported"
    raise fault(where, problem)


def _call(call: str, name: str, arguments: str | Json) -> Json:
    return {"role": "assistant", "tool_calls": [tool_call(call, name, arguments)]}


def _content(content: Any, where: str, in_result: bool = False) -> str | list[Any]:
    """Texts and pictures."""
    if not isinstance(content, list):
        return _text(content, where)
    return content_of(
        part if is_picture_part(part) else (in_result and left_out(part)) or _part(part, f"{where}[{n}]")
        for n, part in enumerate(content)
    )


def _text(content: Any, where: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise ApiError(400, f"{where} must be a string or a list of text parts", param=where)
    return joined(_part(part, f"{where}[{n}]") for n, part in enumerate(content))


def _part(part: Any, where: str) -> str:
    match part:
        case {"type": "refusal", "refusal": str(text)} | {"text": str(text)}:
            return text
        case {"type": str(kind)} if not kind.endswith("text"):
            problem = f"a part of type {kind!r:.80} is not supported; send text only"
        case _:
            problem = 'a part is {"type": "input_text", "text": ...}'
    raise fault(where, problem)
