"""The socket, and uvicorn on it until a signal drains it."""

import asyncio
import errno
import gc
import ipaddress
import logging
import os
import socket
import sys
from contextlib import suppress
from functools import partial
from time import monotonic
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from forerun.errors import ForerunError
from forerun.server.acceptor import Acceptor
from forerun.server.host import Host
from forerun.server.log import UnreadLogFilter

_log = logging.getLogger("forerun.server")
_STDERR = 2
_LAST_WORDS = 2  # seconds for the answers that a drain has cut short to say so
_KEEP_ALIVE = 75  # seconds; longer than clients keep a connection, or they would reuse one as it closes
_IDLE = 1  # seconds without a request, after which a connection gives way to one that is waiting
_FULL = (
    b"HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\nretry-after: 1\r\ncontent-length: 0\r\n\r\n"
)


def listen(host: str, port: int) -> socket.socket:
    """Connections wait on it until the server runs."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise ForerunError(f"port {port} is in use on {host}; free it, or give another --port") from error
        cause = getattr(error, "strerror", None) or error
        raise ForerunError(
            f"cannot listen on {host!r}, port {port} ({cause}); check --host and --port"
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    """The first signal lets answers end, for up to `drain` seconds. A second fails them at once."""

    def __init__(self, app: ASGIApp, host: Host, drain: float) -> None:
        config = uvicorn.Config(
            app,
            # The usual loop of Windows cannot watch a listener without accepting from it.
            loop="asyncio:SelectorEventLoop" if sys.platform == "win32" else "auto",
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="critical",  # it would report each client that left, and quote malformed requests
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE,
        )
        super().__init__(config)
        self._host, self._workload, self._drain = host, host.workload, drain
        self._listeners: list[socket.socket] = []
        self._hurried = False
        self._acceptors: list[Acceptor] = []
        self._stalls: dict[tuple[Any, Any, int], float] = {}  # since when each has been as it is

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        """Answers while the host loads its first models, and raises what kept it from loading them."""
        # Each load and unload collects garbage. That pauses every stream, mostly to walk the libraries.
        gc.freeze()
        started, unread = self._host.start(), UnreadLogFilter(_STDERR)
        logs = (_log, logging.getLogger("forerun"))
        for log in logs:
            log.addFilter(unread)
        try:
            super().run(sockets)
        finally:
            self._host.models.close()
            gc.unfreeze()
            for log in logs:
                log.removeFilter(unread)
        started.result()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        state = self.server_state
        kind: Any = self.config.http_protocol_class
        protocol = partial(kind, config=self.config, server_state=state, app_state=self.lifespan.state)
        for listener in sockets or ():
            self._acceptors.append(Acceptor(listener, protocol, state.connections, self._evict_idle))
            self._listeners.append(listener)
        loop = asyncio.get_running_loop()

        def started(_: object) -> None:
            with suppress(RuntimeError):  # the event loop has ended first
                loop.call_soon_threadsafe(self._announce)

        self._host.start().add_done_callback(started)

    def _announce(self) -> None:
        """Only now, so that whoever waits for this line may send a request or a signal at once."""
        started = self._host.start()
        if started.exception():
            self.should_exit = True
            return
        for listener in self._listeners:
            _log.info("serving %s at %s", started.result(), url_of(listener))

    async def on_tick(self, counter: int) -> bool:
        self._drop_stalled()
        return await super().on_tick(counter)

    def _drop_stalled(self) -> None:
        """uvicorn waits for ever on a client that does not read, or that never ends its headers."""
        now, earlier, self._stalls = monotonic(), self._stalls, {}
        for connection in list(self.server_state.connections):
            cycle, unsent = getattr(connection, "cycle", None), connection.transport.get_write_buffer_size()
            if unsent or cycle is None or cycle.response_complete:
                state = (connection, cycle, unsent)
                since = self._stalls[state] = earlier.get(state, now)
                if now - since > self._workload.limits.patience + (
                    _KEEP_ALIVE if cycle and not unsent else 0
                ):
                    connection.transport.abort()

    def _evict_idle(self) -> bool:
        """Closes the connection that has been idle longest. A request on its way there meets a 503."""
        for (connection, cycle, unsent), since in sorted(self._stalls.items(), key=lambda item: item[1]):
            if monotonic() - since < _IDLE:
                break
            if not unsent and connection.cycle is cycle and not connection.transport.is_closing():
                connection.transport.write(_FULL)
                connection.transport.abort()
                return True
        return False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if not self._host.start().done():  # a load or a download cannot be interrupted, and nothing is lost
            os._exit(128 + sig)
        self._hurried, self.should_exit = self.should_exit, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for acceptor in self._acceptors:
            acceptor.close()
        if self._workload.load and not self._host.start().exception():
            _log.info("finishing the answers in progress; a second signal cuts them short")
        deadline = asyncio.ensure_future(self._cut_short())
        await super().shutdown(sockets)
        deadline.cancel()

    async def _cut_short(self) -> None:
        clock = asyncio.get_running_loop().time
        end = clock() + self._drain
        while clock() < end and not self._hurried:
            await asyncio.sleep(0.05)
        self._workload.close()
        await asyncio.sleep(_LAST_WORDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
