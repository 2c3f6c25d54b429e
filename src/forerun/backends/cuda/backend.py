"""Replays a plan as CUDA graphs: one for each bucket of rows, captured when it is first met."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any, NamedTuple

import torch
from triton.runtime.errors import OutOfResources

from forerun.backends.cuda.cache import Cache, require
from forerun.backends.cuda.choice import first_line
from forerun.backends.cuda.compiler import Exchange, Instruction, Program
from forerun.backends.cuda.gpu import Gpu, PinnedBuffer
from forerun.backends.cuda.step import Bucket
from forerun.backends.cuda.weights import Weights
from forerun.errors import ForerunError
from forerun.options import Switches
from forerun.plan.batch import Batch, Capacity, Logits
from forerun.plan.mesh_ops import Handshake, Link, Share, When
from forerun.plan.ops import Choose, Op, Plan

_NO_MEMORY = "the GPU is out of memory; try weights=q4, a smaller context or prefill_chunk, or device=cpu"


class _Stretch(NamedTuple):
    """What runs with no word from the host, and the exchange with the peer that follows it."""

    instructions: list[Instruction]
    replay: Callable[[], None]
    exchange: Instruction | None


class CudaBackend:
    def __init__(
        self,
        plan: Plan,
        capacity: Capacity,
        gpu: Gpu | None = None,
        *,
        weights_of: "CudaBackend | None" = None,
        cache_of: "CudaBackend | None" = None,
    ) -> None:
        """It packs only what `weights_of` lacks. Backends that share a cache must share their `gpu`."""
        self.gpu = gpu or Gpu()
        self._settings: tuple[str, Switches] | None = None
        self._graphs: dict[Bucket, dict[bool, list[_Stretch]]] = {}  # then by role
        self._link: Any = None
        self._rank, self.is_sender, self._tracing = 0, True, False
        self._spans: list[tuple[Op | None, float, float]] = []
        self._chooses = any(isinstance(op, Choose) for op in plan.ops)
        with self._working():
            self._weights: Weights = weights_of._weights if weights_of else Weights(self.gpu)
            self._cache: Cache = cache_of._cache if cache_of else Cache(self.gpu, plan.cache)
            program = self.program = Program(plan, capacity, self._weights, self._cache)
            width = plan.exposed.width if plan.exposed else 0
            self._hidden = PinnedBuffer(self.gpu, capacity.rows * width, torch.float32)
            self.gpu.wait()  # another stream may share the weights
        self._version = program.version
        self._logits = Logits(
            *program.ranking.found,
            program.ranking.whole,
            hidden=self._hidden.host.reshape(-1, width) if width else None,
            hits=program.hits.host.reshape(-1, capacity.rows) if self._chooses else None,
        )

    def companion(self, plan: Plan, capacity: Capacity, *, own_cache: bool) -> "CudaBackend":
        other = CudaBackend(plan, capacity, self.gpu, weights_of=self, cache_of=None if own_cache else self)
        if self._settings:
            other.configure(*self._settings)
        return other

    def run(self, batch: Batch) -> Logits:
        program, step = self.program, self.program.step
        with self._working():
            bucket = step.prepare(batch)
            if program.recurrence:
                program.recurrence.prepare(batch)
            if step.rows:
                graphs = self.graphs(bucket)
                step.begin()
                self._replay(graphs)
            program.ranking.pull(step.selected)
            if exposed := program.plan.exposed:
                self._hidden.pull(step.rows * exposed.width, program.buffer[exposed])
            if self._chooses:
                program.hits.pull(len(program.hits.host))
            self.gpu.wait()
        return self._logits

    def graphs(self, bucket: Bucket) -> dict[bool, list[_Stretch]]:
        if self._version != self.program.version:
            self._version, self._graphs = self.program.version, {}
        if bucket not in self._graphs:
            self.program.step.silence()
            roles = (True, False) if self._link else (True,)
            self._graphs[bucket] = {sender: self._capture(bucket, sender) for sender in roles}
        return self._graphs[bucket]

    def prepare_small_steps(self) -> None:
        """Compiles a decoding step's kernels now, so that a peer does not time out waiting for that."""
        with self._working():
            self.graphs(Bucket(16, 16, False))

    def add_pages(self, count: int, layout: str = "tiled") -> None:
        with self._working(MemoryError):
            self._cache.add_pages(count, layout)

    def configure(self, compute_layout: str, switches: Switches) -> None:
        """Sets how attention is scheduled, from the next step on."""
        self._settings, self._graphs = (compute_layout, switches), {}
        self.program.attention.heads_outermost = compute_layout == "0213"
        self.program.attention.switches = switches

    def copy_slots(self, sources: list[int], targets: list[int], source: "CudaBackend | None" = None) -> None:
        """The sources may lie in another backend's cache, on the same card."""
        other = source or self
        foreign = other.gpu is not self.gpu
        with self._working():
            if foreign:
                other.gpu.wait()
            self._cache.copy_slots(other._cache, sources, targets)
            if foreign:
                self.gpu.wait()

    def add_states(self, count: int) -> None:
        with self._working(MemoryError):
            self._cache.add_states(count)

    def copy_state(self, source: int, target: int) -> None:
        with self._working():
            self._cache.state(target).copy_(self._cache.state(source))

    def accept(self, state: int, nodes: list[int]) -> None:
        require(self.program.recurrence is not None, "this model has no recurrent state")
        assert self.program.recurrence is not None
        with self._working():
            self.program.recurrence.accept(state, nodes)

    def connect(self, link: Link, rank: int) -> None:
        """Makes this one device of a mesh. The link is handed tensors on the device, in place of arrays."""
        require(rank in (0, 1), "a mesh has a link, and ranks 0 and 1")
        self._link, self._rank, self._graphs = link, rank, {}

    def trace(self, on: bool) -> None:
        """A traced step has no graphs, and waits for each op."""
        self._tracing = on

    def timeline(self) -> list[tuple[Op | None, float, float]]:
        return self._spans

    @contextmanager
    def _working(self, shortage: type[Exception] = ForerunError) -> Iterator[None]:
        try:
            with self.gpu.active():
                yield
        except torch.OutOfMemoryError as error:
            raise shortage(_NO_MEMORY) from error
        except OutOfResources as error:
            raise ForerunError(
                f"this GPU has too little {error.name} for the model; use device=cpu"
            ) from error
        except RuntimeError as error:  # the driver's own, as when it has no room for a graph or a kernel
            if "out of memory" in str(error):
                raise shortage(_NO_MEMORY) from error
            if "CUDA" in str(error):
                raise ForerunError(f"the GPU failed ({first_line(error)}); use device=cpu") from error
            raise

    def _capture(self, bucket: Bucket, sender: bool) -> list[_Stretch]:
        """With the counts at zero, a first run compiles and loads each kernel and changes nothing."""
        stretches, pending = [], list[Instruction]()
        for instruction in [*self.program.instructions(bucket, sender), None]:
            if instruction and not isinstance(instruction.op, Exchange):
                pending.append(instruction)
                continue
            launches = [launch for each in pending for launch in each.launches]
            self.gpu.warm(launches)
            stretches.append(_Stretch(pending, self.gpu.capture(launches), instruction))
            pending = []
        return stretches

    def _replay(self, graphs: dict[bool, list[_Stretch]]) -> None:
        self.is_sender, self._spans = self._rank == 0, []
        for i in range(len(graphs[True])):
            instructions, replay, exchange = graphs[self.is_sender][i]
            if not self._tracing:
                replay()
            for instruction in instructions if self._tracing else ():
                with self._timed(instruction.op):
                    self.gpu.run(instruction.launches)
            if exchange and (self.is_sender or exchange.when is not When.SENDER):
                with self._timed(exchange.op):
                    self._exchange(exchange)

    @contextmanager
    def _timed(self, op: Op | None) -> Iterator[None]:
        start = monotonic()
        yield
        if self._tracing:
            self.gpu.wait()
            self._spans.append((op, start, monotonic()))

    def _exchange(self, instruction: Instruction) -> None:
        require(self._link is not None, "this plan needs a link to another device")
        op, step = instruction.op, self.program.step
        assert op is not None
        asks = isinstance(op, Handshake) or instruction.when is When.UNSKIPPED
        skipped = asks and self.is_sender and not step.unskipped[0].item()
        if skipped and instruction.when is When.UNSKIPPED:
            return
        if isinstance(op, Handshake):
            peer_skipped = bool(self._link.exchange(int(skipped)))
            if peer_skipped and self.is_sender:
                raise ForerunError("both devices skipped" if skipped else "the receiver skipped")
            if skipped or peer_skipped:
                self.is_sender = peer_skipped
                step.unskipped.copy_(step.counts)
            return
        parts = [
            self.program.buffer[x][: (step.selected if x.selected else step.rows) * x.width]
            for x in op.inputs()
        ]
        if not len(message := torch.cat(parts)):
            return
        if isinstance(op, Share):
            self._link.share(message, self.is_sender)
        else:
            (self._link.send if self.is_sender else self._link.receive)(message)
        if not self.is_sender:
            for part, received in zip(
                parts, torch.split(message, [len(part) for part in parts]), strict=True
            ):
                part.copy_(received)


def footprint(plan: Plan, capacity: Capacity) -> int:
    """A backend's bytes on the device, with its weights and without pages or states."""
    gpu = Gpu(abstract=True)
    CudaBackend(plan, capacity, gpu)
    return gpu.allocated
