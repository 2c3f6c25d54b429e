"""From a conversation to a prompt, a grammar and a reader for the answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from forerun.chat.conversation import Conversation, Tool
from forerun.chat.dialects.dialect import Dialect
from forerun.chat.dialects.json_calls import Hermes, Llama3
from forerun.chat.dialects.xml_calls import QwenXml
from forerun.chat.enforce import enforce
from forerun.chat.history import ROLE_ADVICE, ROLES, Message, fitted, normalised
from forerun.chat.reader import Reader
from forerun.chat.template import ChatTemplate
from forerun.chat.traits import Traits, shows_all, traits_of
from forerun.errors import ForerunError
from forerun.sampling.params import SamplingParams
from forerun.sampling.thinking import Thinking

DIALECTS: dict[str, Dialect] = {"hermes": Hermes(), "qwen-xml": QwenXml(), "llama3": Llama3()}
DIALECTS["generic"] = DIALECTS["hermes"]
_OPEN, _CLOSE = Thinking().open, Thinking().close


@dataclass(frozen=True)
class Turn:
    """A conversation, ready for the model to answer."""

    tokens: list[int]
    params: SamplingParams
    thinking: Thinking | None
    dialect: Dialect
    tools: Sequence[Tool]  # that the answer may call

    @property
    def keep_special(self) -> tuple[str, ...]:
        return self.dialect.tags if self.tools else ()

    def reader(self) -> Reader:
        return Reader(self.dialect, self.tools, self.thinking)


class ChatFormat:
    """One template's way with conversations. A conversation's variables are laid over `variables`."""

    def __init__(self, template: ChatTemplate, variables: Mapping[str, Any] | None = None) -> None:
        self._template, self._variables = template, variables or {}

    @property
    def dialect(self) -> str:
        return self._traits.dialect

    def render(self, conversation: Conversation) -> str:
        return self._template.tokenizer.unquote(self._prompt(conversation)[0])

    def encode(self, conversation: Conversation) -> list[int]:
        return self._template.tokenizer.encode_quoted(self._prompt(conversation)[0])

    def prepare(self, conversation: Conversation, params: SamplingParams) -> Turn:
        tokenizer, dialect = self._template.tokenizer, DIALECTS[self.dialect]
        prompt, thinking = self._prompt(conversation)
        params = enforce(dialect, conversation, params, tokenizer.controls)
        return Turn(tokenizer.encode_quoted(prompt), params, thinking, dialect, conversation.callable_tools)

    @cached_property
    def _traits(self) -> Traits:
        return traits_of(self._template)

    def _prompt(self, conversation: Conversation) -> tuple[str, Thinking | None]:
        """Quoted text, and where the answer stands in its reasoning: None if that is over."""
        messages = normalised(conversation.messages, conversation.other_roles)
        begun = messages.pop() if _continues(conversation, messages) else {"content": ""}
        variables = {**self._variables, **(conversation.variables or {})}
        if conversation.thinking is not None:
            variables["enable_thinking"] = conversation.thinking
        if conversation.tools and self.dialect != "generic":
            variables["tools"] = [tool.declaration() for tool in conversation.tools]
        changed = fitted(messages, conversation.tools, self._traits)
        optional = self.dialect == "generic" and not conversation.tools  # the template may have its own way
        if changed != messages and not (optional and shows_all(self._template, messages, variables)):
            messages = changed
        prompt = self._template.quoted(messages, variables)
        self._check_shown(messages, variables)

        quote = self._template.tokenizer.quote
        content, reasoning = begun["content"], begun.get("reasoning_content", "")
        if not self._traits.thinks or not variables.get("add_generation_prompt", True):
            return prompt + quote(content), None
        if content.lstrip().startswith(_OPEN):
            reasoning, closed, content = content.lstrip().removeprefix(_OPEN).partition(_CLOSE)
            reasoning, content = reasoning.lstrip("\n"), content.lstrip("\n")
            wanted, answering = True, bool(closed)
        else:
            wanted = bool(reasoning)
            answering = bool(content) or variables.get("enable_thinking") is False
        if prompt.rstrip().endswith(_CLOSE):  # the template has ruled reasoning out
            if not wanted:
                return prompt + quote(content), None
            prompt = prompt[: prompt.rfind(_OPEN)] if _OPEN in prompt[-64:] else prompt
        inside = prompt.rstrip().endswith(_OPEN)
        if not inside and not wanted and (content or not answering):
            return prompt + quote(content), None if content else Thinking()
        prompt += "" if inside else _OPEN + "\n"
        if answering:  # which also stops a model whose template has no switch
            return f"{prompt}{quote(reasoning.rstrip())}\n{_CLOSE}\n\n{quote(content)}", None
        return prompt + quote(reasoning), Thinking(inside=True)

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
    if can and conversation.continue_final is not False and len(messages) == 1:
        raise ForerunError("there is only the assistant's message to continue; put a user's before it")
    return can and conversation.continue_final is not False
