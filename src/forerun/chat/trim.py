"""Drops the oldest turns of a conversation that has outgrown the context."""

from bisect import bisect_left, insort
from dataclasses import replace

from forerun.chat.conversation import Conversation
from forerun.chat.format import ChatFormat
from forerun.errors import ContextOverflowError


def trimmed(format: ChatFormat, conversation: Conversation, limit: int) -> Conversation:
    """The conversation with as many of its latest turns as make a prompt of at most `limit` tokens.

    A turn is a user's message and all up to the next one. If the last turn alone is too long, its oldest
    calls go, each with its results. System messages, the last user's message and the last calls always
    stay, even if they are over the limit.
    """

    def overflows(tried: Conversation) -> bool:
        try:
            return len(format.encode(tried, limit)) > limit
        except ContextOverflowError:
            return True

    if not overflows(conversation):
        return conversation
    messages = conversation.messages
    turns = [n for n, message in enumerate(messages) if message["role"] == "user"] or [0]
    steps = [
        n
        for n in range(turns[-1] + 1, len(messages))
        if messages[n].get("tool_calls") and messages[n - 1]["role"] == "tool"
    ]
    starts = turns + steps
    staying = [n for n, message in enumerate(messages) if message["role"] in ("system", "developer")]
    if messages[turns[-1]]["role"] == "user":
        insort(staying, turns[-1])

    def latest(count: int) -> Conversation:
        start = starts[-count]
        return replace(
            conversation, messages=[messages[n] for n in staying if n < start] + [*messages[start:]]
        )

    # Doubling first keeps each rendering near the size of the result, however long the history is.
    kept = 1
    while 2 * kept <= len(starts) and not overflows(latest(2 * kept)):
        kept *= 2
    more = range(kept + 1, min(2 * kept, len(starts) + 1))
    return latest(kept + bisect_left(more, True, key=lambda count: overflows(latest(count))))
