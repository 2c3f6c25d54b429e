"""What requests to embed and to rerank share: how they ask to truncate, and how a long text is refused."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar, Literal

from pydantic import Field, StrictBool

from forerun.errors import ContextOverflowError
from forerun.server.errors import ApiError
from forerun.server.parsing import Body, Refusals, aliased


class RetrievalFields(Body):
    refused: ClassVar[Refusals] = {
        "add_special_tokens": (True,),
        "instruction": ("",),
        "truncation_direction": ("right", "Right"),
        "truncation_side": ("right",),
    }

    model: str | None = None
    truncate: StrictBool | Literal["END", "NONE"] = aliased(
        False, "truncate", "truncation", description="Keep the start of a text that is too long."
    )
    truncate_prompt_tokens: int = Field(0, ge=-1, description="Keep so many tokens; -1 keeps what fits.")

    def truncation_to(self, context: int) -> bool | int:
        if 0 < self.truncate_prompt_tokens < context:
            return self.truncate_prompt_tokens
        return self.truncate in (True, "END") or self.truncate_prompt_tokens != 0


@contextmanager
def naming_the_text(field: str) -> Iterator[None]:
    """The encoder's message says which text is too long, and the protocols' own wording would lose that."""
    try:
        yield
    except ContextOverflowError as error:
        raise ApiError(400, f'{error} with "truncate": true', field, "context_length_exceeded") from None
