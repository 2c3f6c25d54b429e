"""Tools as a Python caller gives them: a declaration, a function or a pydantic class."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from forerun.chat.conversation import Tool
from forerun.errors import ForerunError
from forerun.load.text import one_line

ToolLike = Mapping[str, Any] | Callable[..., Any]

_KEYS = ("name", "description", "parameters", "strict")


def tool_of(given: ToolLike) -> Tool:
    if isinstance(given, Mapping):
        return _declared(given)
    if inspect.isclass(given) or inspect.isfunction(given) or inspect.ismethod(given):
        return _from_signature(given)
    raise ForerunError(f"a tool is a dict, a function or a pydantic class, not {given!r:.80}")


def _declared(given: Mapping[str, Any]) -> Tool:
    """In OpenAI's shape, or as its inner object alone."""
    function = given.get("function", given)
    if given.get("type", "function") != "function" or not isinstance(function, Mapping):
        raise ForerunError(f'a tool is {{"type": "function", "function": {{...}}}}, not {given!r:.80}')
    if unknown := [key for key in function if key not in (*_KEYS, "type")]:
        raise ForerunError(f"a tool has no field {unknown[0]!r:.80}; its fields are {', '.join(_KEYS)}")
    if not isinstance(strict := function.get("strict"), bool | None):
        raise ForerunError(f"a tool's strict must be True or False, not {strict!r:.80}")
    return Tool(
        function.get("name", ""), function.get("description"), function.get("parameters"), bool(strict)
    )


def _from_signature(source: Any) -> Tool:
    """Its name, its docstring, and the schema that pydantic makes of its type hints."""
    from pydantic import PydanticUserError, TypeAdapter

    name = source.__name__
    try:
        schema = TypeAdapter(source).json_schema()
    except (PydanticUserError, NameError) as error:
        raise ForerunError(
            f"the type hints of the tool {name} make no JSON Schema: {one_line(error)}; declare it as a dict"
        ) from error
    if schema.get("type", "object") != "object":
        raise ForerunError(f"the tool {name} must take all its arguments by name")
    described = schema.pop("description", None)
    schema.pop("title", None)
    for argument in schema.get("properties", {}).values():
        argument.pop("title", None)  # it only repeats the name, in every prompt
    return Tool(name, described if inspect.isclass(source) else inspect.getdoc(source), schema)
