"""Keeps one thread off another's core.

Linux may wake a thread on its waker's core, and is slow to part two that yield to each other there. They
then take turns while another core idles. A pool's workers step aside by themselves (csrc/pool.cpp), but a
second device's first thread is Python's, and is placed before it wakes.
"""

import ctypes
import os
import sys
from contextlib import suppress
from threading import Thread


class Apart:
    def __init__(self, thread: Thread) -> None:
        self._thread, self._avoided = thread, -1
        libc = ctypes.PyDLL(None) if sys.platform == "linux" else None
        self._own_core = getattr(libc, "sched_getcpu", None)

    def from_caller(self) -> None:
        """Lets the thread run wherever the caller may, but for where the caller is now."""
        if sys.platform != "linux":
            return
        if self._own_core and self._thread.native_id and (core := self._own_core()) != self._avoided:
            self._avoided, allowed = core, os.sched_getaffinity(0)
            with suppress(OSError):  # a sandbox may forbid it
                os.sched_setaffinity(self._thread.native_id, allowed - {core} or allowed)
