"""Builds a program of Triton kernels from a plan, and replays it as CUDA graphs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch
import triton
from numpy.typing import NDArray

from forerun.backends.cuda.cache import DeviceCache, require
from forerun.backends.cuda.compiler import CudaProgram
from forerun.backends.cuda.gpu import Gpu, PinnedBuffer
from forerun.backends.cuda.graphs import Replayer
from forerun.backends.cuda.mesh import MeshReplayer
from forerun.backends.cuda.step import Bucket
from forerun.backends.cuda.weights import DeviceWeights
from forerun.backends.ngrams import NgramFeed
from forerun.backends.unsliced import UnslicedBackend
from forerun.options import Switches
from forerun.plan.batch import NO_LOGITS, Batch, Capacity, Outputs
from forerun.plan.mesh_ops import MeshOp
from forerun.plan.ops import LOGITS, Op, Plan

_Backend = TypeVar("_Backend", bound="CudaBackend")


class CudaBackend(UnslicedBackend):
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
        self.ngrams: NgramFeed = NgramFeed(plan, cache_of.ngrams if cache_of else None)
        named = {name: x for name, x in plan.outputs.items() if name != LOGITS}
        with self.gpu.working():
            self.weights: DeviceWeights = weights_of.weights if weights_of else DeviceWeights(self.gpu)
            self.cache: DeviceCache = cache_of.cache if cache_of else DeviceCache(self.gpu, plan.cache)
            program = self.program = CudaProgram(plan, capacity, self.weights, self.cache)
            self.replayer = self._new_replayer(plan)
            self.replayer.instructions(Bucket(8, 8, False))  # loads the remaining weights
            self._copies = {
                x: PinnedBuffer(self.gpu, capacity.rows * x.width, torch.float32) for x in named.values()
            }
            self.gpu.wait()  # another stream may share the weights
        self.groups = self.cache.groups
        hosts = {name: self._copies[x].host.reshape(-1, x.width) for name, x in named.items()}
        ids, values, log_sums, whole = program.ranking.found if program.ranking else NO_LOGITS
        self._outputs = Outputs(ids, values, log_sums, whole, hosts)

    @property
    def mesh(self) -> MeshReplayer:
        """Its part as one of two devices."""
        if not isinstance(self.replayer, MeshReplayer):
            raise ValueError("this plan is not one for two devices")
        return self.replayer

    def companion(self: _Backend, plan: Plan, capacity: Capacity, *, own_cache: bool) -> _Backend:
        other = type(self)(plan, capacity, self.gpu, weights_of=self, cache_of=None if own_cache else self)
        if self._settings:
            other.configure(*self._settings)
        return other

    def run(self, batch: Batch) -> Outputs:
        program, step, self._begun = self.program, self.program.step, None
        with self.gpu.working():
            bucket = self._prepare(self.ngrams.fed(batch))
            cold = step.rows > 0 and self.replayer.run(bucket)
            if program.ranking:
                program.ranking.pull(step.selected)
            for x, copy in self._copies.items():
                copy.pull(len(rows := program.written(x)), rows)
            self.gpu.wait()
        return replace(self._outputs, cold=True) if cold else self._outputs

    def add_pages(self, count: int, layout: str = "tiled", groups: Sequence[int] | None = None) -> None:
        with self.gpu.working():
            for group in self._chosen(groups):
                self.groups[group].add(count, layout)

    def discard_pages(self, pages: list[int], groups: Sequence[int] | None = None) -> None:
        """A slab is one allocation, which stays whole."""

    def configure(self, compute_layout: str, switches: Switches) -> None:
        """Sets how attention is scheduled, from the next step on."""
        self._settings = compute_layout, switches
        self.program.attention.heads_outermost = compute_layout == "0213"
        self.program.attention.switches = switches

    def copy_slots(
        self,
        sources: list[int],
        targets: list[int],
        groups: Sequence[int] | None = None,
        source: "CudaBackend | None" = None,
    ) -> None:
        """The sources may lie in another backend's cache, on the same card."""
        other = source or self
        foreign = other.gpu is not self.gpu
        with self.gpu.working():
            if foreign:
                other.gpu.wait()
            for group in self._chosen(groups):
                self.groups[group].copy_slots(other.groups[group], sources, targets)
            if foreign:
                self.gpu.wait()

    def add_states(self, count: int) -> None:
        with self.gpu.working():
            self.cache.add_states(count)

    def copy_state(self, source: int, target: int) -> None:
        with self.gpu.working():
            self.cache.state(target).copy_(self.cache.state(source))
        self.ngrams.copy_state(source, target)

    def accept(self, state: int, nodes: list[int]) -> None:
        if not self.program.recurrences:
            raise ValueError("this model has no recurrent state")
        with self.gpu.working():
            for recurrence in self.program.recurrences.values():
                recurrence.accept(state, nodes)
        self.ngrams.accept(state, nodes)

    @property
    def arithmetic(self) -> str:
        card = torch.cuda.get_device_name(self.gpu.device) if self.gpu.stream else "interpreted"
        return f"cuda {card}, torch {torch.__version__}, triton {triton.__version__}"

    def read_page(self, group: int, page: int, count: int) -> NDArray[np.uint8]:
        with self.gpu.working():
            return self.groups[group].read(page, count)

    def write_page(self, group: int, page: int, count: int, data: NDArray[np.uint8]) -> None:
        with self.gpu.working():
            self.groups[group].write(page, count, data)

    def read_state(self, state: int) -> list[NDArray[np.uint8]]:
        with self.gpu.working():
            return [self.cache.state(state).to("cpu", copy=True).numpy(), *self.ngrams.read_state(state)]

    def write_state(self, state: int, parts: list[NDArray[np.uint8]]) -> None:
        with self.gpu.working():
            self.cache.state(state).copy_(torch.from_numpy(parts[0]))
        self.ngrams.write_state(state, parts[1:])

    def trace(self, on: bool) -> None:
        self.replayer.tracing = on

    def timeline(self) -> list[tuple[Op | None, float, float]]:
        """What ran in the last step, if that was traced."""
        return self.replayer.timeline

    def _new_replayer(self, plan: Plan) -> Replayer:
        return MeshReplayer(self.program) if plan.ops_of(MeshOp) else Replayer(self.program)

    def _prepare(self, batch: Batch) -> Bucket:
        program = self.program
        bucket = program.step.prepare(batch)
        for recurrence in program.recurrences.values():
            recurrence.prepare(batch)
        if program.sparse:
            program.sparse.prepare(batch)
        return bucket

    def _chosen(self, groups: Sequence[int] | None) -> Sequence[int]:
        every = range(len(self.groups))
        require(all(group in every for group in groups or ()), "no such cache group")
        return every if groups is None else groups


def footprint(plan: Plan, capacity: Capacity) -> int:
    """A backend's bytes on the device, with its weights and without pages or states."""
    gpu = Gpu(abstract=True)
    CudaBackend(plan, capacity, gpu)
    return gpu.allocated
