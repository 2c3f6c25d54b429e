"""From a conversation to a prompt, a grammar and a reader for the answer."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from forerun.chat.conversation import Conversation, Message, Tool
from forerun.chat.dialects.dialect import Dialect
from forerun.chat.dialects.grammar import GrammarWriter
from forerun.chat.discovery import dialect_of
from forerun.chat.enforce import enforce
from forerun.chat.history import ROLE_ADVICE, ROLES, fitted, is_result, normalised
from forerun.chat.picture_marks import PictureMarks
from forerun.chat.picture_parts import picture_parts, with_pictures_read
from forerun.chat.prefill import prefilled
from forerun.chat.probes import Prober
from forerun.chat.reader import Reader
from forerun.chat.template import ChatTemplate
from forerun.chat.traits import Traits, nearest_effort, shows_all, traits_of
from forerun.engine.request import Extras
from forerun.errors import ForerunError, UnavailableError
from forerun.load.picture import Picture
from forerun.sampling.params import SamplingParams
from forerun.sampling.thinking import Thinking

if TYPE_CHECKING:
    from forerun.engine import Engine

_log = logging.getLogger("forerun")


@dataclass(frozen=True)
class Turn:
    """A conversation, ready for the model to answer."""

    tokens: list[int]  # with pictures, the engine's `PicturePrompt`, which a copy is not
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


class _Rendered(NamedTuple):
    quoted: str
    thinking: Thinking | None  # where the answer stands in its reasoning: None if that is over
    pictures: list[Picture]  # one for each placeholder


class ChatFormat:
    """One template's way with conversations. A conversation's variables are laid over `variables`.

    Pictures need the `engine` that is to see them.
    """

    def __init__(
        self,
        template: ChatTemplate,
        variables: Mapping[str, Any] | None = None,
        response_template: Mapping[str, Any] | None = None,
        engine: "Engine | None" = None,
    ) -> None:
        self._template, self._variables = template, variables or {}
        self._response_template = response_template or {}
        self._engine = engine
        self._warned = False

    @property
    def dialect(self) -> str:
        return self._dialect.name

    def render(self, conversation: Conversation) -> str:
        return self._template.tokenizer.unquote(self._prompt(conversation).quoted)

    def encode(self, conversation: Conversation, limit: int | None = None) -> list[int]:
        """The ids alone, to be counted or shown. No picture is decoded."""
        prompt, _, pictures = self._prompt(conversation)
        if pictures:
            return self._seeing.vision().encode(prompt, [x.size for x in pictures], limit)[0]
        return self._template.tokenizer.encode_quoted(prompt, limit)

    def prepare(self, conversation: Conversation, params: SamplingParams, limit: int | None = None) -> Turn:
        prompt, thinking, pictures = self._prompt(conversation)
        if pictures:
            tokens: list[int] = self._seeing.encode_pictures(prompt, pictures)
        else:
            tokens = self._template.tokenizer.encode_quoted(prompt, limit)
        params, tools = enforce(self._writer, conversation, params), conversation.callable_tools
        if thinking and tools:
            thinking = replace(thinking, calls=self._dialect.calls.openers)
        shown = self._call_controls if tools else self._text_controls
        return Turn(tokens, params, thinking, self._dialect, tools, shown)

    def check_sight(self) -> None:
        """Raises with the reason if the model, or its template, takes no pictures."""
        _ = self._marks

    def shows_pictures(self, conversation: Conversation) -> bool:
        """False if it has none, or if they are all in tools' results and the model must do with notes."""
        if not (found := list(picture_parts(conversation.messages))):
            return False
        try:
            self.check_sight()
        except UnavailableError:
            raise
        except ForerunError as error:
            for _, message, part in found:
                if not is_result(message) or not isinstance(part, Mapping):
                    kind = part["type"] if isinstance(part, Mapping) else "image"
                    advice = f"a part of type {kind!r:.80} is not supported, so send text only"
                    raise ForerunError(f"{error}; {advice}") from error
            if not self._warned:
                self._warned = True
                _log.warning("%s; those in tools' results are left out", error)
            return False
        return True

    @property
    def _seeing(self) -> "Engine":
        if self._engine is None:
            raise ForerunError("a template alone reads no pictures")
        return self._engine

    @cached_property
    def _marks(self) -> PictureMarks:
        return PictureMarks(self._prober, self._seeing.vision().placeholder, self._seeing.name)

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

    def _prompt(self, conversation: Conversation) -> _Rendered:
        template, traits, given = self._template, self._traits, conversation.messages
        marks = self._marks if self.shows_pictures(conversation) else None
        given = with_pictures_read(given, conversation.sources) if marks else given
        messages = normalised(given, conversation.other_roles)
        begun = messages.pop() if _continues(conversation, messages) else {"content": ""}
        # All that clients wrote is quoted first, so the markup that is added to it next stays markup.
        messages = template.quote_messages(messages)
        messages, pictures = marks.marked(messages) if marks else (messages, [])
        self._check_shapes(pictures)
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
        prompt = template.render(messages, variables, marks.parted if marks else dict)
        self._check_shown(messages, variables)

        content, quote = begun["content"], template.tokenizer.quote
        if not variables.get("add_generation_prompt", True):
            return _Rendered(prompt + quote(content), None, pictures)
        # An empty block also stops a model whose template opens one whatever it is told.
        opened = self._dialect.reasoning and prompt.rstrip().endswith(self._dialect.reasoning.open.strip())
        silence = variables.get("enable_thinking") is False and bool(traits.always_thinks or opened)
        reasoning = begun.get("reasoning_content", "")
        return _Rendered(*prefilled(prompt, self._dialect, content, reasoning, silence, quote), pictures)

    def _check_shapes(self, pictures: list[Picture]) -> None:
        for picture in pictures:
            try:
                self._seeing.vision().layout(*picture.size)
            except ForerunError as error:
                raise ForerunError(f"{picture.name}: {error}") from error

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
