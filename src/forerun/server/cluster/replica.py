"""One copy of the model, behind the very application that `forerun serve` runs."""

import asyncio
import os
from collections.abc import AsyncIterator
from typing import Any

import ray
from ray import serve
from starlette.types import Message, Scope

from forerun.engine import Engine, open_engine
from forerun.host.entry import ModelEntry
from forerun.options import Options
from forerun.server.app import create_app
from forerun.server.cluster.settings import Settings
from forerun.server.guard import AccessGuard
from forerun.server.host import Host


class Replica:
    def __init__(self, settings: Settings, guard: AccessGuard) -> None:
        # Ray reserves CPUs without confining the process, which would otherwise take every core.
        context: Any = ray.get_runtime_context()
        cpus = int(context.get_assigned_resources().get("CPU", 0))
        engine = open_engine(
            settings.model, Options.from_keywords({"threads": max(cpus, 1)} | settings.options)
        )
        if settings.parallel and isinstance(engine, Engine):
            engine.limit_running(settings.parallel)
        name = settings.alias or _model_name(settings.model)
        self._host = Host.around(engine, ModelEntry(name, settings.model), settings.limits())
        self._app = create_app(self._host, guard)
        self._id = serve.get_replica_context().replica_id.unique_id
        self._exchanges: set[asyncio.Future[None]] = set()  # the loop holds a task only weakly

    async def check_health(self) -> None:
        """Ray replaces a replica whose engine has stopped."""
        if failure := self._host.failure:
            raise RuntimeError(failure.message)

    async def exposition(self) -> tuple[str, bytes]:
        return self._id, self._host.workload.metrics.exposition()

    async def exchange(self, scope: Scope, body: bytes) -> AsyncIterator[list[Message]]:
        """The reply's messages, as many at a time as are ready. Cancelling it is the client's hanging up."""
        unread: list[Message] = [{"type": "http.request", "body": body}]
        ready: list[Message] = []
        news, left = asyncio.Event(), asyncio.Event()

        async def receive() -> Message:
            if unread:
                return unread.pop()
            await left.wait()
            return {"type": "http.disconnect"}

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                label = (b"x-forerun-replica", self._id.encode())
                message = {**message, "headers": [*message["headers"], label]}
            ready.append(message)
            news.set()

        task = asyncio.ensure_future(self._app(scope, receive, send))
        self._exchanges.add(task)
        task.add_done_callback(self._exchanges.discard)
        task.add_done_callback(lambda _: news.set())
        try:
            while ready or not task.done():
                await news.wait()
                news.clear()
                batch, ready[:] = ready[:], []
                if batch:
                    yield batch
            task.result()
        finally:
            left.set()


def _model_name(model: str) -> str:
    """For clients, who need not know where a file lies."""
    path = os.path.expanduser(model)
    return os.path.basename(os.path.abspath(path)) if os.path.exists(path) else model
