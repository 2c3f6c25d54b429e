"""Messages and tools to tokens, and an answer's text to content, reasoning and calls."""

from forerun.chat.chat import Chat
from forerun.chat.conversation import Conversation, Tool, tool_call, tool_result
from forerun.chat.deltas import (
    Call,
    CallArguments,
    CallEnd,
    CallIds,
    CallStart,
    Delta,
    Reasoning,
    Reply,
    Text,
)
from forerun.chat.format import ChatFormat, Turn
from forerun.chat.reader import Reader
from forerun.chat.trim import trimmed

__all__ = [
    "Call",
    "CallArguments",
    "CallEnd",
    "CallIds",
    "CallStart",
    "Chat",
    "ChatFormat",
    "Conversation",
    "Delta",
    "Reader",
    "Reasoning",
    "Reply",
    "Text",
    "Tool",
    "Turn",
    "tool_call",
    "tool_result",
    "trimmed",
]
