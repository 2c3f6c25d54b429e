"""The loaded models: each is loaded when a request asks for it, and unloaded when idle or in the way."""

import gc
import logging
import math
import threading
import time
import traceback
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

from forerun.chat import ChatFormat
from forerun.engine import Encoder, Engine
from forerun.engine.results import Status
from forerun.errors import ForerunError, UnavailableError
from forerun.host.entry import ModelEntry
from forerun.runtime.memory import give_back_freed

KEEP_ALIVE = 300.0  # seconds

_log = logging.getLogger("forerun")
_LONGEST_SLEEP = 3600.0  # seconds; a lock refuses to wait for years


class OpenModel(NamedTuple):
    """A model that is ready for requests."""

    model: Engine | Encoder
    format: ChatFormat | None  # if it has a chat template
    size: int  # of the server's room
    on_gpu: int  # bytes
    held: int = 0  # bytes in all, if they differ from `size`


class ModelLoader(Protocol):
    """Its methods are slow, and are called one at a time."""

    room: int  # bytes for all models together

    def measure(self, entry: ModelEntry) -> int:
        """The bytes that the model will be given. It raises if they are more than `room`."""

    def load(self, entry: ModelEntry, size: int) -> OpenModel: ...

    def close(self, opened: OpenModel) -> None: ...


@dataclass(frozen=True)
class LoadedModel:
    """A line of `forerun ps`."""

    entry: ModelEntry
    size: int
    context: int
    on_gpu: int  # bytes of `size`
    expires: float  # seconds since the epoch, or infinity


class Lease:
    """One request's hold on a model, from its asking until `LoadedModels.release`."""

    def __init__(self, entry: ModelEntry, keep_alive: float, evicts: bool) -> None:
        self.entry, self.keep_alive, self.evicts = entry, keep_alive, evicts
        self.key = engine_key(entry)
        self.granted: Future[OpenModel] = Future()
        self.granted.set_running_or_notify_cancel()  # so that only `release` withdraws it


class NoRoomError(ForerunError):
    """A model that was to be loaded only if no other had to go."""


@dataclass(eq=False)
class _Resident:
    entry: ModelEntry  # as the latest request named it
    opened: OpenModel
    keep_alive: float
    leases: set[Lease] = field(default_factory=set)
    used: float = field(default_factory=time.monotonic)
    leaving: bool = False  # a waiting request needs its memory, so it takes no new ones

    def idle_left(self) -> float:
        """Seconds until it is unloaded, if no request comes."""
        return self.keep_alive - (0 if self.leases else time.monotonic() - self.used)


