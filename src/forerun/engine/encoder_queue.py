"""The thread that runs an encoder's batches, on behalf of any number of callers."""

import atexit
import os
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from forerun.engine.encoder_runner import BATCH_ROWS, BATCH_TEXTS, EncoderRunner
from forerun.engine.encoder_texts import EncoderText
from forerun.engine.results import Status
from forerun.errors import ForerunError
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


class EncoderQueue:
    """Fills each batch with a text of each call in turn, so that a short call never waits for a long one.

    Batches run on a thread of its own, so that Ctrl-C in one caller costs the others nothing. The thread ends
    when the work does.
    """

    def __init__(self, runner: EncoderRunner, width: int) -> None:
        self._runner: EncoderRunner | None = runner  # until it is closed
        self._width = width
        self._lock = threading.Lock()  # guards the fields below
        self._calls: deque[_EncoderCall] = deque()  # that have texts left, the next in turn first
        self._running: list[_EncoderCall] = []
        self._thread: threading.Thread | None = None
        self._failure: str | None = None
        self._process = os.getpid()
        _QUEUES.add(self)

    def run(self, texts: list[EncoderText], check: Callable[[], None]) -> Floats:
        """Waits for a row for each text. `check` is called before each batch, and may raise to give up."""
        call = _EncoderCall(texts, check, np.empty((len(texts), self._width), np.float32))
        if not texts:
            return call.results
        try:
            self._submit(call)
            call.done.wait()
        finally:
            call.done.set()  # after Ctrl-C, this tells the thread to drop the rest
        if call.error:
            raise call.error
        return call.results

    def status(self) -> Status:
        """It counts calls."""
        with self._lock:
            waiting = sum(call not in self._running for call in self._calls)
            return Status(
                running=len(self._running), waiting=waiting, slots=BATCH_TEXTS, failure=self._failure
            )

    def check_open(self) -> None:
        if os.getpid() != self._process:
            raise ForerunError(
                "this process was forked after the model was loaded; make a new LLM in the child"
            )
        if self._failure:
            raise ForerunError(self._failure)

    def close(self, cause: str) -> None:
        """Fails every call, now and later, waits for the batch in progress, and lets go of the runner."""
        if os.getpid() == self._process:
            with self._lock:
                self._failure, thread = cause, self._thread
            if thread and thread is not threading.current_thread():
                thread.join()
            self._runner = None

    def _submit(self, call: _EncoderCall) -> None:
        with self._lock:
            self.check_open()
            if self._thread is None:
                thread = threading.Thread(target=self._work, name="forerun-encoder", daemon=True)
                try:
                    thread.start()
                except RuntimeError as error:
                    raise ForerunError(
                        f"could not start the encoder's thread ({error}); try again"
                    ) from error
                self._thread = thread
            self._calls.append(call)

    def _work(self) -> None:
        while True:
            self._drop_cancelled()
            with self._lock:
                if self._thread is not threading.current_thread():
                    return  # Ctrl-C cut `_submit` short as this thread started
                while self._failure and self._calls:
                    self._calls.pop().fail(ForerunError(self._failure))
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
                failure.__cause__ = error
                call.fail(failure)
            return
        for (call, number), row in zip(batch, rows, strict=True):
            call.results[number] = row
            if number == len(call.texts) - 1:
                call.done.set()


_QUEUES: "weakref.WeakSet[EncoderQueue]" = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """A thread must not be inside the kernels while the interpreter frees their memory."""
    for queue in list(_QUEUES):
        queue.close("the process is exiting")
