"""Which conversation a request belongs to, and which replica should get it.

A chat is known by all its text before the first answer, so chats that share only a system prompt are spread.
A raw prompt is known by the longest of the gateway's last 1,024 that it extends. A hash places a new
conversation, alike on all gateways. One that moved from a full replica stays where it moved.
"""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from forerun.server.errors import ApiError
from forerun.server.limits import ServerLimits
from forerun.server.messages import without_billing
from forerun.server.parsing import parse_json

_PROMPTS = 1024  # raw prompts remembered; each costs a digest in every look-up
_HOMES = 1 << 16
_OPENING_ROLES = ("system", "developer", "user")


class Conversations:
    """Gives all the turns of a conversation one name. Any thread may call it."""

    def __init__(self) -> None:
        self._names: OrderedDict[tuple[int, bytes], str] = OrderedDict()  # by a prompt's length and digest
        self._lock = threading.Lock()

    def name(self, data: bytes) -> str:
        """Empty if the body holds no prompt. Faults in it are the replica's to report."""
        try:
            body = parse_json(data, ServerLimits())
            if not isinstance(body, dict):
                return ""
            opening, prompt = _opening(body), _text(body.get("prompt"))
        except (ApiError, RecursionError):
            return ""
        if opening:
            return _digest(opening.encode(errors="replace")).hex()
        return self._continued(prompt.encode(errors="replace")) if prompt else ""

    def _continued(self, prompt: bytes) -> str:
        """Raw text marks no turns, so it takes the name of the longest earlier prompt that it extends."""
        with self._lock:
            lengths = sorted({length for length, _ in self._names if length <= len(prompt)})
        running, start, name = hashlib.sha256(), 0, None
        for end in lengths:
            running.update(prompt[start:end])
            start, name = end, self._names.get((end, running.digest()), name)
        running.update(prompt[start:])
        name = name or running.hexdigest()
        with self._lock:
            _remember(self._names, (len(prompt), running.digest()), name, _PROMPTS)
        return name


class Homes:
    """Where each conversation was last served."""

    def __init__(self, full: int) -> None:
        self._full = full
        self._homes: OrderedDict[str, str] = OrderedDict()

    def ranked(self, conversation: str, loads: Mapping[str, int]) -> list[str]:
        """The replicas, best first. A request that is in no conversation goes to the least busy."""
        if not conversation:
            return sorted(loads, key=loads.__getitem__)
        home = self._homes.get(conversation)

        # Rendezvous hashing: gateways agree without talking, and a lost replica moves only its own.
        def rank(replica: str) -> tuple[int, bool, bytes]:
            return (
                loads[replica] // self._full,
                replica != home,
                _digest(f"{conversation} {replica}".encode()),
            )

        return sorted(loads, key=rank)

    def settle(self, conversation: str, replica: str) -> None:
        _remember(self._homes, conversation, replica, _HOMES)


def _opening(body: dict[str, Any]) -> str:
    """The text before a chat's first answer, which each later turn repeats."""
    items = body.get("messages") or body.get("input")
    if not items:
        return ""
    if isinstance(items, list):
        roles = [item.get("role") if isinstance(item, dict) else None for item in items]
        asked = roles.index("user") if "user" in roles else 0  # a greeting may come before it
        items = items[: next((i for i in range(asked, len(roles)) if roles[i] not in _OPENING_ROLES), None)]
    return _text([body.get("system"), body.get("instructions"), items])


def _text(value: Any) -> str:
    """Only the words or ids, since clients wrap and mark the same message differently as it ages."""
    if isinstance(value, str):
        return without_billing(value)
    if isinstance(value, list):
        return "".join(map(_text, value))
    if isinstance(value, dict):
        return _text([value.get(name) for name in ("content", "text", "prompt_string")])
    return f"{value}," if isinstance(value, int) else ""


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def _remember(table: OrderedDict[Any, str], key: Any, value: str, most: int) -> None:
    table[key] = value
    table.move_to_end(key)
    if len(table) > most:
        table.popitem(last=False)
