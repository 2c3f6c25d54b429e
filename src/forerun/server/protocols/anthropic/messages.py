"""From Anthropic's content blocks and tools to the ones that chat templates read."""

from collections.abc import Iterator, Set
from typing import Any

from forerun.chat import Tool, tool_call, tool_result
from forerun.chat.conversation import left_out
from forerun.server.errors import ApiError
from forerun.server.messages import content_of, joined, without_billing
from forerun.server.parsing import Json
from forerun.server.protocols.anthropic.writer import unsign

_NEEDS = {
    "text": "text",
    "thinking": "thinking",
    "tool_use": "id, name and an object as input",
    "tool_result": "tool_use_id",
    "tool_reference": "tool_name",
    "search_result": "source, title and content",
    "document": "a source of type 'text' or 'content', as this server reads documents of text only",
}


def chat_messages(system: str | list[Json], messages: list[Json]) -> tuple[list[Json], set[str]]:
    """The conversation in OpenAI's shape, and the names of the tools that it has loaded or called."""
    reader = _Blocks()
    chat = list(reader.system(_placed(system, "system")))
    turns: list[tuple[str, list[tuple[Any, str]]]] = []
    for n, message in enumerate(messages):
        role = message.get("role")
        if role not in ("user", "assistant", "system"):
            raise ApiError(400, f"messages.{n}.role: must be user, assistant or system, not {role!r:.80}")
        if not turns or turns[-1][0] != role:  # neighbours of one role are one turn
            turns.append((role, []))
        turns[-1][1].extend(_placed(message.get("content"), f"messages.{n}.content"))
    read = {"user": reader.user, "assistant": reader.assistant, "system": reader.system}
    for role, blocks in turns:
        chat.extend(read[role](blocks))
    return chat, reader.loaded


def offered_tools(tools: list[Json], loaded: Set[str]) -> list[Tool]:
    """A deferred tool stays out of the prompt until it is among the `loaded`."""
    offered = []
    for n, tool in enumerate(tools):
        if (kind := tool.get("type")) not in (None, "custom"):
            raise ApiError(
                400,
                f"tools.{n}: the built-in tool {kind!r:.80} is not supported; "
                "declare a tool with a name and an input_schema",
            )
        match {"description": None} | tool:
            case {"name": str(name), "input_schema": dict(schema), "description": str() | None as about}:
                if not tool.get("defer_loading") or name in loaded:
                    offered.append(Tool(name, about, schema, strict=bool(tool.get("strict"))))
            case _:
                raise ApiError(400, f"tools.{n}: needs a name, an input_schema, and text as its description")
    return offered


class _Blocks:
    """Reads one turn's blocks, each with its place in the request."""

    def __init__(self) -> None:
        self.loaded: set[str] = set()

    def system(self, blocks: list[tuple[Any, str]]) -> Iterator[Json]:
        texts = [without_billing(self._text(*placed)) for placed in blocks]
        if any(texts):
            yield {"role": "system", "content": joined(texts)}

    def user(self, blocks: list[tuple[Any, str]]) -> Iterator[Json]:
        """Results go first, since templates want them right after their calls."""
        own: list[str | Json] = []
        for block, where in blocks:
            match block:
                case {"type": "tool_result", "tool_use_id": str(call)}:
                    placed = _placed(block.get("content") or "", f"{where}.content")
                    result = content_of(self._shown(placed, in_result=True))
                    if block.get("is_error"):
                        result = f"Error: {result}" if isinstance(result, str) else ["Error: ", *result]
                    yield tool_result(call, result)
                case _:
                    own += self._shown([(block, where)])
        if own or not blocks:
            yield {"role": "user", "content": content_of(own)}

    def assistant(self, blocks: list[tuple[Any, str]]) -> Iterator[Json]:
        texts, thoughts, calls = [], [], []
        for block, where in blocks:
            match block:
                case {"type": "thinking", "thinking": str(thought)}:
                    thoughts.append(thought or unsign(block.get("signature")))
                case {"type": "redacted_thinking"}:
                    pass  # another model's, which only its vendor can read
                case {"type": "tool_use", "id": str(call), "name": str(name), "input": dict(arguments)}:
                    self.loaded.add(name)
                    calls.append(tool_call(call, name, arguments))
                case _:
                    texts.append(self._text(block, where))
        extras = {"reasoning_content": joined(thoughts), "tool_calls": calls}
        yield {"role": "assistant", "content": joined(texts)} | {k: v for k, v in extras.items() if v}

    def _shown(self, blocks: list[tuple[Any, str]], in_result: bool = False) -> Iterator[str | Json]:
        """Texts and pictures."""
        for block, where in blocks:
            match block:
                case {"type": "image"}:
                    yield block
                case {"type": "document", "source": {"type": "content", "content": content}}:
                    yield joined(_heading(block))
                    yield from self._shown(_placed(content, f"{where}.source"), in_result)
                case _:
                    yield self._text(block, where, in_result)

    def _texts(self, content: Any, where: str, in_result: bool = False) -> str:
        return joined([self._text(*placed, in_result) for placed in _placed(content, where)])

    def _text(self, block: Any, where: str, in_result: bool = False) -> str:
        match block:
            case {"type": "text", "text": str(text)}:
                return text
            case {"type": "tool_reference", "tool_name": str(name)}:
                self.loaded.add(name)
                return f"The tool {name} can now be called."
            case {"type": "search_result", "source": str(source), "title": str(title), "content": content}:
                return joined([title, source, self._texts(content, f"{where}.content")])
            case {
                "type": "document",
                "source": {"type": "text", "data": content} | {"type": "content", "content": content},
            }:
                return joined([*_heading(block), self._texts(content, f"{where}.source", in_result)])
            case _ if in_result and (note := left_out(block)):
                return note
            case {"type": str(kind)} if kind in _NEEDS:
                raise ApiError(
                    400, f"{where}: a {kind} block is misplaced or incomplete; it needs {_NEEDS[kind]}"
                )
            case {"type": str(kind)}:
                raise ApiError(400, f"{where}: a block of type {kind!r:.80} is not supported; send text only")
        raise ApiError(400, f"{where}: a content block must be an object with a type")


def _heading(document: Json) -> list[str]:
    return [text for key in ("title", "context") if isinstance(text := document.get(key), str)]


def _placed(content: Any, where: str) -> list[tuple[Any, str]]:
    if isinstance(content, str):
        return [({"type": "text", "text": content}, where)]
    if not isinstance(content, list):
        raise ApiError(400, f"{where}: must be a string or a list of content blocks")
    return [(block, f"{where}.{n}") for n, block in enumerate(content)]
