"""From a conversation to a prompt."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forerun.errors import ForerunError
from forerun.load.checkpoint import Checkpoint
from forerun.load.text import one_line, read_file
from forerun.load.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jinja2 import Template

Messages = Sequence[Mapping[str, Any]]


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.source = source
        self._tokenizer = tokenizer

    def render(self, messages: Messages, variables: Mapping[str, Any] | None = None) -> str:
        """The prompt as text, ready for the assistant's turn unless `add_generation_prompt` is false."""
        return self._render(_inputs(messages, variables))

    def encode(self, messages: Messages, variables: Mapping[str, Any] | None = None) -> list[int]:
        """The prompt as ids. Only the template makes control tokens, BOS among them."""
        try:
            quoted = self._quote(_inputs(messages, variables))
        except RecursionError as error:
            raise ForerunError("the messages are nested too deeply") from error
        return self._tokenizer.encode_quoted(self._render(quoted))

    @cached_property
    def _compiled(self) -> "Template":
        from forerun.load.sandbox import compile_template  # a raw prompt never pays for importing Jinja

        try:
            return compile_template(self.source)
        except Exception as error:
            line = f" at line {error.lineno}" if hasattr(error, "lineno") else ""
            raise ForerunError(f"the chat template is not valid Jinja{line}: {one_line(error)}") from error

    def _render(self, inputs: dict[str, Any]) -> str:
        template = self._compiled
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return template.render(defaults | self._tokenizer.named | inputs)
        except Exception as error:  # a template is a program, and can raise anything
            raise ForerunError(f"the chat template failed on these messages: {one_line(error)}") from error

    def _quote(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._tokenizer.quote(value)
        if isinstance(value, Mapping):
            return {self._quote(key): self._quote(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._quote(item) for item in value]
        if isinstance(value, tuple):
            return tuple(self._quote(item) for item in value)
        return value


def chat_template(checkpoint: Checkpoint, override: str | None) -> ChatTemplate | None:
    """The checkpoint's template, or `override`: Jinja source, or the path of a file that holds it."""
    if override is None:
        source = checkpoint.chat_template
    elif os.path.exists(path := os.path.expanduser(override)):
        source = read_file(Path(path))
    elif "{{" in override or "{%" in override:
        source = override
    else:
        raise ForerunError(f"the chat template {override!r:.200} is neither a file nor Jinja source")
    return None if source is None else ChatTemplate(source, checkpoint.tokenizer)


def _inputs(messages: object, variables: object) -> dict[str, Any]:
    if not isinstance(messages, list | tuple) or not messages:
        raise ForerunError('messages must be a list of at least one {"role": ..., "content": ...}')
    if variables is None:
        variables = {}
    if not isinstance(variables, Mapping) or not all(isinstance(key, str) for key in variables):
        raise ForerunError("the chat template's variables must map names to values")
    if "messages" in variables:
        raise ForerunError("the chat template's variables cannot replace messages")
    return {**variables, "messages": [_message(message, n) for n, message in enumerate(messages)]}


def _message(message: object, index: int) -> dict[str, Any]:
    """A message whose content is one string, which is what text models' templates expect."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ForerunError(f'message {index} needs a role, as in {{"role": "user", "content": "Hi"}}')
    if "content" not in message and not message.get("tool_calls"):
        raise ForerunError(f"message {index} has no content")
    content = message.get("content")
    if content is None:
        content = ""
    elif isinstance(content, list | tuple):
        content = "".join(_part_text(part, index) for part in content)
    elif not isinstance(content, str):
        raise ForerunError(f"the content of message {index} must be a string or a list of text parts")
    return {**message, "content": content}


def _part_text(part: object, index: int) -> str:
    match part:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise ForerunError(f"message {index} has a part of type {kind!r}; only text is supported")
    raise ForerunError(f'message {index} has a part that is not {{"type": "text", "text": ...}}')
