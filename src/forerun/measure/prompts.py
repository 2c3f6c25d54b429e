"""Files of prompts: JSON Lines as Spec-Bench and MT-Bench write them."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from forerun.chat import Chat
from forerun.chat.template import plain_messages
from forerun.engine import Engine
from forerun.errors import ForerunError
from forerun.load.text import parse_json, read_file
from forerun.measure.settings import BUILTIN, DraftingSettings, FirstTokenSettings

_BUILTIN = Path(__file__).with_name("prompts.jsonl")


@dataclass(frozen=True)
class Prompt:
    task: str
    text: str
    prediction: str | None = None
    line: int = 0
    json_schema: dict[str, Any] | None = None
    conversation: tuple[dict[str, Any], ...] = ()  # of a recorded one, all that came before this answer
    chat_template_kwargs: dict[str, Any] | None = None


def encode_prompts(engine: Engine, prompts: Iterable[Prompt]) -> list[list[int]]:
    """Each as a user's message, or as plain text for a model with no chat template."""
    chat, encoded = Chat(engine), []
    for prompt in prompts:
        try:
            messages = prompt.conversation or [{"role": "user", "content": prompt.text}]
            encoded.append(
                engine.encode(prompt.text)
                if engine.chat_template is None
                else chat.encode(messages, prompt.chat_template_kwargs)
            )
        except ForerunError as error:
            raise ForerunError(f"line {prompt.line} of the prompts: {error}") from error
    return encoded


def chosen_prompts(settings: DraftingSettings | FirstTokenSettings) -> list[Prompt]:
    assert settings.prompts is not None
    prompts = read_prompts(settings.prompts)
    tasks = list(dict.fromkeys(prompt.task for prompt in prompts))
    wanted = [
        x.strip() for names in settings.task or () for x in ([names] if names in tasks else names.split(","))
    ]
    for name in wanted:
        if name not in tasks:
            raise ForerunError(f"{settings.prompts} has no task {name!r}; it has {', '.join(tasks)}")
    seen: dict[str, set[int]] = {task: set() for task in tasks}  # lines
    chosen = []
    for prompt in prompts:
        seen[prompt.task].add(prompt.line)
        if prompt.task in (wanted or tasks) and len(seen[prompt.task]) <= (settings.per_task or len(prompts)):
            chosen.append(prompt)
    return chosen


def read_prompts(name: str) -> list[Prompt]:
    """A recorded conversation gives one for each of its answers."""
    prompts = []
    for prompt, _ in read_entries(name):
        whole = prompt.conversation
        answers = [i for i, message in enumerate(whole) if i and message["role"] == "assistant"]
        prompts += [replace(prompt, conversation=whole[:i]) for i in answers] or [prompt]
    return prompts


def read_entries(name: str) -> list[tuple[Prompt, dict[str, Any]]]:
    """Each line's prompt, and the whole object that it came from."""
    # Not `splitlines`: a JSON string may hold U+2028 and its like unescaped.
    lines = read_plain(_BUILTIN if name == BUILTIN else name).split("\n")
    entries = [_parse(line, name, number) for number, line in enumerate(lines, 1) if line.strip()]
    if not entries:
        raise ForerunError(f"{name} holds no prompts; give a JSON object on each line")
    return entries


def read_plain(name: str | Path) -> str:
    """With LF at the end of each line, whichever of CR, LF and CRLF the file has."""
    return read_file(Path(os.path.expanduser(name))).replace("\r", "\n")


def _parse(line: str, name: str, number: int) -> tuple[Prompt, dict[str, Any]]:
    where = f"line {number} of {name}"
    entry = parse_json(line, where)
    try:
        messages = tuple(plain_messages(entry["messages"])) if "messages" in entry else ()
    except ForerunError as error:
        raise ForerunError(f"{where}: {error}") from error
    turns = entry.get("turns") or [x["content"] for x in messages if x["role"] == "user"]
    text = turns[0] if isinstance(turns, list) and turns else entry.get("prompt")
    if not isinstance(text, str) or not text.strip():
        raise ForerunError(f'{where} has no prompt; give "turns": ["text"] or "prompt": "text"')
    for key in ("category", "prediction"):
        if not isinstance(entry.get(key), str | None):
            raise ForerunError(f"{where}: {key} must be text, not {entry[key]!r:.80}")
    for key in ("json_schema", "chat_template_kwargs"):
        if not isinstance(entry.get(key), dict | None):
            raise ForerunError(f"{where}: {key} must be an object, not {entry[key]!r:.80}")
    schema, variables = entry.get("json_schema"), entry.get("chat_template_kwargs")
    task = (entry.get("category") or "").strip() or "other"
    return Prompt(task, text, entry.get("prediction"), number, schema, messages, variables), entry
