"""Ollama's messages, in the shape that the chat layer takes."""

from collections import deque
from collections.abc import Sequence

from pydantic import Field

from forerun.chat import tool_call
from forerun.server.messages import joined
from forerun.server.parsing import Body, Json, ListOf


class CalledFunction(Body):
    name: str
    arguments: Json | str = Field(default_factory=dict)


class OllamaCall(Body):
    id: str = ""
    function: CalledFunction


class OllamaMessage(Body):
    role: str = Field(json_schema_extra={"enum": ["user", "assistant", "system", "tool"]})
    content: str = ""
    thinking: str = ""
    images: ListOf[str] = Field(default_factory=list, description="In base64.")
    tool_calls: ListOf[OllamaCall] = Field(default_factory=list)
    tool_name: str = ""
    tool_call_id: str = ""


def with_images(text: str, images: Sequence[str], role: str = "user") -> str | list[Json]:
    """A message's content. As in Ollama, pictures go before the question about them."""
    pictures, words = [{"type": "image", "data": x} for x in images], [{"type": "text", "text": text}]
    return text if not pictures else words + pictures if role == "tool" else pictures + words


def chat_messages(messages: Sequence[OllamaMessage]) -> list[Json]:
    """Every call gets an id, and every result that of its call: most of Ollama's clients send neither."""
    converted: list[Json] = []
    unanswered = _Unanswered([])
    thoughts: list[str] = []
    for n, message in enumerate(messages):
        role = message.role.lower()
        # Continue sends an answer's reasoning as a message of its own, before it.
        if role == "thinking" and not message.images:
            thoughts.append(message.content)
            continue
        result: Json = {"role": role, "content": with_images(message.content, message.images, role)}
        if role == "tool":
            result |= unanswered.take(message)
        else:
            calls = [
                tool_call(call.id or f"call_{n}_{place}", call.function.name, call.function.arguments)
                for place, call in enumerate(message.tool_calls)
            ]
            result["tool_calls"], unanswered = calls, _Unanswered(calls)
        if role == "assistant":
            result["reasoning_content"] = joined([*thoughts, message.thinking])
        thoughts.clear()
        converted.append(result)
    return converted


class _Unanswered:
    """One message's calls that have no result yet."""

    def __init__(self, calls: Sequence[Json]) -> None:
        self._calls = dict(enumerate(calls))
        self._places: dict[tuple[str, str], deque[int]] = {}
        for place, call in self._calls.items():
            for key in _keys(call["id"], call["function"]["name"]):
                self._places.setdefault(key, deque()).append(place)

    def take(self, result: OllamaMessage) -> Json:
        """The id and the name of the call that it answers."""
        for key in _keys(result.tool_call_id, result.tool_name):
            while places := self._places.get(key):
                if call := self._calls.pop(places.popleft(), None):
                    return {"tool_call_id": call["id"], "name": result.tool_name or call["function"]["name"]}
        return {"tool_call_id": result.tool_call_id, "name": result.tool_name or None}


def _keys(call_id: str, name: str) -> list[tuple[str, str]]:
    """What ties a result to a call, the surest first."""
    return [("id", call_id), ("name", name), ("order", "")]
