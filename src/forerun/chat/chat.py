"""The chat layer of one engine."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from forerun.chat.conversation import Conversation
from forerun.chat.format import ChatFormat
from forerun.chat.template import ChatTemplate, Messages
from forerun.errors import ForerunError

if TYPE_CHECKING:
    from forerun.engine import Engine


class Chat:
    """Renders conversations for an engine's model. Its `format` is None if that has no chat template."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self.format: ChatFormat | None = None
        if engine.chat_template is not None:
            template = ChatTemplate(engine.chat_template, engine.tokenizer)
            self.format = ChatFormat(template, engine.options.chat_template_kwargs, engine.response_template)

    def encode(self, messages: Messages, variables: Mapping[str, Any] | None = None) -> list[int]:
        """The prompt for the assistant's next turn, as ids that the context holds."""
        if self.format is None:
            raise ForerunError(f"{self._engine.name} has no chat template; give one, or send plain text")
        if not isinstance(variables, Mapping | None):
            raise ForerunError(f"chat_template_kwargs must be a mapping, not {variables!r}")
        asked = Conversation(messages=messages, variables=variables, continue_final=False, other_roles=True)
        return self._engine.encode_with(partial(self.format.encode, asked))
