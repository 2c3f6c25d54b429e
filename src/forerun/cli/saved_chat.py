"""A chat as a file of JSON: what /save writes and /load reads."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from forerun.chat.history import normalised
from forerun.chat.picture_parts import PARTS, picture_parts, with_pictures_read
from forerun.chat.template import plain_messages
from forerun.cli.chat_settings import setting_name, settings_of, with_settings
from forerun.cli.chat_state import ChatState, picture_part
from forerun.errors import ForerunError
from forerun.load.picture_sources import PictureSources, data_url
from forerun.load.text import parse_json, read_file, well_formed, write_atomically
from forerun.options import format_size

_FORMAT, _VERSION = "forerun chat", 2  # which adds pictures. A chat with none is still written as 1.
_KEYS = ("format", "version", "model", "system", "settings", "messages")
_LARGEST = 256_000_000  # bytes, for the pictures' sake


def save_chat(path: Path, model: str, state: ChatState, base: ChatState) -> None:
    """Only its owner may read the file. A setting of `base` that is now at its default is saved as null."""
    target = Path(os.path.realpath(path))  # a link stays a link
    if os.path.exists(target) and not os.path.isfile(target):
        raise ForerunError(f"{path} is not a file; give a file's name")
    settings = dict.fromkeys(settings_of(base)) | settings_of(state)
    version = _VERSION if any(picture_parts(state.messages)) else 1
    values = (_FORMAT, version, model, state.system, settings, list(state.messages))
    text = json.dumps(dict(zip(_KEYS, values, strict=True)), ensure_ascii=False, indent=2, default=dict)
    if len((text := well_formed(text)).encode()) >= _LARGEST:
        raise ForerunError(f"the chat is over {format_size(_LARGEST)}, and could not be loaded again")
    try:
        write_atomically(target, text + "\n", mode=0o600)
    except OSError as error:
        raise ForerunError(f"cannot write {path}: {error.strerror}") from error


def load_chat(path: Path, base: ChatState) -> tuple[str | None, ChatState]:
    """The model that it was held with, and the chat. Its settings are laid over those of `base`."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise ForerunError(f"{path} is not a file; give the name of a saved chat")
    if os.path.isfile(path) and os.path.getsize(path) > _LARGEST:
        raise ForerunError(f"{path} is not a saved chat: it is over {format_size(_LARGEST)}")
    saved = parse_json(read_file(path), str(path))
    if saved.get("format") != _FORMAT:
        raise ForerunError(f'{path} is not a saved chat: it lacks "format": "{_FORMAT}"')
    try:
        return _field(saved, "model", str, "text"), _state(saved, base)
    except ForerunError as error:
        raise ForerunError(f"{path}: {error}") from error


def _state(saved: dict[str, Any], base: ChatState) -> ChatState:
    version = saved.get("version")
    if type(version) is not int or version < 1:
        raise ForerunError(f'"version" must be an integer such as {_VERSION}, not {version!r:.40}')
    if version > _VERSION:
        raise ForerunError(
            f"it has version {version}, and this forerun reads up to {_VERSION}; upgrade forerun"
        )
    if unknown := [key for key in saved if key not in _KEYS]:
        raise ForerunError(f"a saved chat has no field {unknown[0]!r:.80}; its fields are {', '.join(_KEYS)}")
    if not isinstance(messages := saved.get("messages"), list):
        raise ForerunError('"messages" must be a list')
    system, settings = (
        _field(saved, "system", str, "text"),
        _field(saved, "settings", dict, "an object") or {},
    )
    messages = _tidied(messages) if messages else []
    if system is None and messages and messages[0]["role"] == "system":  # where OpenAI's clients put it
        system = messages.pop(0)["content"]
    state = replace(base, system=system and well_formed(system), messages=messages)
    return with_settings(state, {setting_name(name): value for name, value in settings.items()})


def _tidied(messages: list[Any]) -> list[dict[str, Any]]:
    """A picture must lie in the file itself, which may be a stranger's: no path is read, and no URL."""
    read = with_pictures_read(messages, PictureSources())
    tidy = normalised(plain_messages(read), other_roles=False)
    for message in tidy:
        if parts := message.pop(PARTS, None):
            message["content"] = [
                {"type": "text", "text": well_formed(x)} if isinstance(x, str) else picture_part(data_url(x))
                for x in parts
            ]
    return tidy


def _field(saved: dict[str, Any], key: str, kind: type, noun: str) -> Any:
    if (value := saved.get(key)) is not None and not isinstance(value, kind):
        raise ForerunError(f'"{key}" must be {noun}, not {value!r:.40}')
    return value
