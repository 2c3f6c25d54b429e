"""A dialect is one way to spell a call: how it is read, and the grammar that holds a model to it."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Protocol

from forerun.chat.conversation import Conversation, Tool
from forerun.chat.cursor import Cursor, Waiting
from forerun.chat.transcript import Transcript
from forerun.sampling.schemas.reading import Schema


@dataclass(frozen=True)
class Demands:
    """What a grammar must enforce."""

    conversation: Conversation
    schemas: Mapping[str, Schema]  # of the tools that may be called, as far as each can be compiled
    answer: Schema | None  # of an answer that is not a call; None is free text
    controls: Mapping[str, int]


class Dialect(Hashable, Protocol):
    @property
    def tags(self) -> tuple[str, ...]:
        """Markup that `read` must see, even if the tokenizer makes control tokens of it."""

    def read(self, cursor: Cursor, out: Transcript, tools: Mapping[str, Tool]) -> Waiting[None]:
        """Reads an answer to its end."""

    def arguments(self, rule: str, schema: Schema) -> str:
        """Lark that defines `rule` as the arguments of one call. Its other names start with `rule`."""

    def grammar(self, demands: Demands) -> str:
        """Lark for a whole answer, without its reasoning."""
