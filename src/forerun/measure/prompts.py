"""Files of prompts: JSON Lines as Spec-Bench and MT-Bench write them."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forerun.errors import ForerunError
from forerun.llm import LLM
from forerun.load.text import parse_json, read_file
from forerun.measure.settings import Workload

_BUILTIN = Path(__file__).with_name("prompts.jsonl")


@dataclass(frozen=True)
class Prompt:
    task: str
    text: str
    prediction: str | None = None
    line: int = 0
    json_schema: dict[str, Any] | None = None

    def encode(self, llm: LLM) -> list[int]:
        """As a user's message, or as plain text for a model with no chat template."""
        try:
            if llm._template is None:
                return llm._engine.encode(self.text)
            return llm._chat.encode([{"role": "user", "content": self.text}])
        except ForerunError as error:
            raise ForerunError(f"line {self.line} of the prompts: {error}") from error


def chosen_prompts(workload: Workload) -> list[Prompt]:
    assert workload.prompts is not None
    prompts = read_prompts(workload.prompts)
    tasks = list(dict.fromkeys(prompt.task for prompt in prompts))
    wanted = [
        x.strip() for names in workload.task or () for x in ([names] if names in tasks else names.split(","))
    ]
    for name in wanted:
        if name not in tasks:
            raise ForerunError(f"{workload.prompts} has no task {name!r}; it has {', '.join(tasks)}")
    seen: Counter[str] = Counter()
    chosen = []
    for prompt in prompts:
        seen[prompt.task] += 1
        if prompt.task in (wanted or tasks) and seen[prompt.task] <= (workload.per_task or len(prompts)):
            chosen.append(prompt)
    return chosen


def read_prompts(name: str) -> list[Prompt]:
    return [prompt for prompt, _ in read_entries(name)]


def read_entries(name: str) -> list[tuple[Prompt, dict[str, Any]]]:
    """Each line's prompt, and the whole object that it came from."""
    # Not `splitlines`: a JSON string may hold U+2028 and its like unescaped.
    lines = read_plain(_BUILTIN if name == "builtin" else name).split("\n")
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
    turns = entry.get("turns")
    text = turns[0] if isinstance(turns, list) and turns else entry.get("prompt")
    if not isinstance(text, str) or not text.strip():
        raise ForerunError(f'{where} has no prompt; give "turns": ["text"] or "prompt": "text"')
    for key in ("category", "prediction"):
        if not isinstance(entry.get(key), str | None):
            raise ForerunError(f"{where}: {key} must be text, not {entry[key]!r:.80}")
    if not isinstance(schema := entry.get("json_schema"), dict | None):
        raise ForerunError(f"{where}: json_schema must be an object, not {schema!r:.80}")
    task = (entry.get("category") or "").strip() or "other"
    return Prompt(task, text, entry.get("prediction"), number, schema), entry
