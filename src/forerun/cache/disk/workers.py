"""The threads that wait for the disk, so that the engine's thread need not."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_T = TypeVar("_T")


class DiskThreads:
    def __init__(self, count: int) -> None:
        self._executor = ThreadPoolExecutor(count, "forerun-disk")

    def start(self, work: Callable[[], _T]) -> "Future[_T]":
        """Once Python is exiting, or has no thread to give, the caller does the work."""
        try:
            return self._executor.submit(work)
        except RuntimeError:
            done: Future[_T] = Future()
            done.set_result(work())
            return done

    def close(self) -> None:
        self._executor.shutdown()
