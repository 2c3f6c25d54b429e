"""One rank's end of torch.distributed: Gloo, and NCCL for what lies on a GPU. Nothing is pickled."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np

from forerun.errors import ForerunError, missing_extra

PATIENCE = 10  # times the timeout, for the other rank to start and to load
_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_MOST_BYTES = 1 << 34
_STORES: list[Any] = []  # rank 0 may host the store, so a process makes one and keeps it
_MEETINGS = count()


def own_rank() -> int:
    if missing := [name for name in _VARIABLES if not os.environ.get(name)]:
        raise ForerunError(
            f"devices is torchrun, but {missing[0]} is not set; start with `torchrun --nproc-per-node 2 ...`"
        )
    rank, size = os.environ["RANK"], os.environ["WORLD_SIZE"]
    if size != "2" or rank not in ("0", "1"):
        raise ForerunError(f"a mesh has two processes, and this is rank {rank} of {size}; start two in all")
    return int(rank)


def _torch() -> Any:
    try:
        import torch.distributed
    except ImportError as error:
        raise missing_extra("devices=torchrun", "torch", "cluster") from error
    return torch


@contextmanager
def _polite_threads() -> Iterator[None]:
    """Threads that start inside never preempt another as they wake, and keep their share of the CPU.

    Gloo's polls for a lock that its waker holds. If it takes that one's core, it spins out a time slice.
    """
    changed = False
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with suppress(OSError):  # a sandbox may forbid it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if sys.platform == "linux" and changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


class TorchLink:
    """A `Link`, which also carries messages of bytes. It leaves the default process group to the user."""

    def __init__(self, timeout: float) -> None:
        self.rank, self.timeout = own_rank(), timeout
        self._peer, self._patience = 1 - self.rank, 1
        self._torch = _torch()
        self.failure: str | None = None
        self._posted: list[Any] = []  # sends under way
        # A store may outlive its processes, which torchrun restarts.
        name = f"forerun/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_MEETINGS)}"
        dist = self._torch.distributed
        with self.patient(), self._watched():
            if not _STORES:
                _STORES.append(next(dist.rendezvous("env://", timeout=self._limit))[0])
            self._store = dist.PrefixStore(name, _STORES[0])
            with _polite_threads():
                self._gloo = dist.ProcessGroupGloo(self._store, self.rank, 2, self._limit)

    @classmethod
    def only(cls, timeout: float) -> "TorchLink":
        """For a process whose peer follows one model and then exits."""
        if _STORES:
            raise ForerunError("rank 1 serves one model, and has had it; load this one with devices=cpu,cpu")
        return cls(timeout)

    @contextmanager
    def patient(self) -> Iterator[None]:
        self._patience = PATIENCE
        try:
            yield
        finally:
            self._patience = 1

    @property
    def _limit(self) -> timedelta:
        return timedelta(seconds=self._patience * self.timeout)

    def exchange(self, flag: int) -> int:
        flags = self._torch.from_numpy(np.array([flag, 0], np.int32))
        with self._watched():
            self._start(flags[:1])
            self._take(flags[1:])
            self._flush()
        return int(flags[1])

    def share(self, data: Any, sending: bool) -> None:
        """The sum is of the bits as integers: one of floats would lose the sign of a zero."""
        bits = self._torch.as_tensor(data).view(self._torch.int32)
        if not sending:
            bits.zero_()
        options = self._torch.distributed.AllreduceOptions()
        options.timeout = self._limit
        with self._watched():
            self._group(bits).allreduce([bits], options).wait(self._limit)

    def send(self, data: Any) -> None:
        with self._watched():
            self._start(self._torch.as_tensor(data).clone())

    def receive(self, data: Any) -> None:
        with self._watched():
            self._take(self._torch.as_tensor(data))

    def post(self, message: bytes) -> None:
        with self._watched():
            self._start(self._torch.from_numpy(np.array([len(message)], np.int64)))
            self._start(self._torch.from_numpy(np.frombuffer(message, np.uint8).copy()))
            self._flush()

    def fetch(self) -> bytes:
        size = np.zeros(1, np.int64)
        with self._watched():
            self._take(self._torch.from_numpy(size))
            if not 0 < size[0] <= _MOST_BYTES:
                raise RuntimeError("a message of no possible size")
            message = np.empty(size[0], np.uint8)
            self._take(self._torch.from_numpy(message))
        return message.tobytes()

    def _start(self, tensor: Any) -> None:
        self._posted.append((self._group(tensor).send([tensor], self._peer, 0), tensor))

    def _take(self, tensor: Any) -> None:
        self._group(tensor).recv([tensor], self._peer, 0).wait(self._limit)

    def _flush(self) -> None:
        while self._posted:
            self._posted.pop(0)[0].wait(self._limit)

    def _group(self, tensor: Any) -> Any:
        return self._nccl if tensor.is_cuda else self._gloo

    @cached_property
    def _nccl(self) -> Any:
        dist = self._torch.distributed
        return dist.ProcessGroupNCCL(dist.PrefixStore("nccl", self._store), self.rank, 2)

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """After one fault the ranks are out of step, so every later call fails as that one did."""
        if self.failure:
            raise ForerunError(self.failure)
        try:
            yield
        except (RuntimeError, TimeoutError, ValueError) as error:
            text = str(error).strip().partition("\n")[0]
            if "timed out" in text.lower() or "timeout" in text.lower():
                what = f"did not answer within {self._limit.total_seconds():g} s; raise device_timeout, or"
            elif any(sign in text for sign in ("closed", "reset", "Broken pipe")):
                what = "has gone;"
            else:
                what = f"cannot be reached ({text:.200});"
            self.failure = f"rank {self._peer} {what} start both ranks again"
            raise ForerunError(self.failure) from error
