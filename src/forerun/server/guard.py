"""Who may call: the key, and the checks that keep a web page from driving the server."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass

from starlette.datastructures import Headers

from forerun.errors import ForerunError
from forerun.server.errors import ApiError

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:/@\[\]\s]+))(?::[0-9]*)?")
_DEFAULT_PORT = re.compile(r"^(?:(http://.*):80|(https://.*):443)$")
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+")


@dataclass(frozen=True, kw_only=True)
class AccessGuard:
    keys: Sequence[str] = ()
    hosts: Sequence[str] = ()  # names besides localhost; * is any
    origins: Sequence[str] = ()  # besides the server's own; * is any

    @classmethod
    def from_flags(
        cls, bound: str, keys: Sequence[str], hosts: Sequence[str], origins: Sequence[str]
    ) -> "AccessGuard":
        """Spells each as a request will, and refuses what no request could match."""
        keys = [key.strip() for listed in keys for key in listed.split(",")]
        if not all(keys):
            raise ForerunError("--api-key is empty; give a key, or leave the flag out")
        for host in hosts:
            if not host_name(host) or ("*" in host and host != "*"):
                raise ForerunError(
                    f"--allowed-host takes a name, such as llm.example.com, or *, not {host!r}"
                )
        origins = [_DEFAULT_PORT.sub(r"\1\2", origin.lower().removesuffix("/")) for origin in origins]
        for origin in origins:
            if not _ORIGIN.fullmatch(origin):
                raise ForerunError(
                    f"--cors-origin takes an origin, such as http://localhost:3000, or *, not {origin!r}"
                )
        return cls(
            keys=keys, hosts=[name for host in (bound, *hosts) if (name := host_name(host))], origins=origins
        )

    def check(self, headers: Headers, public: bool) -> None:
        host, origin = headers.get("host"), headers.get("origin")
        if host is not None and not self._knows(host):
            message = (
                f"the host {host!r:.100} is not allowed; start the server with --allowed-host and its name"
            )
            raise ApiError(403, message, code="host_not_allowed")
        if origin is not None and not self._trusts(origin.lower(), (host or "").lower()):
            message = (
                f"pages from {origin!r:.100} are not allowed; start the server with --cors-origin and it"
            )
            raise ApiError(403, message, code="origin_not_allowed")
        if self.keys and not public and not self._has_key(headers):
            message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key`"
            raise ApiError(401, message, code="invalid_api_key")

    def _knows(self, host: str) -> bool:
        """Rebinding needs a name that someone else resolves, so an address is always safe."""
        name = host_name(host)
        if "*" in self.hosts or name == "localhost" or name in self.hosts:
            return True
        try:
            ipaddress.ip_address(name or "")
        except ValueError:
            return False
        return True

    def _trusts(self, origin: str, host: str) -> bool:
        return origin in (f"http://{host}", f"https://{host}", *self.origins) or "*" in self.origins

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = [headers.get("x-api-key", ""), bearer.strip() if scheme.lower() == "bearer" else ""]
        # Digests have one length, so the time tells nothing of the key's.
        given = [hashlib.sha256(text.encode("latin-1")).digest() for text in offered]
        known = [hashlib.sha256(key.encode()).digest() for key in self.keys]
        return sum(hmac.compare_digest(one, other) for one in given for other in known) > 0


def host_name(host: str) -> str | None:
    """Without its port, brackets or final dot."""
    found = _HOST.fullmatch(host.lower())
    return (found[1] or found[2].removesuffix(".")) if found else None
