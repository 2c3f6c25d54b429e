"""One process a device. Rank 0 is the engine's backend, and rank 1 follows its commands."""

import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ForerunError
from forerun.mesh.backend import Device, Emulation, Mesh, Timeline, may_skip, with_hits
from forerun.mesh.messages import batch_as_message, batch_from, pack, unpack
from forerun.mesh.rewrite import HITS, Speculation, on_two_devices
from forerun.mesh.transport import TorchLink
from forerun.plan.batch import Backend, Batch, Capacity, Outputs
from forerun.plan.mesh_ops import Handshake
from forerun.plan.ops import HIDDEN, Plan

T = TypeVar("T")
_Arrays = list[NDArray[Any]]
_BEATS = 4  # in one timeout


class _Rank(Emulation):
    """A step that cannot skip runs on each rank by itself: their bits are the same, so nothing travels."""

    def __init__(
        self, plain: Backend, plan: Plan, capacity: Capacity, how: Speculation, link: TorchLink
    ) -> None:
        super().__init__(plain, plan, capacity, how)
        self._split, self._link = on_two_devices(plan, how), link
        self.device = cast(Device, plain.companion(self._split, capacity, own_cache=False))
        self.device.mesh.connect(link, link.rank)


@contextmanager
def _deaf() -> Iterator[None]:
    """torchrun signals both ranks. Rank 0 needs this one to finish its answers, and then dismisses it."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)


class Follower(_Rank):
    @_deaf()
    def follow(self) -> None:
        """Until rank 0 has finished."""
        with self._link.patient():
            self._link.post(pack("ready"))
        while (message := unpack(self._link.fetch()))[0] != ["stop"]:
            try:
                answer = pack("done", self._obey(*message))
            except MemoryError:
                if message[0][0] != "add_pages":
                    raise
                answer = pack("no memory")
            self._link.post(answer)

    def _obey(self, command: list[Any], arrays: _Arrays) -> _Arrays:
        match command:
            case ["run", segments]:
                return self._run(batch_from(segments, arrays))
            case ["add_pages", count, layout, groups]:
                self.add_pages(count, layout, groups)
            case ["copy_slots", sources, targets, groups]:
                self.copy_slots(sources, targets, groups)
            case ["trace", on]:
                self.device.trace(on)
            case ["timeline"]:
                places = {id(op): i for i, op in enumerate(self._split.ops)}
                spans = [(places.get(id(op), -1), start, end) for op, start, end in self.device.timeline()]
                return [np.array(spans, np.float64)]
            case ["beat"]:
                pass
            case _:
                raise ForerunError("rank 0 sent an unknown command; install one version on both ranks")
        return []

    def _run(self, batch: Batch) -> _Arrays:
        if not may_skip(batch):
            self.run([segment._replace(logits=0) for segment in batch])
            return []
        found = self.device.run(self.offered(batch))
        rows, wanted = sum(len(x.tokens) for x in batch), sum(x.logits for x in batch)
        arrays = [found.named[HITS][:rows]]
        if self.device.mesh.is_sender:
            ranked: list[Any] = [found.top_ids, found.top_values, found.log_sums, found.whole]
            arrays += [np.asarray(x[:wanted]) for x in ranked]
            arrays += [found.named[HIDDEN][:rows]] if HIDDEN in found.named else []
        return arrays


class _Line:
    """Rank 0's commands, one at a time. Between them it beats, so that silence always means a fault."""

    def __init__(self, link: TorchLink) -> None:
        self._link, self._lock, self._process = link, threading.Lock(), os.getpid()
        self._closing = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="forerun-heartbeat", daemon=True)
        self._heart.start()

    def ask(
        self, command: list[Any], meanwhile: Callable[[], T], sent: Sequence[NDArray[Any]] = ()
    ) -> tuple[T, _Arrays]:
        with self._lock:
            if self._closing.is_set():
                raise ForerunError("the mesh has stopped; start both ranks again")
            self._link.post(pack(command, sent))
            try:
                own = meanwhile()
                status, arrays = unpack(self._link.fetch())
            except BaseException as error:
                if not isinstance(error, ForerunError):  # the link remembers its own faults
                    self._closing.set()
                raise
        if status == "no memory":
            raise MemoryError("rank 1 has no room for more pages")
        return own, arrays

    def tell(self, *command: Any) -> _Arrays:
        return self.ask([*command], lambda: None)[1]

    def close(self) -> None:
        if os.getpid() == self._process:
            self._closing.set()
            if threading.current_thread() is not self._heart:
                self._heart.join()

    def _beat(self) -> None:
        with suppress(ForerunError):  # the next command reports it
            while not self._closing.wait(self._link.timeout / _BEATS):
                self.tell("beat")
        with suppress(ForerunError), self._lock:
            self._link.post(pack(["stop"]))


class Leader(_Rank, Mesh):
    def __init__(
        self, plain: Backend, plan: Plan, capacity: Capacity, how: Speculation, link: TorchLink
    ) -> None:
        super().__init__(plain, plan, capacity, how, link)
        with link.patient():
            link.fetch()  # rank 1 has loaded
        self._line = _Line(link)
        self.close = weakref.finalize(self, self._line.close)

    @property
    def failure(self) -> str | None:
        """The heartbeat finds one even while no request runs."""
        return self._link.failure

    def run(self, batch: Batch) -> Outputs:
        segments, arrays = batch_as_message(batch)
        command = ["run", segments]
        if not may_skip(batch):
            return self._line.ask(command, lambda: Emulation.run(self, batch), arrays)[0]
        own, (hits, *rest) = self._line.ask(command, lambda: self.device.run(self.offered(batch)), arrays)
        hits = np.maximum(own.named[HITS][: len(hits)], hits)
        if rest:
            ids, values, log_sums, whole, *hidden = rest
            own = Outputs(ids, values, log_sums, whole, {HIDDEN: hidden[0]} if hidden else {})
        return with_hits(own, hits)

    def _add_to_second(self, count: int, layout: str, groups: Sequence[int] | None) -> None:
        self._line.tell("add_pages", count, layout, groups)

    def copy_slots(self, sources: list[int], targets: list[int], groups: Sequence[int] | None = None) -> None:
        command = ["copy_slots", sources, targets, groups]
        self._line.ask(command, lambda: self.plain.copy_slots(sources, targets, groups))

    def trace(self, on: bool) -> None:
        self._line.ask(["trace", on], lambda: self.device.trace(on))

    def timelines(self) -> list[Timeline]:
        own, [spans] = self._line.ask(["timeline"], self.device.timeline)
        other = [(None if i < 0 else self._split.ops[int(i)], start, end) for i, start, end in spans.tolist()]
        # Two hosts have two clocks, and both leave a handshake at about one moment.
        ends = [[end for op, _, end in x if isinstance(op, Handshake)] for x in (own, other)]
        shift = float(np.median(np.subtract(ends[0], ends[1]))) if ends[0] else 0.0
        return [own, [(op, start + shift, end + shift) for op, start, end in other]]
