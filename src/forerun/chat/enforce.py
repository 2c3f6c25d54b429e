"""Chooses how much of each tool's schema a grammar can enforce, and puts it into a request's parameters."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from forerun.chat.conversation import Conversation, Tool
from forerun.chat.dialects.dialect import Demands, Dialect
from forerun.errors import ForerunError
from forerun.sampling.grammar import MAX_GRAMMAR, lark_fault
from forerun.sampling.params import SamplingParams
from forerun.sampling.schemas.reading import (
    ANY_OBJECT,
    TOO_LARGE,
    Schema,
    Unenforceable,
    as_arguments,
    loosened,
)

_compiler_fault = lru_cache(maxsize=16)(lark_fault)


def enforce(
    dialect: Dialect, conversation: Conversation, params: SamplingParams, controls: Mapping[str, int]
) -> SamplingParams:
    if not conversation.tools:
        return params
    tools = conversation.callable_tools
    answer = ANY_OBJECT if params.json_mode else params.json_schema
    own = params.regex is not None or params.grammar is not None
    if not tools and (own or answer is not None):
        return params
    if own:
        raise ForerunError(
            "a regex or a grammar cannot be used with tools; leave one out, or set tool_choice to none"
        )
    schemas = {tool.name: _enforceable(dialect, tool) for tool in tools}
    grammar = dialect.grammar(Demands(conversation, schemas, answer, controls))
    if len(grammar) > MAX_GRAMMAR or _compiler_fault(grammar):
        # Each compiles alone, so together they are too large. Only strict tools were promised their schemas.
        schemas = {tool.name: schemas[tool.name] if tool.strict else ANY_OBJECT for tool in tools}
        grammar = dialect.grammar(Demands(conversation, schemas, answer, controls))
    return replace(params, json_mode=False, json_schema=None, grammar=grammar)


def _enforceable(dialect: Dialect, tool: Tool) -> Schema:
    try:
        text = json.dumps(as_arguments(tool.parameters))
        if len(text) > MAX_GRAMMAR:
            raise Unenforceable(TOO_LARGE)
        return _first_that_compiles(dialect, text, tool.strict)
    except Unenforceable as error:
        if not tool.strict:
            return ANY_OBJECT
        raise ForerunError(
            f"the schema of the strict tool {tool.name} cannot be enforced: {error}; "
            "simplify it, or set strict to false"
        ) from error


@lru_cache(maxsize=256)  # an agent sends the same tools with every turn
def _first_that_compiles(dialect: Dialect, schema_json: str, strict: bool) -> Schema:
    for schema in loosened(json.loads(schema_json)):
        try:
            fault = _compiler_fault(f"start: tool\n{dialect.arguments('tool', schema)}")
        except Unenforceable as error:
            fault = str(error)
        except (TypeError, ValueError, AttributeError):
            fault = "a keyword's value is of the wrong type"
        if not fault:
            return schema
        if strict:
            break
    raise Unenforceable(fault)
