"""What a chat in the terminal remembers. A command makes a new state, so one that fails changes nothing."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from forerun.chat import Chat
from forerun.chat.keywords import ChatKeywords, checked
from forerun.engine import Engine
from forerun.engine.results import Piece
from forerun.errors import ForerunError
from forerun.load.picture import Picture
from forerun.load.picture_sources import data_url, read_picture_file
from forerun.load.text import printable
from forerun.sampling.params import SamplingParams


@dataclass(frozen=True, kw_only=True)
class ChatState:
    system: str | None
    messages: Sequence[Mapping[str, Any]]  # those after the system message
    params: SamplingParams
    thinking: bool | str | None
    thinking_budget: int | None
    attached: Sequence[Mapping[str, Any]] = ()  # pictures' parts, which wait for the next message

    def __post_init__(self) -> None:
        _check_encoding("system", self.system or "")
        _ = self.keywords  # which checks them

    @property
    def keywords(self) -> ChatKeywords:
        return checked({"thinking": self.thinking, "thinking_budget": self.thinking_budget})

    @property
    def conversation(self) -> list[Mapping[str, Any]]:
        opening = [] if self.system is None else [{"role": "system", "content": self.system}]
        return [*opening, *self.messages]

    def told(self, text: str) -> "ChatState":
        _check_encoding("user", text)
        content = [*self.attached, {"type": "text", "text": text}] if self.attached else text
        return replace(self, messages=[*self.messages, {"role": "user", "content": content}], attached=())

    def answered(self, said: Sequence[Piece]) -> "ChatState | None":
        """With as much of an answer as was said. None if that is nothing."""
        answer = {"role": "assistant", "content": "".join(piece.text for piece in said)}
        # With no keywords, the text holds the reasoning already.
        if self.keywords and (reasoning := "".join(piece.reasoning for piece in said)):
            answer["reasoning_content"] = reasoning
        elif not answer["content"]:
            return None
        return replace(self, messages=[*self.messages, answer])

    def stream(self, engine: Engine, chat: Chat) -> Generator[Piece, None, None]:
        """Checks the conversation now, and starts its answer at the first `next`."""
        question = chat.ask(self.conversation, self.params, None, self.keywords)
        return question.pieces(engine.stream(*question.request))

    def trimmed(self, chat: Chat, limit: int) -> "ChatState":
        kept = chat.trimmed(self.conversation, self.keywords, limit)
        return replace(self, messages=kept if self.system is None else kept[1:])


def attachment(path: Path) -> dict[str, Any]:
    """A part that holds the picture itself, so that the chat does not change with the file."""
    name = printable(str(path))
    return picture_part(data_url(Picture(read_picture_file(path, name), name)))


def picture_part(url: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url}}


def _check_encoding(role: str, content: str) -> None:
    """Bytes of another encoding arrive as lone surrogates, which the chat layer would replace."""
    try:
        content.encode()
    except UnicodeEncodeError:
        raise ForerunError(f"the {role} message is not valid UTF-8; set the terminal to that") from None
