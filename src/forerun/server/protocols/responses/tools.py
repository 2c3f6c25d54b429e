"""The Responses API's kinds of tool, each shown to the model as a function."""

from dataclasses import dataclass
from typing import Any, Literal

from forerun.chat import Tool
from forerun.server.errors import ApiError
from forerun.server.parsing import Json

Mode = Literal["auto", "none", "required"]

# Tools that only OpenAI runs, and that agents declare unasked. Refusing them would lock those agents out.
_LEFT_OUT = ("web_search", "image_generation", "tool_search")
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


@dataclass(frozen=True)
class Declared:
    """A tool as the client knows it, and as the model does."""

    kind: str  # "function", "custom" or "tool_search"
    name: str
    namespace: str | None
    tool: Tool


def fault(where: str, problem: str) -> ApiError:
    return ApiError(400, f"{where}: {problem}", where)


def flat_name(name: str, namespace: object) -> str:
    if not isinstance(namespace, str) or namespace in ("", "functions"):  # the last is the default one
        return name
    return f"{namespace.rstrip('_')}__{name}"


class Toolbox:
    def __init__(self, tools: list[Json]) -> None:
        self.declared: dict[str, Declared] = {}  # by the name that the model calls
        self.kept = [tool for n, tool in enumerate(tools) if self.declare(tool, f"tools[{n}]")]

    def declare(self, tool: Any, where: str, namespace: str | None = None) -> bool:
        """Whether the model is offered it. A tool that is declared again takes its own place."""
        match tool:
            case {"type": "function", "name": str(name)}:
                schema = tool.get("parameters")
            case {"type": "custom", "name": str(name)}:
                schema = _FREE_TEXT
            case {"type": "tool_search", "execution": "client"}:
                name, schema = "tool_search", tool.get("parameters")
            case {"type": "namespace", "name": str(name), "tools": list(members)} if namespace is None:
                kept = [self.declare(each, f"{where}.tools[{n}]", name) for n, each in enumerate(members)]
                return any(kept)
            case {"type": str(kind)} if kind.startswith(_LEFT_OUT):
                return False
            case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                raise fault(where, f"a tool of type {kind!r:.80} is not supported; declare it as a function")
            case _:
                raise fault(where, 'a tool is {"type": "function", "name": ..., "parameters": ...}')
        about = tool.get("description")
        if not isinstance(schema, dict | None) or not isinstance(about, str | None):
            raise fault(where, "parameters must be an object, and description text")
        if tool["type"] == "custom":
            about = _explain_free_text(about, tool.get("format"))
        flat = flat_name(name, namespace)
        if (earlier := self.declared.get(flat)) and (earlier.name, earlier.namespace) != (name, namespace):
            raise fault(where, f"two tools would both be called {flat!r:.80}; rename one")
        offered = Tool(flat, about, schema, strict=bool(tool.get("strict")))
        self.declared[flat] = Declared(tool["type"], name, namespace, offered)
        return True

    def choose(self, choice: Mode | Json) -> tuple[list[Tool], Mode, str | None]:
        """The tools to offer, whether one must be called, and which."""
        tools = [declared.tool for declared in self.declared.values()]
        match choice:
            case str():
                return tools, choice, None
            case {"type": "allowed_tools", "mode": "auto" | "required", "tools": list(allowed)}:
                names = {self._chosen(each) for each in allowed}
                return [tool for tool in tools if tool.name in names], choice["mode"], None
        return tools, "required", self._chosen(choice)

    def _chosen(self, choice: Any) -> str:
        match choice:
            case {"type": "function" | "custom", "name": str(name)} if (
                flat := flat_name(name, choice.get("namespace"))
            ) in self.declared:
                return flat
        message = f"tool_choice must name a function or custom tool in tools, not {choice!r:.120}"
        raise ApiError(400, message, "tool_choice")


def _explain_free_text(about: str | None, form: Any) -> str:
    lines = [about or "", "Put this tool's whole input, as plain text, in the string `input`."]
    match form:
        case {"type": "grammar", "syntax": str(syntax), "definition": str(definition)}:
            lines.append(f"That text must follow this {syntax} grammar:\n{definition}")
    return "\n".join(lines).lstrip()
