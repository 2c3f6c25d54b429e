"""Two devices on one GPU: two streams that share weights, with a cache each."""

from queue import Empty, SimpleQueue
from typing import Any, cast

import torch

from forerun import _native
from forerun.backends.cuda.backend import CudaBackend
from forerun.backends.cuda.gpu import Gpu
from forerun.mesh.backend import Mesh
from forerun.mesh.local import LocalMesh, Pair
from forerun.mesh.rewrite import Speculation, on_two_devices
from forerun.plan.batch import Capacity
from forerun.plan.ops import Plan


class StreamLink:
    """A tensor travels with an event, so the receiver's stream waits for it and neither thread does."""

    def __init__(self, gpu: Gpu, inbox: SimpleQueue[Any], outbox: SimpleQueue[Any], timeout: float) -> None:
        self._stream, self._inbox, self._outbox, self._timeout = gpu.stream, inbox, outbox, timeout

    def exchange(self, flag: int) -> int:
        self._outbox.put(flag)
        return int(self._take())

    def share(self, data: torch.Tensor, sending: bool) -> None:
        (self.send if sending else self.receive)(data)

    def send(self, data: torch.Tensor) -> None:
        self._outbox.put((data.clone(), None if self._stream is None else self._stream.record_event()))

    def receive(self, data: torch.Tensor) -> None:
        sent, written = self._take()
        if written is not None:
            self._stream.wait_event(written)
            sent.record_stream(self._stream)  # or the sender could use its memory again before it is read
        data.copy_(sent)

    def close(self) -> None:
        self._inbox.put(None)
        self._outbox.put(None)

    def _take(self) -> Any:
        try:
            message = self._inbox.get(timeout=self._timeout)
        except Empty:
            raise _native.LinkError("the other device did not answer in time") from None
        if message is None:
            raise _native.LinkError("the other device has stopped")
        return message


class StreamMesh(LocalMesh):
    def __init__(
        self, whole: CudaBackend, plan: Plan, capacity: Capacity, how: Speculation, timeout: float
    ) -> None:
        Mesh.__init__(self, whole, plan, capacity, how)
        split = on_two_devices(plan, how)
        first = whole.companion(split, capacity, own_cache=False)
        second = CudaBackend(split, capacity, weights_of=whole)
        there, back = SimpleQueue[Any](), SimpleQueue[Any]()
        links = StreamLink(first.gpu, back, there, timeout), StreamLink(second.gpu, there, back, timeout)
        # They have the methods of the CPU's backend and link, by which the pair knows them.
        self.pair = Pair(cast(Any, first), cast(Any, second), timeout, cast(Any, links))
        self._first, self._second = cast(Any, whole), cast(Any, second)
