"""The models that a server offers, and the way from a request's name to a `Service`."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any

from forerun.engine import Encoder, Engine
from forerun.errors import ForerunError, UnavailableError
from forerun.host.catalog import Catalog
from forerun.host.entry import ModelEntry, parse_keep_alive
from forerun.host.loaded import Lease, LoadedModel, LoadedModels, ModelLoader, NoRoomError
from forerun.host.loader import BudgetLoader, ReadyLoader
from forerun.options import Options
from forerun.server.errors import ApiError
from forerun.server.limits import ServerLimits
from forerun.server.log import RequestRecord
from forerun.server.service import NeedsGeneratorError, Service
from forerun.server.workload import Workload


class Host:
    """`given` are loaded at the start. If that is one model, it stays loaded and answers to any name.

    Any thread may call it. What consults the catalog reads the disk, and is not for the event loop.
    """

    def __init__(
        self,
        catalog: Catalog,
        options: Options | None = None,
        *,
        given: Sequence[ModelEntry] = (),
        parallel: int | None = None,
        limits: ServerLimits | None = None,
        loader: ModelLoader | None = None,
    ) -> None:
        self.catalog, self._given = catalog, given
        self.only = given[0] if len(given) == 1 else None
        self.created = int(time.time())
        loader = loader or BudgetLoader(options or Options(), parallel, alone=self.only is not None)
        # The only model's dead engine shows in /health instead, so that the server gets restarted.
        self.models = LoadedModels(loader, replace_dead=self.only is None)
        self.workload = Workload(self.models.statuses, limits)
        self._started: Future[str] = Future()

    @classmethod
    def around(cls, model: Engine | Encoder, entry: ModelEntry, limits: ServerLimits | None = None) -> "Host":
        """For one model that is loaded already. Closing it stays the caller's affair."""
        host = cls(Catalog.of([entry]), given=[entry], limits=limits, loader=ReadyLoader(model))
        host.start().result()
        return host

    @property
    def limits(self) -> ServerLimits:
        return self.workload.limits

    @property
    def failure(self) -> ApiError | None:
        """Why the server is not healthy."""
        if self.workload.closed:
            return self.workload.closed
        if not self._started.done() or self._started.exception():
            return ApiError(503, "the server is loading its models; try again shortly", code="loading")
        cause = next((x.failure for x in self.models.statuses() if x.failure), None) if self.only else None
        return ApiError(503, cause) if cause else None

    def start(self) -> "Future[str]":
        """Loads the given models, as far as they fit together. The result says what is being served."""
        if not self._started.running() and not self._started.done():
            self._started.set_running_or_notify_cancel()
            threading.Thread(target=self._start, name="forerun-start", daemon=True).start()
        return self._started

    def entries(self) -> list[ModelEntry]:
        return [self.only] if self.only else self.catalog.entries()

    def find(self, name: Any) -> ModelEntry:
        """With no name, the first model that was given, or else the only one that there is."""
        if self.only:
            return self.only
        if name not in (None, ""):
            if not isinstance(name, str):
                raise ApiError(400, "model should be a string", "model", "invalid_value")
            return self.catalog.get(name)
        if self._given:
            return self._given[0]
        if len(entries := self.entries()) == 1:
            return entries[0]
        message = "model is required, in the body or as ?model=NAME; /v1/models lists the names"
        raise ApiError(400, message, "model", "missing_required_parameter")

    def acquire(self, name: Any, keep_alive: Any = None) -> Lease:
        """`models.release` ends it."""
        if self.only:
            return self.models.acquire(self.only, math.inf)
        return self.models.acquire(
            self.find(name), None if keep_alive is None else parse_keep_alive(keep_alive)
        )

    def service(self, lease: Lease | None = None, record: RequestRecord | None = None) -> Service:
        """Waits for the lease. The only model needs none."""
        if lease is None:
            assert self.only
            lease = self.acquire(None)
            lease.granted.exception()
            self.models.release(lease)
        try:
            opened = lease.granted.result()
        except ForerunError as error:
            # Clients need not know where a file lies.
            cause = str(error).replace(lease.entry.source, lease.entry.name)
            status = 503 if self.only or isinstance(error, UnavailableError) else 400
            raise ApiError(status, cause, "model", "model_not_loaded") from None
        return Service(opened, lease.entry, self.workload, record or RequestRecord())

    def loaded(self) -> list[LoadedModel]:
        return self.models.listed()

    def unload(self, name: Any) -> None:
        """As soon as its requests have ended. The only model stays."""
        if not self.only:
            self.models.unload(self.find(name))

    def remove(self, name: str) -> None:
        entry = self.catalog.find(name)  # an unfinished download has none
        self.catalog.remove(name)
        if entry:
            self.models.unload(entry)

    def _start(self) -> None:
        try:
            for entry in self._given:
                lease = self.models.acquire(entry, math.inf if self.only else None, evicts=False)
                with suppress(NoRoomError):
                    lease.granted.result()
                self.models.release(lease)
            count = len(self.entries())
        except Exception as error:
            self._started.set_exception(error)
        else:
            self._started.set_result(self.only.name if self.only else f"{count} model{'s' * (count != 1)}")


class ModelHold:
    """One request's hold on a model. A worker thread takes it, and the event loop waits and lets go."""

    def __init__(self, host: Host, record: RequestRecord) -> None:
        self._host, self._record = host, record
        self._lease: Lease | None = None
        self._lock, self._closed = threading.Lock(), False
        self._failure: asyncio.Future[ApiError] = asyncio.get_running_loop().create_future()

    def use(self, name: Any, keep_alive: Any, then: Callable[[Service], Any]) -> Any:
        """What `then` makes of the model, or None until that is loaded."""
        host = self._host
        lease = self._lease or self._keep(host.acquire(name, keep_alive))
        try:
            return then(host.service(lease, self._record)) if lease.granted.done() else None
        except NeedsGeneratorError:
            if not host.only:  # among many, its two forms could push each other out on every request
                raise
        host.models.release(lease)
        self._keep(host.models.acquire(replace(lease.entry, as_generator=True), math.inf))
        return None

    async def wait(self) -> None:
        assert self._lease
        started, loop, settled = time.perf_counter(), asyncio.get_running_loop(), asyncio.Event()

        def rouse(_: object) -> None:
            with suppress(RuntimeError):  # a load may outlive the event loop
                loop.call_soon_threadsafe(settled.set)

        self._lease.granted.add_done_callback(rouse)
        self._failure.add_done_callback(rouse)
        try:
            with self._host.workload.watching(self):
                await settled.wait()
        finally:
            self._record.waited = time.perf_counter() - started
        if self._failure.done():
            raise self._failure.result()

    def fail(self, error: ApiError) -> None:
        if not self._failure.done():
            self._failure.set_result(error)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._lease:
                self._host.models.release(self._lease)
                self._lease = None

    def _keep(self, lease: Lease) -> Lease:
        self._record.model = lease.entry.name
        with self._lock:
            self._lease = lease
            if self._closed:  # the client has left meanwhile
                self._host.models.release(lease)
        return lease
