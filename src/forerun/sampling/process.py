"""Calls into the processes that run llguidance, which cannot be interrupted and may crash.

Each process has one socket, answers one call at a time, and ends when that socket closes.
"""

import marshal
import os
import signal
import socket
import subprocess
import sys
import weakref
from array import array
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from forerun.errors import GrammarError, UnavailableError

_MAIN = "import sys; sys.path[:] = sys.argv[1:]; from forerun.sampling.worker import main; main()"
_HEADER = 4  # bytes, which give a message's length
_PATIENCE = 120  # seconds, for a process that has been suspended; one that runs meets its own limit first

Spell = Callable[[str], list[int]]


class Process:
    """Any thread may fork it, and one at a time may call it. Both raise OSError once it has ended."""

    def __init__(self, link: socket.socket, spell: Spell, root: "Process | None" = None) -> None:
        self._link, self._spell = link, spell
        self._root = root  # kept alive, since its end is the end of all its descendants
        link.settimeout(_PATIENCE)
        self.close: Callable[[], object] = weakref.finalize(self, link.close)

    @classmethod
    def start(cls, spell: Spell) -> "Process":
        """A new interpreter. A session of its own keeps it from the signals that are meant for ours."""
        ours, theirs = socket.socketpair()
        process = cls(ours, spell)
        with theirs:
            child = subprocess.Popen(
                [sys.executable, "-c", _MAIN, *map(str, sys.path)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        process.close = weakref.finalize(process, _end, child, os.getpid())  # and so ends its forks too
        process._reply()
        return process

    def fork(self) -> "Process":
        """A copy, with all that this one has built."""
        ours, theirs = socket.socketpair()
        process = Process(ours, self._spell, self._root or self)
        with theirs:
            send(self._link, ("fork", ()), theirs)
        process._reply()
        return process

    def call(self, method: str, *arguments: Any) -> Any:
        """Runs a method of its `Worker`."""
        send(self._link, (method, arguments))
        return self._reply()

    def _reply(self) -> Any:
        while True:
            (kind, value), _ = receive(self._link)
            if kind == "refusal":
                raise GrammarError(value)
            if kind != "spell":
                return value
            send(self._link, self._spell(value))


def unavailable(error: Exception) -> UnavailableError:
    return UnavailableError(f"could not start a process for the grammar ({error}); try again")


def send(link: socket.socket, message: Any, attached: socket.socket | None = None) -> None:
    """A short message goes in one piece, so those of several threads never mix."""
    body = marshal.dumps(message)
    data = len(body).to_bytes(_HEADER, "little") + body
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", [attached.fileno()]))] if attached else []
    quietly = getattr(socket, "MSG_NOSIGNAL", 0)
    if (sent := link.sendmsg([data], rights, quietly)) < len(data):
        link.sendall(data[sent:], quietly)


def receive(link: socket.socket) -> tuple[Any, list[int]]:
    """A message, and the descriptors attached to it."""
    header, attached, _, _ = socket.recv_fds(link, _HEADER, 1)
    size = int.from_bytes(header + _read(link, _HEADER - len(header)), "little")
    return marshal.loads(_read(link, size)), attached


def _read(link: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (part := link.recv(size - len(data))):
            raise ConnectionError("it has ended")
        data += part
    return data


def _end(child: "subprocess.Popen[bytes]", owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
