"""The thread that runs an encoder's batches, on behalf of any number of callers."""

import threading
import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from forerun.engine.encoder_runner import BATCH_ROWS, BATCH_TEXTS, EncoderRunner
from forerun.engine.encoder_texts import EncoderText
from forerun.engine.results import Status
from forerun.engine.work_thread import WorkThread
from forerun.errors import ForerunError, UnavailableError
from forerun.plan.blocks import Floats


@dataclass(eq=False)
class _EncoderCall:
    texts: list[EncoderText]
    check: Callable[[], None]  # raises if the call has been cancelled
    results: Floats
    taken: int = 0  # texts that have been put in a batch
    error: BaseException | None = None
    done: threading.Event = field(default_factory=threading.Event)

    def fail(self, error: BaseException) -> None:
        self.error = error
        self.done.set()


class EncoderQueue(WorkThread):
    """Fills each batch with a text of each call in turn, so that a short call never waits for a long one."""

    def __init__(self, runner: EncoderRunner, width: int) -> None:
        self._runner: EncoderRunner | None = runner  # until it is stopped
        self._width = width
        self._calls: deque[_EncoderCall] = deque()  # that have texts left, the next in turn first
        self._running: list[_EncoderCall] = []
        super().__init__("encoder")

    def run(self, texts: list[EncoderText], check: Callable[[], None]) -> Floats:
        """Waits for a row for each text. `check` is called before each batch, and may raise to give up."""
        call = _EncoderCall(texts, check, np.empty((len(texts), self._width), np.float32))
        if not texts:
            return call.results
        try:
            self._submit(call)
            while not call.done.wait(1):  # on Windows, Ctrl-C does not end a wait
                pass
        finally:
            call.done.set()  # after Ctrl-C, this tells the thread to drop the rest
        if call.error:
            raise call.error
        return call.results

    def status(self) -> Status:
        """It counts calls."""
        with self._lock:
            waiting = sum(call not in self._running for call in self._calls)
            failure = str(self._failure) if self._failure else None
            return Status(running=len(self._running), waiting=waiting, slots=BATCH_TEXTS, failure=failure)

    def check_open(self) -> None:
        super().check_open()
        if self._failure:
            raise ForerunError(str(self._failure))

    def _after_stop(self) -> None:
        self._runner = None

    def _submit(self, call: _EncoderCall) -> None:
        with self._lock:
            self.check_open()
            self._wake()
            self._calls.append(call)

    def _run(self) -> None:
        while True:
            self._drop_cancelled()
            with self._lock:
                if not self._is_current():
                    return
                while self._failure and self._calls:
                    self._calls.pop().fail(ForerunError(str(self._failure)))
                batch = self._next_batch()
                self._running = list(dict.fromkeys(call for call, _ in batch))
                if not batch:
                    self._thread = None
                    return
            self._run_batch(batch)

    def _drop_cancelled(self) -> None:
        with self._lock:
            calls = list(self._calls)
        for call in calls:
            try:
                call.check()
            except BaseException as error:  # it is the caller's own function, and so the caller's error
                call.fail(error)

    def _next_batch(self) -> list[tuple[_EncoderCall, int]]:
        """Each text as its call and its number. A text that does not fit is first in the next batch."""
        batch: list[tuple[_EncoderCall, int]] = []
        rows = 0
        while self._calls and len(batch) < BATCH_TEXTS:
            call = self._calls.popleft()
            if call.done.is_set():
                continue
            rows += len(call.texts[call.taken].tokens)
            if batch and rows > BATCH_ROWS:
                self._calls.appendleft(call)
                break
            batch.append((call, call.taken))
            call.taken += 1
            if call.taken < len(call.texts):
                self._calls.append(call)
        return batch

    def _run_batch(self, batch: list[tuple[_EncoderCall, int]]) -> None:
        try:
            assert self._runner is not None
            rows = self._runner.run([call.texts[number] for call, number in batch])
        except BaseException as error:  # nothing outlives a batch, so later ones may still succeed
            traceback.clear_frames(error.__traceback__)  # whoever hears of it would hold the runner
            for call in self._running:
                failure = ForerunError(f"the encoder failed on {error!r}; try again")
                if isinstance(error, UnavailableError):  # such as a GPU that is out of memory
                    failure = UnavailableError(str(error))
                failure.__cause__ = error
                call.fail(failure)
            return
        for (call, number), row in zip(batch, rows, strict=True):
            call.results[number] = row
            if number == len(call.texts) - 1:
                call.done.set()
