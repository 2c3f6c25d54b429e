"""Messages and tools to tokens."""

from collections.abc import Mapping
from typing import Any

from forerun.engine import Engine
from forerun.errors import ForerunError
from forerun.load.template import ChatTemplate, Messages


class Chat:
    """Renders conversations for one engine's model."""

    def __init__(self, engine: Engine) -> None:
        self._engine, source = engine, engine.chat_template
        self.template = None if source is None else ChatTemplate(source, engine.tokenizer)

    def encode(self, messages: Messages, variables: Mapping[str, Any] | None = None) -> list[int]:
        if self.template is None:
            raise ForerunError(f"{self._engine.name} has no chat template; give one, or send plain text")
        if not isinstance(variables, Mapping | None):
            raise ForerunError(f"chat_template_kwargs must be a mapping, not {variables!r}")
        variables = {**(self._engine.options.chat_template_kwargs or {}), **(variables or {})}
        return self._engine.encode(self.template.encode(messages, variables))
