"""The thread that steps the engine while there is work, on behalf of any number of callers."""

import threading
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from forerun.engine.results import Status
from forerun.engine.sequence import Sequence
from forerun.engine.step import EngineCore
from forerun.engine.work_thread import WorkThread
from forerun.errors import ForerunError


class Driver(WorkThread):
    """Steps the core. An idle model holds nothing but memory."""

    def __init__(self, core: EngineCore) -> None:
        self._core: EngineCore | None = core  # until it is closed
        self._arrivals: list[Sequence] = []
        self._stepping = threading.Lock()
        self._pausing = threading.Lock()  # locks are not fair: this one holds the next step back
        self._crashed = False
        self._unfinished: list[Sequence] = []  # when it was stopped; they still hold their pages
        super().__init__("engine")

    @property
    def core(self) -> EngineCore:
        if (core := self._core) is None:
            raise ForerunError(str(self._failure))
        return core

    def submit(self, sequences: Iterable[Sequence]) -> None:
        """Those submitted together reach the scheduler together."""
        self.check_open()
        with self._lock:
            self._check_caller()
            if self._failure:
                raise ForerunError(str(self._failure)) from self._failure.__cause__
            for sequence in sequences:
                if sequence.result is None or sequence.leader:
                    self._arrivals.append(sequence)
                else:
                    sequence.deliver(sequence.result)
            self._wake()

    def status(self) -> Status:
        """Takes no lock, so it answers during a step, and its counts may be a moment apart."""
        if (core := self._core) is None:
            return Status(failure=str(self._failure))
        scheduler, cache = core.scheduler, core.runner.cache
        pools = zip(cache.pools, cache.room().tolist(), strict=True)
        pool, room = min(pools, key=lambda x: x[1] / x[0].limit)  # the fullest makes requests wait
        used = max(pool.limit - room, 0)
        return Status(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(self._arrivals),
            slots=scheduler.most_running,
            drafting=core.speculator is not None,
            pages_used=used,
            pages_idle=max(pool.taken - used, 0),
            pages_limit=pool.limit,
            placement=core.runner.placement,
            failure=str(self._failure) if self._failure else core.runner.failure,
        )

    def check_open(self) -> None:
        super().check_open()
        if self._core is None:
            raise ForerunError(str(self._failure))

    @contextmanager
    def paused(self) -> Iterator[EngineCore]:
        """The core, between two steps."""
        with self._pausing, self._stepping:
            yield self.core

    def close(self, cause: ForerunError) -> None:
        """Stops, and lets go of the core, which jobs and streams can reach only through here."""
        self._check_caller()
        self.stop(cause)
        if self._failure and (crash := self._failure.__cause__):
            traceback.clear_frames(crash.__traceback__)  # whoever heard of it holds these frames
        self._failure, self._core = cause, None
        self._arrivals.clear()
        self._unfinished = []

    def _after_stop(self) -> None:
        """Waits for the disk cache."""
        if (core := self._core) and core.disk:
            with self._stepping:
                unfinished, self._unfinished = self._unfinished, []
                if not self._crashed:
                    core.save_all(unfinished)
                core.disk.close(flush=not self._crashed)

    def _check_caller(self) -> None:
        if self._is_current():
            raise ForerunError("a drafter cannot call the model that waits for it; load a second LLM")

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._is_current():
                    return
                scheduler = self.core.scheduler
                for sequence in self._arrivals:
                    scheduler.add(sequence)
                self._arrivals.clear()
                if self._failure or not self.core.busy:
                    self._thread = None
                    if self._failure:
                        for sequence in scheduler.running + scheduler.waiting:
                            sequence.close()
                            sequence.deliver(self._failure)
                        self._unfinished = scheduler.running
                        scheduler.running, scheduler.waiting = [], []
                    return
            with self._pausing:
                self._stepping.acquire()
            try:
                self.core.step()
            except BaseException as error:
                with self._lock:  # the cache may be half updated, so nothing more can be trusted to it
                    self._failure, self._crashed = _stopped_by(error), True
            finally:
                self._stepping.release()


def _stopped_by(error: BaseException) -> ForerunError:
    """A ForerunError names its own remedy."""
    cause = f": {error}" if isinstance(error, ForerunError) else f" on {error!r}; load the model again"
    failure = ForerunError(f"the engine stopped{cause}")
    failure.__cause__ = error
    return failure
