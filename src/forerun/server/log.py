"""The line that each request leaves in the log. It holds counts and times, and none of the request's text."""

import logging
import select
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from time import perf_counter

from starlette.types import Scope

_KEY = "forerun.record"
_LONGEST = 200  # characters
_BACKLOG = 1000  # lines


@dataclass
class RequestRecord:
    started: float = field(default_factory=perf_counter)
    model: str | None = None  # as the catalog names it, never as the client did
    waited: float = 0.0  # seconds, for the model to be loaded
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    generated_tokens: int | None = None
    first_token: float | None = None  # when it came
    ending: int | None = None  # the status that a reply would have had, if 200 had not gone out already

    @classmethod
    def of(cls, scope: Scope) -> "RequestRecord":
        record: RequestRecord = scope.setdefault(_KEY, cls())
        return record

    def line(self, method: str, route: str, status: int) -> str:
        fields = {
            "model": self.model and _word(self.model),
            "prompt": self.prompt_tokens,
            "cached": self.cached_tokens,
            "generated": self.generated_tokens,
            "load": _seconds(self.waited) if self.waited else None,
            "first_token": self.first_token and _seconds(self.first_token - self.started),
            "time": _seconds(perf_counter() - self.started),
        }
        stated = [f"{name}={value}" for name, value in fields.items() if value is not None]
        return " ".join([_word(method), _word(route), str(status), *stated])


class UnreadLogFilter(logging.Filter):
    """Drops lines while the descriptor is full. A program that starts a server may never read its log.

    Windows cannot tell whether a write would wait, so there a thread writes the lines, from a short queue.
    """

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor, self._dropped = descriptor, 0
        if sys.platform == "win32":
            self._writer, self._places = ThreadPoolExecutor(1, "forerun-log"), threading.Semaphore(_BACKLOG)

    def filter(self, record: logging.LogRecord) -> bool:
        if not self._has_room():
            self._dropped += 1
            return False
        if self._dropped:
            record.msg = f"({self._dropped} lines were dropped while the log was full) {record.msg}"
            self._dropped = 0
        if sys.platform == "win32":
            written = self._writer.submit(logging.getLogger(record.name).callHandlers, record)
            written.add_done_callback(lambda _: self._places.release())
        return sys.platform != "win32"

    def _has_room(self) -> bool:
        if sys.platform == "win32":
            return self._places.acquire(blocking=False)
        poll = select.poll()
        poll.register(self._descriptor, select.POLLOUT)
        return bool(poll.poll(0))


def _word(text: str) -> str:
    """Printable ASCII with no blank, so that nothing can pass for another field or another line."""
    return text[:_LONGEST].encode("unicode_escape").decode().replace(" ", "\\x20")


def _seconds(seconds: float) -> str:
    return f"{seconds:.3f}s"
