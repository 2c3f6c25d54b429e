"""From a conversation to a prompt, a grammar and a reader for the answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from forerun.chat.conversation import Conversation, Message, Tool
from forerun.chat.dialects.dialect import Dialect
from forerun.chat.dialects.grammar import GrammarWriter
from forerun.chat.discovery import dialect_of
from forerun.chat.enforce import enforce
from forerun.chat.history import ROLE_ADVICE, ROLES, fitted, normalised
from forerun.chat.prefill import prefilled
from forerun.chat.probes import Prober
from forerun.chat.reader import Reader
from forerun.chat.template import ChatTemplate
from forerun.chat.traits import Traits, nearest_effort, shows_all, traits_of
from forerun.engine.request import Extras
from forerun.errors import ForerunError
from forerun.sampling.params import SamplingParams
from forerun.sampling.thinking import Thinking


@dataclass(frozen=True)
class Turn:
    """A conversation, ready for the model to answer."""

    tokens: list[int]
    params: SamplingParams
    thinking: Thinking | None
    dialect: Dialect
    tools: Sequence[Tool]  # that the answer may call
    keep_special: tuple[str, ...] = ()  # control tokens that the reader must see

    def reader(self) -> Reader:
        return Reader(self.dialect, self.tools, self.thinking)

    def extras(self, extras: Extras, thinking_budget: int | None) -> Extras:
        """With what the engine must know of this turn."""
        thinking = self.thinking and replace(self.thinking, budget=thinking_budget)
        return replace(extras, keep_special=self.keep_special, thinking=thinking)


class ChatFormat:
    """One template's way with conversations. A conversation's variables are laid over `variables`."""

    def __init__(
        self,
        template: ChatTemplate,
        variables: Mapping[str, Any] | None = None,
        response_template: Mapping[str, Any] | None = None,
    ) -> None:
        self._template, self._variables = template, variables or {}
        self._response_template = response_template or {}

    @property
    def dialect(self) -> str:
        return self._dialect.name

    def render(self, conversation: Conversation) -> str:
        return self._template.tokenizer.unquote(self._prompt(conversation)[0])

    def encode(self, conversation: Conversation, limit: int | None = None) -> list[int]:
        return self._template.tokenizer.encode_quoted(self._prompt(conversation)[0], limit)

    def prepare(self, conversation: Conversation, params: SamplingParams, limit: int | None = None) -> Turn:
        prompt, thinking = self._prompt(conversation)
        tokens = self._template.tokenizer.encode_quoted(prompt, limit)
        params, tools = enforce(self._writer, conversation, params), conversation.callable_tools
        if thinking and tools:
            thinking = replace(thinking, calls=self._dialect.calls.openers)
        shown = self._call_controls if tools else self._text_controls
        return Turn(tokens, params, thinking, self._dialect, tools, shown)

    @cached_property
    def _prober(self) -> Prober:
        return Prober(self._template, self._variables)

    @cached_property
    def _dialect(self) -> Dialect:
        return dialect_of(self._prober, self._response_template)

    @cached_property
    def _traits(self) -> Traits:
        return traits_of(self._prober, self._dialect)

    @cached_property
    def _text_controls(self) -> tuple[str, ...]:
        return self._dialect.controls(self._template.tokenizer.controls, calls=False)

    @cached_property
    def _call_controls(self) -> tuple[str, ...]:
        return self._dialect.controls(self._template.tokenizer.controls, calls=True)

    @cached_property
    def _writer(self) -> GrammarWriter:
        controls = self._template.tokenizer.controls
        return GrammarWriter(self._dialect, tuple((text, controls[text]) for text in self._call_controls))

    def _prompt(self, conversation: Conversation) -> tuple[str, Thinking | None]:
        """Quoted text, and where the answer stands in its reasoning: None if that is over."""
        template, traits = self._template, self._traits
        messages = normalised(conversation.messages, conversation.other_roles)
        begun = messages.pop() if _continues(conversation, messages) else {"content": ""}
        # All that clients wrote is quoted first, so the markup that is added to it next stays markup.
        messages = template.quote_messages(messages)
        declared = template.quote_variables({"tools": [tool.declaration() for tool in conversation.tools]})
        variables = template.quote_variables(self._variables_of(conversation))
        if declared["tools"] and traits.tools and not traits.tools_in_system:
            variables |= declared
        elif traits.needs_tools:
            variables.setdefault("tools", [])
        changed = fitted(messages, declared["tools"], traits, self._dialect.calls)
        # Where tools have no part, the template may have its own way.
        optional = not conversation.tools and not (traits.calls and any("tool_calls" in x for x in messages))
        if changed != messages and not (optional and shows_all(template, messages, variables)):
            messages = changed
        prompt = template.render(messages, variables)
        self._check_shown(messages, variables)

        content, quote = begun["content"], template.tokenizer.quote
        if not variables.get("add_generation_prompt", True):
            return prompt + quote(content), None
        # An empty block also stops a model whose template opens one whatever it is told.
        opened = self._dialect.reasoning and prompt.rstrip().endswith(self._dialect.reasoning.open.strip())
        silence = variables.get("enable_thinking") is False and bool(traits.always_thinks or opened)
        return prefilled(prompt, self._dialect, content, begun.get("reasoning_content", ""), silence, quote)

    def _variables_of(self, conversation: Conversation) -> dict[str, Any]:
        traits, variables = self._traits, dict(self._variables)
        if conversation.effort is not None and traits.efforts:
            variables["reasoning_effort"] = nearest_effort(conversation.effort, traits.efforts)
        if conversation.thinking is None:
            return variables | dict(conversation.variables or {})
        variables |= dict.fromkeys(traits.switches, conversation.thinking)
        return {**variables, **(conversation.variables or {}), "enable_thinking": conversation.thinking}

    def _check_shown(self, messages: list[Message], variables: Mapping[str, Any]) -> None:
        """Many templates skip a message whose role they do not know. Changing its text shows if this does."""
        for role in sorted({message["role"] for message in messages if message["content"]} - ROLES):
            changed = [x | {"content": x["content"] + "?"} if x["role"] == role else x for x in messages]
            if self._template.probe(changed, variables) == self._template.probe(messages, variables):
                raise ForerunError(f"the chat template leaves out the role {role!r:.40}; {ROLE_ADVICE}")


def _continues(conversation: Conversation, messages: list[Message]) -> bool:
    can = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    if conversation.continue_final and not can:
        raise ForerunError("only a final assistant message without tool calls can be continued")
    return can and conversation.continue_final is not False
