"""Checkpoints from the hub, a folder or a GGUF file, with their tokenizers and chat templates."""

from forerun.load.checkpoint import Checkpoint
from forerun.load.forms import choose_forms
from forerun.load.template import ChatTemplate, chat_template
from forerun.load.text import read_text
from forerun.load.tokenizer import Tokenizer

__all__ = [
    "ChatTemplate",
    "Checkpoint",
    "Tokenizer",
    "chat_template",
    "choose_forms",
    "read_text",
]
