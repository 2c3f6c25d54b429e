"""A loaded model's own thread, which starts when there is work and ends when the work does."""

import atexit
import os
import threading
import weakref
from abc import ABC, abstractmethod

from forerun.errors import ForerunError


class WorkThread(ABC):
    """Callers only hand work over and wait, so Ctrl-C in one of them never leaves a step half done."""

    def __init__(self, role: str) -> None:
        self._role, self._process = role, os.getpid()
        self._lock = threading.Lock()  # guards the two fields below, and the work that waits
        self._thread: threading.Thread | None = None
        self._failure: ForerunError | None = None
        _ALL.add(self)

    def check_open(self) -> None:
        if os.getpid() != self._process:
            raise ForerunError(
                "this process was forked after the model was loaded; make a new LLM in the child"
            )

    def stop(self, cause: ForerunError) -> None:
        """Fails all work, now and later, and waits for the step in progress."""
        if os.getpid() == self._process:
            with self._lock:
                self._failure, thread = self._failure or cause, self._thread
            if thread and thread is not threading.current_thread():
                thread.join()
            self._after_stop()

    def _wake(self) -> None:
        """Call it with the lock held."""
        if self._thread is None:
            thread = threading.Thread(target=self._run, name=f"forerun-{self._role}", daemon=True)
            try:
                thread.start()
            except RuntimeError as error:
                raise ForerunError(
                    f"could not start the {self._role}'s thread ({error}); try again"
                ) from error
            self._thread = thread

    def _is_current(self) -> bool:
        """Not of a thread whose start Ctrl-C cut short. That must end, since the next call starts another."""
        return self._thread is threading.current_thread()

    @abstractmethod
    def _run(self) -> None:
        """Works until nothing is left, and then clears `_thread` with the lock held."""

    @abstractmethod
    def _after_stop(self) -> None:
        """No step follows this. It is never called in a fork."""


_ALL: "weakref.WeakSet[WorkThread]" = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    """A thread must not be inside the kernels while the interpreter frees their memory."""
    for each in list(_ALL):
        each.stop(ForerunError("the process is exiting"))