class LoadedModels:
    """Any thread may call it. One thread of its own measures, loads and closes, a model at a time.

    Requests for models that are not loaded are served in order. The first chooses the models that must
    make room, and those take no new requests, so it waits only for answers that are already under way.
    """

    def __init__(self, loader: ModelLoader, replace_dead: bool = True) -> None:
        self._loader, self._replace_dead = loader, replace_dead
        self._changed = threading.Condition()  # guards all below
        self._residents: dict[Hashable, _Resident] = {}
        self._waiting: list[Lease] = []
        self._sizes: dict[Hashable, int] = {}
        self._thread: threading.Thread | None = None
        self._closed = False

    def acquire(self, entry: ModelEntry, keep_alive: float | None = None, evicts: bool = True) -> Lease:
        """Returns at once. Without `evicts`, the lease fails with `NoRoomError` and does not wait."""
        stated = next(x for x in (keep_alive, entry.keep_alive, KEEP_ALIVE) if x is not None)
        lease = Lease(entry, stated, evicts)
        with self._changed:
            if self._closed:
                raise UnavailableError("the server is shutting down; send the request again later")
            resident = self._residents.get(lease.key)
            if resident and not resident.leaving and not self._dead(resident):
                self._grant(lease, resident)
                return lease
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="forerun-models", daemon=True)
                thread.start()
                self._thread = thread
            self._waiting.append(lease)
            self._changed.notify()
        return lease

    def release(self, lease: Lease) -> None:
        """Ends the hold, or the wait."""
        with self._changed:
            if lease in self._waiting:
                self._waiting.remove(lease)
            elif (resident := self._residents.get(lease.key)) and lease in resident.leases:
                resident.leases.remove(lease)
                resident.used = time.monotonic()
            self._changed.notify()

    def unload(self, entry: ModelEntry) -> None:
        """As soon as its requests have ended."""
        with self._changed:
            if resident := self._residents.get(engine_key(entry)):
                resident.keep_alive = 0
                self._changed.notify()

    def listed(self) -> list[LoadedModel]:
        """The most recently used comes first. One that is about to be closed is left out."""
        with self._changed:
            kept = [x for x in self._residents.values() if x.leases or x.idle_left() > 0]
            return [
                LoadedModel(
                    x.entry,
                    x.opened.held or x.opened.size,
                    x.opened.model.context,
                    x.opened.on_gpu,
                    time.time() + x.idle_left(),
                )
                for x in sorted(kept, key=lambda x: -x.used)
            ]

    def context_of(self, entry: ModelEntry) -> int | None:
        """None unless it is loaded."""
        with self._changed:
            resident = self._residents.get(engine_key(entry))
            return resident.opened.model.context if resident else None

    def statuses(self) -> list[Status]:
        with self._changed:
            return [x.opened.model.status() for x in self._residents.values()]

    def close(self) -> None:
        """Closes every model, and waits for a load that is under way."""
        with self._changed:
            self._closed = True
            residents, self._residents = self._residents, {}
            self._fail(self._waiting, UnavailableError("the server is shutting down; try again later"))
            self._changed.notify()
        for resident in residents.values():
            self._close(resident)
        if self._thread:
            self._thread.join()

    def _run(self) -> None:
        while work := self._wait_for_work():
            work()
            del work  # it may hold the last reference to a model
            gc.collect()
            give_back_freed()

    def _wait_for_work(self) -> Callable[[], None] | None:
        with self._changed:
            while not self._closed:
                if work := self._expiry() or self._admission():
                    return work
                idle = [x.idle_left() for x in self._residents.values() if not x.leases]
                self._changed.wait(min([*idle, _LONGEST_SLEEP]))
        return None

    def _expiry(self) -> Callable[[], None] | None:
        for resident in self._residents.values():
            if not resident.leases and (resident.idle_left() <= 0 or self._dead(resident)):
                return self._removal(resident)
        return None

    def _admission(self) -> Callable[[], None] | None:
        """Grants what can be granted, and gives the next thing to do for those who still wait."""
        free = self._loader.room - sum(x.opened.size for x in self._residents.values())
        leaving: list[_Resident] = []
        spare = free  # what may be taken now without delaying the first who waits for room
        work: Callable[[], None] | None = None
        for lease in list(self._waiting):
            resident, size = self._residents.get(lease.key), self._sizes.get(lease.key)
            if resident:
                if resident not in leaving and not self._dead(resident):
                    self._waiting.remove(lease)
                    self._grant(lease, resident)
            elif work:
                continue
            elif size is None:
                work = partial(self._measure, lease)
            elif size <= spare:
                work = partial(self._load, lease, size)
            elif not lease.evicts:
                self._fail([lease], NoRoomError(f"{lease.entry.name} does not fit beside the loaded models"))
            elif not leaving:
                leaving = self._in_the_way(size - free)
                spare = min(free, free + sum(x.opened.size for x in leaving) - size)
                if not any(x.leases for x in leaving):
                    work = self._removal(leaving[0])
        if leaving or not work:
            for resident in self._residents.values():
                resident.leaving = resident in leaving
        return work

    def _in_the_way(self, lacking: int) -> list[_Resident]:
        """The idle go first, and then those that were chosen before, so that the choice settles."""
        chosen = sorted(
            self._residents.values(),
            key=lambda x: (bool(x.leases), not x.leaving, x.keep_alive == math.inf, x.used),
        )
        for resident in reversed(list(chosen)):
            if sum(x.opened.size for x in chosen) - resident.opened.size >= lacking:
                chosen.remove(resident)
        return chosen

    def _measure(self, lease: Lease) -> None:
        try:
            size = self._loader.measure(lease.entry)
        except BaseException as error:
            self._report(lease, error)
        else:
            with self._changed:
                self._sizes[lease.key] = size

    def _load(self, lease: Lease, size: int) -> None:
        try:
            resident = _Resident(lease.entry, self._loader.load(lease.entry, size), lease.keep_alive)
        except BaseException as error:
            self._report(lease, error)
            return
        with self._changed:
            if not self._closed:
                self._residents[lease.key] = resident
                for waiting in [x for x in self._waiting if x.key == lease.key]:
                    self._waiting.remove(waiting)
                    self._grant(waiting, resident)
                return
        self._close(resident)

    def _close(self, resident: _Resident) -> None:
        try:
            self._loader.close(resident.opened)
        except Exception as error:  # the other models must go on
            _log.error("closing %s failed with %a", resident.entry.name, error)
        if not self._closed:
            _log.info("unloaded %s", resident.entry.name)

    def _removal(self, resident: _Resident) -> Callable[[], None]:
        del self._residents[engine_key(resident.entry)]
        return partial(self._close, resident)

    def _grant(self, lease: Lease, resident: _Resident) -> None:
        resident.leases.add(lease)
        resident.entry, resident.keep_alive, resident.used = lease.entry, lease.keep_alive, time.monotonic()
        lease.granted.set_result(resident.opened)

    def _report(self, lease: Lease, error: BaseException) -> None:
        """To all who wait for that model. The next request starts afresh."""
        traceback.clear_frames(error.__traceback__)  # they hold whatever had been loaded
        if not isinstance(error, Exception):  # a library's panic
            error = RuntimeError(repr(error))
        if lease.evicts:
            _log.warning("could not load %s: %s", lease.entry.name, error)
        with self._changed:
            self._sizes.pop(lease.key, None)
            self._fail([x for x in self._waiting if x.key == lease.key], error)

    def _fail(self, leases: list[Lease], error: Exception) -> None:
        for lease in list(leases):
            self._waiting.remove(lease)
            lease.granted.set_exception(error)

    def _dead(self, resident: _Resident) -> bool:
        return self._replace_dead and resident.opened.model.status().failure is not None


def engine_key(entry: ModelEntry) -> Hashable:
    """Names that differ only in their system prompts or sampling share one engine."""
    # A digest covers those too. Ollama's files are named by their contents.
    version = None if entry.origin == "ollama" else (entry.size, entry.modified)
    return entry.source, version, repr(sorted(entry.settings.items())), entry.as_generator
