"""The text of a message, as the protocols put it together."""

import re
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

# Only its fields: a proxy may join the next block to it with nothing between.
_BILLING = re.compile(r"(?im)\A\s*x-anthropic-billing-header:(?:(?: *[\w-]+=[^;\n]*(?:;|$))+|.*)\s*")


def joined(texts: Iterable[str | None]) -> str:
    """The parts of one message, with a blank line between those that hold text."""
    return "\n\n".join(filter(None, texts))


def content_of(blocks: Iterable[str | Mapping[str, Any]]) -> str | list[Any]:
    """As `joined`, for texts and pictures' parts. With any of those it is a list of parts."""
    parts: list[Any] = []
    for is_text, run in groupby(filter(None, blocks), lambda block: isinstance(block, str)):
        blocks_alike: list[Any] = list(run)
        parts += [joined(blocks_alike)] if is_text else [{**x, "paragraph": True} for x in blocks_alike]
    return "".join(parts) if all(isinstance(part, str) for part in parts) else parts


def without_billing(system: str) -> str:
    """A client's note to its vendor is new in each request, and would leave no prefix to reuse."""
    return _BILLING.sub("", system)
