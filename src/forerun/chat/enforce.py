"""Puts the grammar for a conversation's tools into a request's parameters."""

import hashlib
import json
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from forerun.chat.conversation import Conversation, Tool
from forerun.chat.dialects.grammar import Demands, GrammarWriter
from forerun.errors import ForerunError
from forerun.sampling.grammar import MAX_LARK, OwnLark, lark_fault
from forerun.sampling.params import SamplingParams
from forerun.sampling.schemas.reading import ANY_OBJECT, Unenforceable, as_arguments
from forerun.sampling.schemas.shapes import Shapes

_ANY = json.dumps(ANY_OBJECT)
# Characters of rules. Until a name that comes last, the parser follows every tool's schema at once.
_MOST_AT_ONCE = 80_000


class _Signature(NamedTuple):
    """What a grammar needs of a tool, in a form that can be a cache's key."""

    name: str
    schema: str
    strict: bool


class _Rules(NamedTuple):
    """For one tool's arguments."""

    name: str
    lark: str
    nullary: bool  # there may be none


def enforce(writer: GrammarWriter, conversation: Conversation, params: SamplingParams) -> SamplingParams:
    tools = conversation.callable_tools
    answer = ANY_OBJECT if params.json_mode else params.schema
    if params.regex is not None or params.grammar is not None:
        if tools:
            raise ForerunError(
                "a regex or a grammar cannot be used with tools; leave one out, or set tool_choice to none"
            )
        return params
    if not tools and (not conversation.tools if answer is None else not writer.dialect.text_open):
        return params
    grammar = _grammar(
        writer,
        tuple(tool.name for tool in conversation.tools),
        tuple(map(_signature, tools)),
        "" if answer is None or conversation.must_call else writer.answer(answer, params.strict_schema),
        conversation.must_call,
        conversation.many_calls,
    )
    return replace(params, json_mode=False, json_schema=None, grammar=grammar)


def _signature(tool: Tool) -> _Signature:
    try:
        return _Signature(tool.name, json.dumps(tool.parameters, default=dict), tool.strict)
    except (TypeError, ValueError, RecursionError) as error:
        raise ForerunError(f"the parameters of the tool {tool.name} are not JSON: {error}") from error


@lru_cache(maxsize=16)  # an agent sends the same tools with every turn
def _grammar(
    writer: GrammarWriter,
    names: tuple[str, ...],
    tools: tuple[_Signature, ...],
    answer: str,
    must_call: bool,
    many_calls: bool,
) -> OwnLark:
    def written(tools: list[_Signature]) -> OwnLark:
        rules = {tool.name: _rules(writer, tool) for tool in tools}
        texts = {x.name: x.lark for x in rules.values()}.values()
        demands = Demands(
            names=names,
            calls={name: x.name for name, x in rules.items()},
            nullary=[name for name, x in rules.items() if x.nullary],
            answer=bool(answer),
            must_call=must_call,
            many_calls=many_calls,
            name_last=sum(map(len, texts)) <= _MOST_AT_ONCE,
        )
        return OwnLark("\n".join([writer.whole(demands), answer, *texts]))

    grammar = written(list(tools))
    if len(grammar) > MAX_LARK or lark_fault(grammar):
        # Together they are too large. Only strict tools were promised their schemas.
        grammar = written([tool if tool.strict else tool._replace(schema=_ANY) for tool in tools])
    return grammar


def _rules(writer: GrammarWriter, tool: _Signature) -> _Rules:
    try:
        return _arguments(writer, tool.schema, tool.strict)
    except Unenforceable as error:
        if not tool.strict:
            return _arguments(writer, _ANY, False)
        raise ForerunError(
            f"the schema of the strict tool {tool.name} cannot be enforced: {error}; "
            "simplify it, or set strict to false"
        ) from error


@lru_cache(maxsize=1024)  # so that one new tool, or another tool_choice, leaves the others' rules standing
def _arguments(writer: GrammarWriter, text: str, strict: bool) -> _Rules:
    """Tools with one schema share them."""
    rule = "t" + hashlib.sha256(f"{strict}{text}".encode()).hexdigest()[:12]
    schema = as_arguments(json.loads(text))
    lark = writer.arguments(rule, schema, strict)
    return _Rules(rule, lark, Shapes(schema, lambda what: None).allows((schema,), {}))
