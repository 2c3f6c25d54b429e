"""The helper processes that try each new grammar, since compiling cannot be interrupted and may crash."""

import marshal
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections import deque
from contextlib import suppress
from typing import Any, NamedTuple

from forerun.errors import GrammarError, UnavailableError

MOST_HELPERS = 3
PAST_LIMIT = 24  # a helper's exit status, also if trying the grammar raised
_SECONDS = 5.0  # of CPU time, for one grammar
_MEMORY = 1 << 30  # bytes: of address space on Linux, and resident elsewhere
_PATIENCE = 120.0  # seconds, for a helper that has been suspended; one that runs meets its own limit first
_MAIN = "import sys; sys.path[:] = sys.argv[1:]; from forerun.sampling.worker import main; main()"
# The statuses of a helper that its grammar ended: by a limit, or by a crash on POSIX or on Windows.
_CRASHES = {-x for x in signal.Signals if x.name in ("SIGABRT", "SIGBUS", "SIGILL", "SIGSEGV")}
_CRASHES |= {PAST_LIMIT, 0xC0000005, 0xC00000FD, 0xC0000409}


class Verdict(NamedTuple):
    """What a helper found, within its limits."""

    source: str = ""  # the grammar as llguidance takes it, if it is safe to compile
    fault: str = ""  # or why it is refused
    cause: str = ""  # the same without the lines of its text, if it could be read


class HelperPool:
    """Starts helpers as they are needed. Any thread but the engine's may use it."""

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)  # a fork must not speak to its parent's helpers

    def judge(self, kind: str, text: str, own: bool) -> Verdict:
        """Raises GrammarError if it passes a limit, and UnavailableError for a fault that is not its own."""
        with self._places:
            helper = self._take()
            try:
                verdict = Verdict(*helper.call((kind, text, own, _SECONDS, _MEMORY)))
            except BaseException as error:
                status = helper.close()
                if not isinstance(error, OSError):
                    raise
            else:
                self._idle.append(helper)
                return verdict
        if status in _CRASHES:
            raise GrammarError(
                f"the {kind} cannot be compiled: it crashed, or took over {_SECONDS:g} s of CPU time "
                f"or {_MEMORY >> 20} MiB; simplify it"
            )
        ending = f"gave no answer in {_PATIENCE:g} s" if helper.stalled else _ending(status or 0)
        raise UnavailableError(f"the process that checks the {kind} {ending}; try again")

    def rest(self) -> None:
        """Ends those that are idle. It takes no lock, so a finalizer may call it."""
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _take(self) -> "_Helper":
        with suppress(IndexError):
            while not (helper := self._idle.pop()).alive():
                helper.close()
            return helper
        try:
            return _Helper()
        except OSError as error:
            raise UnavailableError(
                f"could not start a process for the grammar ({error}); try again"
            ) from error

    def _reset(self) -> None:
        self._places = threading.Semaphore(MOST_HELPERS)
        self._idle: deque[_Helper] = deque()


class _Helper:
    """A new interpreter, which answers one call at a time and ends when its input closes."""

    def __init__(self) -> None:
        self.stalled = False
        self._child = subprocess.Popen(
            [sys.executable, "-c", _MAIN, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # out of reach of the signals that are meant for ours
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),  # the same on Windows
        )
        self.close = weakref.finalize(self, _end, self._child, os.getpid())
        try:
            self.call(None)
        except BaseException:
            self.close()
            raise

    def alive(self) -> bool:
        return self._child.poll() is None

    def call(self, request: Any) -> Any:
        """None only waits for its greeting. Raises OSError if it ends, or has to be ended, first."""
        child, timer = self._child, threading.Timer(_PATIENCE, self._give_up)
        assert child.stdin is not None
        assert child.stdout is not None
        timer.daemon = True
        try:
            timer.start()
            if request is not None:
                child.stdin.write(marshal.dumps(request))
                child.stdin.flush()
            return marshal.load(child.stdout)
        except EOFError:
            child.wait()  # for its own status
            raise ConnectionError("it has ended") from None
        except RuntimeError as error:  # no thread for the timer
            raise BlockingIOError(str(error)) from error
        finally:
            timer.cancel()

    def _give_up(self) -> None:
        self.stalled = True
        self._child.kill()


def _end(child: "subprocess.Popen[bytes]", owner: int) -> int | None:
    if os.getpid() == owner:
        with suppress(OSError), child:
            child.kill()
        child.wait()
    return child.poll()


def _ending(status: int) -> str:
    with suppress(ValueError):
        return f"was killed by {signal.Signals(-status).name}"
    return f"ended with status {status}"
