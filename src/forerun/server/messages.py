"""The text of a message, as the protocols put it together."""

import re
from collections.abc import Iterable

# Only its fields: a proxy may join the next block to it with nothing between.
_BILLING = re.compile(r"(?im)\A\s*x-anthropic-billing-header:(?:(?: *[\w-]+=[^;\n]*(?:;|$))+|.*)\s*")


def joined(texts: Iterable[str | None]) -> str:
    """The parts of one message, with a blank line between those that hold text."""
    return "\n\n".join(filter(None, texts))


def without_billing(system: str) -> str:
    """A client's note to its vendor is new in each request, and would leave no prefix to reuse."""
    return _BILLING.sub("", system)
