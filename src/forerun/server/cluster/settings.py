"""The `args` of a Serve config: the flags of `forerun serve`, under the same names."""

import os
from typing import Any

from pydantic import BaseModel, ConfigDict, PositiveInt

from forerun.load.picture_fetch import listed_hosts
from forerun.options import Options
from forerun.server.guard import AccessGuard
from forerun.server.limits import ServerLimits
from forerun.server.parsing import parse_body

_FULL = 8


class Settings(BaseModel):
    model_config = ConfigDict(extra="allow", frozen=True)  # the rest are options of `LLM`

    model: str
    alias: str | None = None
    api_key: str | list[str] = []
    allowed_host: str | list[str] = []
    cors_origin: str | list[str] = []
    picture_host: str | list[str] = []
    parallel: PositiveInt | None = None
    queue: PositiveInt = ServerLimits.queue
    spill_at: PositiveInt | None = None

    @classmethod
    def from_args(cls, args: dict[str, Any]) -> "Settings":
        # YAML reads a bare `off` as false.
        settings = parse_body(cls, args | {"draft": "off"} if args.get("draft") is False else args)
        Options.from_keywords(settings.options)
        settings.limits()
        return settings

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @property
    def full(self) -> int:
        """The requests at which a replica is passed over."""
        return min(self.spill_at or self.parallel or _FULL, self.queue)

    def limits(self) -> ServerLimits:
        return ServerLimits(queue=self.queue, picture_hosts=listed_hosts(_listed(self.picture_host)))

    def guard(self) -> AccessGuard:
        inherited = os.getenv("FORERUN_API_KEY") or os.getenv("LLAMA_API_KEY") or ""
        keys = _listed(self.api_key) or inherited.split()
        return AccessGuard.from_flags(
            "localhost", keys, _listed(self.allowed_host), _listed(self.cors_origin)
        )


def _listed(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value
