"""A text as the tokens that a model is made to follow, cut into windows that its context holds."""

from dataclasses import dataclass

from forerun.errors import ForerunError
from forerun.load import Tokenizer


@dataclass(frozen=True)
class Window:
    """Tokens that share one context. Those from `depth` on are predicted."""

    tokens: list[int]
    depth: int = 1

    @property
    def targets(self) -> list[int]:
        return self.tokens[self.depth :]


def plain_tokens(tokenizer: Tokenizer, text: str) -> list[int]:
    """With nothing added, and no control token made of what the text spells."""
    return tokenizer.encode_quoted(tokenizer.quote(text))


def opening(tokenizer: Tokenizer) -> list[int]:
    """BOS, if the model wants it."""
    return [token for token in tokenizer.encode("")[:1] if token == tokenizer.named_id("bos_token")]


def cut_windows(tokens: list[int], start: list[int], context: int, depth: int) -> list[Window]:
    """Windows that each open with `start`. They overlap by their depth, so no later token goes unscored."""
    depth = max(depth, len(start))
    for what, size, remedy in (
        ("the context holds", context, "a larger context"),
        ("the text has", len(start) + len(tokens), "a longer text"),
    ):
        if size <= depth:
            raise ForerunError(
                f"{what} {size} tokens, and scoring starts after {depth}; give {remedy}"
                + (" or a smaller --depth" if depth > 1 else "")
            )
    room = context - len(start)
    firsts = range(0, len(start) + len(tokens) - depth, context - depth)
    return [Window(start + tokens[first : first + room], depth) for first in firsts]
