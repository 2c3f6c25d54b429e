"""Fetches pictures from the hosts that a server's operator has listed, and from no other."""

import http.client
import re
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from urllib.parse import quote, urljoin, urlsplit

from forerun.errors import ForerunError, UnavailableError
from forerun.load.picture import MOST_BYTES, check_bytes
from forerun.load.text import one_line

SECONDS = 10.0  # for all the pictures of a request
MOST_FETCHED = 64 << 20  # bytes, likewise
_MOST_REDIRECTS = 5
_PORTS = {"http": 80, "https": 443}
_HOST = re.compile(r"([a-z0-9_][a-z0-9_.-]*|\[[0-9a-f:.]+\])(?::([0-9]{1,5}))?")
_HEADERS = {"User-Agent": "forerun", "Accept": "image/png, image/jpeg, image/webp, image/gif"}


def listed_hosts(given: Sequence[str]) -> tuple[str, ...]:
    """Each is NAME:PORT, or a NAME, which stands for its ports 80 and 443."""
    hosts = tuple(host.strip().lower() for listed in given for host in listed.split(","))
    for host in hosts:
        if not _HOST.fullmatch(host):
            raise ForerunError(
                f"--picture-host takes a name, such as cdn.example.com or localhost:9000, not {host!r:.80}"
            )
    return hosts


class PictureFetcher:
    """One request's downloads, which share the limits. It uses no proxy, and sends no credentials."""

    def __init__(self, hosts: Sequence[str]) -> None:
        self._hosts = hosts
        self._deadline, self._room = time.monotonic() + SECONDS, MOST_FETCHED

    def fetch(self, url: str, name: str) -> bytes:
        verb = "is at"
        for _ in range(_MOST_REDIRECTS + 1):
            try:
                with self._response(url, f"{name} {verb}") as response:
                    location = response.getheader("Location")
                    if response.status not in (301, 302, 303, 307, 308) or not location:
                        return self._body(response, name)
                url, verb = urljoin(url, location), "redirects to"
            except (OSError, ValueError, http.client.HTTPException) as error:
                if time.monotonic() >= self._deadline:
                    raise UnavailableError(f"{name} did not arrive within {SECONDS:g} seconds") from error
                kind = UnavailableError if isinstance(error, ConnectionError) else ForerunError
                raise kind(f"{name} could not be fetched: {one_line(error)}") from error
        raise ForerunError(f"{name} redirects more than {_MOST_REDIRECTS} times")

    @contextmanager
    def _response(self, url: str, subject: str) -> Iterator[http.client.HTTPResponse]:
        parts = urlsplit(url)
        if parts.scheme not in _PORTS or not (place := _HOST.fullmatch(parts.netloc.lower())):
            raise ForerunError(f"{subject} a URL that is not of the form http(s)://HOST/PATH")
        host, port = place[1], int(place[2] or _PORTS[parts.scheme])
        if f"{host}:{port}" not in self._hosts and not (host in self._hosts and port in _PORTS.values()):
            raise ForerunError(
                f"{subject} {place[0]:.100}, which --picture-host does not list; "
                "send the picture itself, in base64"
            )
        # The checked name is the one that is connected to: nothing parses the URL a second time.
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        target = quote((parts.path or "/") + f"?{parts.query}" * bool(parts.query), "%/:?=&;,@!$'()*+[]")
        with closing(kind(host.strip("[]"), port, timeout=self._time_left())) as connection:
            connection.connect()
            with _cut_after(self._time_left(), connection.sock):
                connection.request("GET", target, headers=_HEADERS)
                with connection.getresponse() as response:
                    yield response

    def _body(self, response: http.client.HTTPResponse, name: str) -> bytes:
        if response.status != 200:
            kind = UnavailableError if response.status in (429, 502, 503, 504) else ForerunError
            raise kind(f"{name} could not be fetched: its host answered {response.status}")
        self._check(response.length or 0, name)
        data = response.read(min(MOST_BYTES, self._room) + 1)
        self._time_left()  # a cut connection reads as the body's end
        self._check(len(data), name)
        self._room -= len(data)
        return data

    def _check(self, count: int, name: str) -> None:
        check_bytes(count, name)
        if count > self._room:
            raise ForerunError(f"with {name}, the downloads pass the limit of {MOST_FETCHED >> 20} MiB")

    def _time_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return left


@contextmanager
def _cut_after(seconds: float, connection: socket.socket) -> Iterator[None]:
    """A socket's timeout starts anew with each byte, so a host could drip a reply for hours."""

    def cut() -> None:
        with suppress(OSError):
            socket.socket.shutdown(connection, socket.SHUT_RDWR)  # below TLS, which another thread is in

    timer = threading.Timer(seconds, cut)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
