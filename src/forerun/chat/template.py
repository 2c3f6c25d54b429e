"""A model's chat template, which turns messages into a prompt."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from forerun.errors import ForerunError, RunawayTemplateError
from forerun.load.checkpoint import Checkpoint
from forerun.load.template import template_source
from forerun.load.text import one_line
from forerun.load.tokenizer import Tokenizer

if TYPE_CHECKING:
    from forerun.load.sandbox import Render

Messages = Sequence[Mapping[str, Any]]
Parted = Callable[[dict[str, Any]], dict[str, Any]]  # may turn a message's text into a list of parts

_HTML = re.compile(r"(</?[a-z][a-z0-9]*>)")


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.source = source
        self.tokenizer = tokenizer

    def render(
        self, messages: Messages, variables: Mapping[str, Any] | None = None, parted: Parted = dict
    ) -> str:
        """The prompt as text, ready for the assistant's turn unless `add_generation_prompt` is false."""
        return self._render(_inputs(messages, variables, parted))

    def probe(
        self, messages: Messages, variables: Mapping[str, Any] | None = None, parted: Parted = dict
    ) -> str:
        """The prompt as text, or nothing if the template refuses these messages."""
        return _or_nothing(self._render, _inputs(messages, variables, parted))

    def encode(self, messages: Messages, variables: Mapping[str, Any] | None = None) -> list[int]:
        """The prompt as ids. Only the template makes control tokens, BOS among them."""
        return self.tokenizer.encode_quoted(self.quoted(messages, variables))

    def quoted(self, messages: Messages, variables: Mapping[str, Any] | None = None) -> str:
        """The prompt as text for `Tokenizer.encode_quoted`."""
        inputs = _inputs(messages, variables)
        messages = self.quote_messages(inputs.pop("messages"))
        return self._render(self.quote_variables(inputs) | {"messages": messages})

    def quote_messages(self, messages: Messages) -> list[dict[str, Any]]:
        """Only the system's and the assistant's own words may make a tag like <tool_call>."""
        quoted = []
        for message in messages:
            quote = {"tool": self._foreign, "user": self._users}.get(message["role"], self.tokenizer.quote)
            calls = (
                {"tool_calls": _quoted(message["tool_calls"], self._users)} if "tool_calls" in message else {}
            )
            quoted.append(_quoted({**message, **dict.fromkeys(calls)}, quote) | calls)
        return quoted

    def quote_variables(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: _quoted(value, self._foreign if name in ("tools", "documents") else self.tokenizer.quote)
            for name, value in variables.items()
        }

    @cached_property
    def _compiled(self) -> "Render":
        from forerun.load.sandbox import compile_template  # a raw prompt never pays for importing Jinja

        try:
            return compile_template(self.source)
        except Exception as error:
            line = f" at line {error.lineno}" if hasattr(error, "lineno") else ""
            raise ForerunError(f"the chat template is not valid Jinja{line}: {one_line(error)}") from error

    @cached_property
    def _wants_parts(self) -> bool:
        """Some multimodal models' templates show a list of parts, and drop a plain string."""

        def shows(content: Any) -> bool:
            return "probe" in _or_nothing(self._run, {"messages": [{"role": "user", "content": content}]})

        return not shows("probe") and shows(_as_parts("probe"))

    @cached_property
    def _added_bos(self) -> str:
        """What the tokenizer puts before a plain text, for Ollama's templates, which leave BOS to it."""
        adds = self.tokenizer.encode("")[:1] == [self.tokenizer.named_id("bos_token")]
        return self.tokenizer.named["bos_token"] if adds else ""

    def _render(self, inputs: Mapping[str, Any]) -> str:
        if self._wants_parts:
            parted = [message | {"content": _as_parts(message["content"])} for message in inputs["messages"]]
            inputs = {**inputs, "messages": parted}
        return self._run(inputs)

    def _run(self, inputs: Mapping[str, Any]) -> str:
        render = self._compiled
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return render({**defaults, "added_bos": self._added_bos, **self.tokenizer.named, **inputs})
        except Exception as error:  # a template is a program, and can raise anything
            kind = RunawayTemplateError if isinstance(error, RunawayTemplateError) else ForerunError
            raise kind(f"the chat template failed on these messages: {one_line(error)}") from error

    def _foreign(self, text: str) -> str:
        """Tools and their results are third parties' text, which makes no tag at all."""
        return self.tokenizer.quote(text, tags=True)

    def _users(self, text: str) -> str:
        """Tokens for HTML, such as <table>, stay tokens, unless the template has them as its own tags."""
        quote = self.tokenizer.quote
        if (quoted := quote(text)) == quote(text, tags=True):
            return quoted
        pieces = _HTML.split(text)
        return "".join(quote(x, n % 2 == 0 or x.lstrip("</") in self.source) for n, x in enumerate(pieces))


def _quoted(value: Any, quote: Callable[[str], str]) -> Any:
    def walk(value: Any) -> Any:
        if isinstance(value, str):
            return quote(value)
        if isinstance(value, Mapping):
            return {walk(key): walk(item) for key, item in value.items()}
        if isinstance(value, list):
            return [walk(item) for item in value]
        return tuple(walk(item) for item in value) if isinstance(value, tuple) else value

    try:
        return walk(value)
    except RecursionError as error:
        raise ForerunError("the messages are nested too deeply") from error


def chat_template(checkpoint: Checkpoint, override: str | None) -> ChatTemplate | None:
    source = template_source(checkpoint, override)
    return None if source is None else ChatTemplate(source, checkpoint.tokenizer)


def plain_messages(messages: object) -> list[dict[str, Any]]:
    if not isinstance(messages, list | tuple) or not messages:
        raise ForerunError('messages must be a list of at least one {"role": ..., "content": ...}')
    return [plain_message(message, n) for n, message in enumerate(messages)]


def _or_nothing(render: "Render", inputs: dict[str, Any]) -> str:
    try:
        return render(inputs)
    except RunawayTemplateError:
        raise  # each further probe would take as long
    except ForerunError:
        return ""


def _inputs(messages: object, variables: object, parted: Parted = dict) -> dict[str, Any]:
    plain = list(map(parted, plain_messages(messages)))
    if variables is None:
        variables = {}
    if not isinstance(variables, Mapping) or not all(isinstance(key, str) for key in variables):
        raise ForerunError("the chat template's variables must map names to values")
    if "messages" in variables:
        raise ForerunError("the chat template's variables cannot replace messages")
    return {**variables, "messages": plain}


def plain_message(message: object, index: int) -> dict[str, Any]:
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
        raise ForerunError(f"the content of message {index} must be a string or a list of parts")
    return {**message, "content": content}


def _as_parts(content: str | list[dict[str, str]]) -> list[dict[str, str]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _part_text(part: object, index: int) -> str:
    match part:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise ForerunError(f"message {index} has a part of type {kind!r}; only text is supported")
    raise ForerunError(f'message {index} has a part that is not {{"type": "text", "text": ...}} or a picture')
