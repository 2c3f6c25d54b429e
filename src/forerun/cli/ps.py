"""`forerun ps`: the models that a running server has loaded."""

import json
import re
from datetime import datetime, timezone
from typing import Annotated, Any

import typer

from forerun.cli import address
from forerun.cli.flags import Json
from forerun.cli.terminal import note, write_columns, write_json
from forerun.errors import ForerunError
from forerun.options import format_size

_KEY = typer.Option(metavar="KEY", envvar=address.KEY_VARIABLES, help="The server's key.")
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # for a server that listens on every address
_TIMEOUT = 10  # seconds
_UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1))
_FOR_EVER = 10**9  # seconds


def ps(
    *,
    host: address.Host = address.HOST,
    port: address.Port = address.PORT,
    api_key: Annotated[str | None, _KEY] = None,
    as_json: Json = False,
) -> None:
    """List the models that a running server has loaded."""
    host = _LOOPBACK.get(host, host)
    where = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    body = _asked(host, port, where, re.split(r"[,\s]", (api_key or "").strip())[0])
    try:
        reply = json.loads(body)
        rows = [_row(model) for model in reply["models"]]
    except (ValueError, TypeError, KeyError) as error:
        raise ForerunError(f"what answers at {where} is not forerun; give the server's --port") from error
    if as_json:
        write_json(reply)
    elif rows:
        write_columns([("NAME", "SIZE", "DEVICE", "CONTEXT", "UNLOADS"), *rows])
    else:
        note(f"the server at {where} has no model loaded")


def _asked(host: str, port: int, where: str, key: str) -> bytes:
    """Directly, since a proxy of the environment would be asked for its own loopback."""
    from contextlib import closing
    from http.client import HTTPConnection, HTTPException

    try:
        with closing(HTTPConnection(host, port, timeout=_TIMEOUT)) as connection:
            connection.request(
                "GET", "/api/ps", headers={"Authorization": f"Bearer {key}".encode()} if key else {}
            )
            reply = connection.getresponse()
            body = reply.read()
    except ConnectionRefusedError as error:
        raise ForerunError(f"no server runs at {where}; start `forerun serve`, or give its --port") from error
    except (OSError, HTTPException, ValueError) as error:
        raise ForerunError(f"the server at {where} did not answer: {error}") from error
    if reply.status == 401:
        raise ForerunError(f"the server at {where} wants its key; give --api-key or set FORERUN_API_KEY")
    if reply.status not in (200, 404):
        raise ForerunError(
            f"the server at {where} answered {reply.status}: {body.decode(errors='replace'):.200}"
        )
    return body


def _row(model: dict[str, Any]) -> tuple[str, ...]:
    share = round(100 * model["size_vram"] / max(model["size"], 1))
    device = {0: "CPU", 100: "GPU"}.get(share, f"{100 - share}%/{share}% CPU/GPU")
    return (
        model["name"],
        format_size(model["size"]),
        device,
        str(model["context_length"]),
        _until(model["expires_at"]),
    )


def _until(stamp: str) -> str:
    expires = datetime.fromisoformat(
        re.sub(r"\.\d+", "", stamp).replace("Z", "+00:00")
    )  # as Python 3.10 needs
    left = (expires - datetime.now(timezone.utc)).total_seconds()
    if left > _FOR_EVER:
        return "never"
    return next((f"in {round(left / size)} {unit}" for unit, size in _UNITS if left >= 2 * size), "now")
