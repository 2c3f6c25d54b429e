"""Finds the source of a model's chat template."""

import os
from pathlib import Path

from forerun.errors import ForerunError
from forerun.load.checkpoint import Checkpoint
from forerun.load.text import read_file


def template_source(checkpoint: Checkpoint, override: str | None) -> str | None:
    """The checkpoint's template, or `override`: Jinja source, or the path of a file that holds it."""
    if override is None:
        source = checkpoint.chat_template
    elif os.path.exists(path := os.path.expanduser(override)):
        if not (source := read_file(Path(path))):
            raise ForerunError(f"the chat template {path} is an empty file")
    elif "{{" in override or "{%" in override:
        source = override
    else:
        raise ForerunError(f"the chat template {override!r:.200} is neither a file nor Jinja source")
    return source
