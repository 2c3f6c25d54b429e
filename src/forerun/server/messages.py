"""Pieces of a conversation in the shape of OpenAI's chat, which every protocol is turned into."""

import re
from collections.abc import Iterable

from forerun.server.parsing import Json

# Only its fields: a proxy may join the next block to it with nothing between.
_BILLING = re.compile(r"(?im)\A\s*x-anthropic-billing-header:(?:(?: *[\w-]+=[^;\n]*(?:;|$))+|.*)\s*")


def joined(texts: Iterable[str | None]) -> str:
    """The parts of one message, with a blank line between those that hold text."""
    return "\n\n".join(filter(None, texts))


def without_billing(system: str) -> str:
    """A client's note to its vendor is new in each request, and would leave no prefix to reuse."""
    return _BILLING.sub("", system)


def tool_call(call_id: str, name: str, arguments: str | Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
