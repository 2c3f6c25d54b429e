"""Finds the source of a model's chat template."""

import os
from pathlib import Path
from typing import Any

from forerun.errors import ForerunError
from forerun.load.checkpoint import Checkpoint
from forerun.load.text import parse_json, read_file

_CHATML_END = "<|im_end|>"
_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def template_source(checkpoint: Checkpoint, override: str | None) -> str | None:
    """The checkpoint's template, or `override`: Jinja source, the path of a file that holds it, or chatml."""
    if override is None:
        return checkpoint.chat_template
    if os.path.exists(path := os.path.expanduser(override)):
        return _from_file(Path(path))
    if override == "chatml":
        tokenizer = checkpoint.tokenizer
        wants_bos = tokenizer.encode("")[:1] == [tokenizer.named_id("bos_token")]
        return "{{ bos_token }}" * wants_bos + _CHATML
    if "{{" in override or "{%" in override:
        return override
    raise ForerunError(
        f"the chat template {override!r:.200} is neither a file nor Jinja source; the only built-in is chatml"
    )


def end_tokens(checkpoint: Checkpoint, override: str | None) -> frozenset[int]:
    """A base model may know ChatML's end of a turn, and not list it."""
    controls = checkpoint.tokenizer.controls
    named = override == "chatml" and _CHATML_END in controls
    return checkpoint.end_tokens | {controls[_CHATML_END]} if named else checkpoint.end_tokens


def stated_template(stated: Any, where: Path) -> str | None:
    """From the `chat_template` of one of transformers' JSON files."""
    if isinstance(stated, list):
        stated = {
            str(entry.get("name")): entry.get("template") for entry in stated if isinstance(entry, dict)
        }
    if isinstance(stated, dict):
        stated = stated.get("default", next(iter(stated.values()), None))
    if stated is not None and not isinstance(stated, str):
        raise ForerunError(f"{where}: chat_template must be a string or a list of named templates")
    return stated or None


def _from_file(path: Path) -> str:
    """Jinja, or a JSON file such as tokenizer_config.json that holds it."""
    if not (source := read_file(path)):
        raise ForerunError(f"the chat template {path} is an empty file")
    if path.suffix.lower() == ".json" and not source.lstrip().startswith(("{{", "{%", "{#")):
        source = stated_template(parse_json(source, str(path)).get("chat_template"), path) or ""
    if "{{" not in source and "{%" not in source:
        raise ForerunError(f"{path} holds no chat template; give a file of Jinja source")
    return source
