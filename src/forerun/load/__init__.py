"""Checkpoints from the hub, a folder or a GGUF file, with their tokenizers and chat templates."""

from forerun.load.checkpoint import Checkpoint
from forerun.load.forms import choose_forms
from forerun.load.template import template_source
from forerun.load.text import read_text
from forerun.load.tokenizer import Tokenizer

__all__ = [
    "Checkpoint",
    "Tokenizer",
    "choose_forms",
    "read_text",
    "template_source",
]
