"""Slow work that is no generation, such as embedding or a download. It runs on a thread of its own."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from forerun.server.errors import ApiError
from forerun.server.log import RequestRecord
from forerun.server.workload import Workload

_END = object()


class Task:
    """The work calls `cancelled`, `send` and `count`. The rest is the event loop's."""

    def __init__(self, run: Callable[["Task"], Any], stream: bool) -> None:
        self.result: Any = None
        self.tokens: int | None = None
        self._run, self._stream = run, stream
        self._loop = asyncio.get_running_loop()
        self._inbox: asyncio.Queue[Any] = asyncio.Queue()
        self._cancelled = threading.Event()

    def cancelled(self) -> bool:
        """Whether the client has left, or the server is stopping."""
        return self._cancelled.is_set()

    def send(self, value: Any) -> None:
        """A line of the reply, if that is a stream."""
        if self._stream:
            self._deliver(value)

    def count(self, prompt_tokens: int) -> None:
        self.tokens = (self.tokens or 0) + prompt_tokens

    def start(self) -> None:
        try:
            threading.Thread(target=self._work, name="forerun-task", daemon=True).start()
        except RuntimeError as error:
            raise ApiError(503, f"could not start a thread ({error}); try again later") from error

    def cancel(self) -> None:
        self._cancelled.set()

    def fail(self, error: ApiError) -> None:
        self._inbox.put_nowait(error)

    async def __aiter__(self) -> AsyncIterator[Any]:
        while (value := await self._inbox.get()) is not _END:
            if isinstance(value, Exception):
                raise value
            yield value

    def _work(self) -> None:
        try:
            self.result = self._run(self)
        except Exception as error:
            self._deliver(error)
        else:
            self._deliver(_END)

    def _deliver(self, value: Any) -> None:
        if not self.cancelled():
            with suppress(RuntimeError):  # the work may outlive the event loop
                self._loop.call_soon_threadsafe(self._inbox.put_nowait, value)


@contextmanager
def working(
    workload: Workload, run: Callable[[Task], Any], record: RequestRecord, stream: bool = False
) -> Iterator[Task]:
    """Starts the work. Leaving cancels it."""
    task = Task(run, stream)
    with workload.watching(task), workload.admitted():
        try:
            task.start()
            yield task
        finally:
            task.cancel()
            record.prompt_tokens = task.tokens
            workload.metrics.encoded(task.tokens or 0)
