"""How a model spells tools and reasoning: prompts going in, grammars, and reading what comes out."""

from forerun.server.dialects.chat import ChatFormat, Turn
from forerun.server.dialects.conversation import Conversation, Tool
from forerun.server.dialects.deltas import (
    Call,
    CallArguments,
    CallEnd,
    CallStart,
    Delta,
    Reasoning,
    Reply,
    Text,
)
from forerun.server.dialects.reader import Reader

__all__ = [
    "Call",
    "CallArguments",
    "CallEnd",
    "CallStart",
    "ChatFormat",
    "Conversation",
    "Delta",
    "Reader",
    "Reasoning",
    "Reply",
    "Text",
    "Tool",
    "Turn",
]
