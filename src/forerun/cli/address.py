"""The flags that say where a server listens, for `serve` and for the commands that call it."""

import os
from typing import Annotated

import typer

HOST, PORT = "127.0.0.1", 8080
KEY_VARIABLES = ["FORERUN_API_KEY", "LLAMA_API_KEY"]

Host = Annotated[
    str,
    typer.Option(
        "--host",
        metavar="HOST",
        envvar=["FORERUN_HOST"],
        help="The server's address; 0.0.0.0 is all of them.",
    ),
]
Port = Annotated[
    int,
    typer.Option(
        metavar="N", min=0, max=65535, envvar=["FORERUN_PORT"], help="The port; 0 takes a free one."
    ),
]


def forget_service_link() -> None:
    """Kubernetes sets FORERUN_PORT to tcp://ADDRESS:PORT in each pod, if a service is named forerun."""
    if os.environ.get("FORERUN_PORT", "").startswith("tcp://"):
        del os.environ["FORERUN_PORT"]
