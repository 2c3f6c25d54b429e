"""Takes connections only while descriptors are left for the work that they ask for."""

import asyncio
import os
import socket
import sys
from collections.abc import Callable, Sized
from typing import Any

_RESERVE = 64  # descriptors, for helpers' pipes, a draft that loads late, and imports
_BURST = 64  # connections in one turn of the event loop
_PAUSE = 0.05  # seconds


def most_connections() -> int:
    if sys.platform == "win32":
        return 500  # its `select` watches 512 sockets at most
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit == resource.RLIM_INFINITY:
        return sys.maxsize
    free = limit - len(os.listdir("/dev/fd"))
    return max(free - _RESERVE, free // 2, 1)


class Acceptor:
    """With no room, a new connection waits in the listener's backlog until `evict` has closed an idle one.

    The event loop's own acceptor takes every descriptor, and then logs each connection that it cannot take.
    """

    def __init__(
        self,
        listener: socket.socket,
        protocol: Callable[[], asyncio.Protocol],
        connections: Sized,
        evict: Callable[[], bool],
    ) -> None:
        self._listener, self._protocol, self._connections, self._evict = (
            listener,
            protocol,
            connections,
            evict,
        )
        self._loop = asyncio.get_running_loop()
        self._most = most_connections()
        self._opening: set[asyncio.Task[Any]] = set()  # accepted, and not yet among the connections
        listener.setblocking(False)
        self._timer = self._loop.call_soon(self._resume)

    def close(self) -> None:
        self._timer.cancel()
        self._loop.remove_reader(self._listener.fileno())

    def _resume(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        """A connection is waiting."""
        room = self._most - len(self._connections) - len(self._opening)
        if room <= 0:
            self._make_room()
        for _ in range(min(room, _BURST)):
            try:
                connection, _ = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # something else has taken the descriptors
                self._make_room()
                return
            task = self._loop.create_task(self._open(connection))
            self._opening.add(task)
            task.add_done_callback(self._opening.remove)

    def _make_room(self) -> None:
        if not self._opening and not self._evict():
            self.close()
            self._timer = self._loop.call_later(_PAUSE, self._resume)

    async def _open(self, connection: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(self._protocol, connection)
        except OSError:  # the client has left already
            connection.close()
