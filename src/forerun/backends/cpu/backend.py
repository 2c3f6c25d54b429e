"""Builds a native program from a plan, and replays it."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.backends.cpu.compiler import CpuCompiler
from forerun.backends.cpu.packing import PackedWeights
from forerun.backends.cpu.topology import bind_threads, find_topology
from forerun.backends.ngrams import NgramFeed
from forerun.errors import ForerunError
from forerun.options import Switches
from forerun.plan.batch import NO_LOGITS, Batch, Capacity, Outputs
from forerun.plan.ops import LOGITS, Input, Op, Plan
from forerun.plan.shapes import PagedGroup, StateGroup


def chosen_isa() -> str:
    """The fastest instruction set that this CPU runs, unless FORERUN_ISA names another."""
    usable = _native.usable_isas()
    name = os.environ.get("FORERUN_ISA") or usable[0]
    if name not in usable:
        raise ForerunError(f"FORERUN_ISA is {name!r}, but this machine runs only {', '.join(usable)}")
    return name


def new_pool(threads: int) -> _native.Pool:
    """Its threads are bound to cores and NUMA nodes, on a machine where that helps."""
    bindings = bind_threads(find_topology(), threads)
    each = [binding for binding in bindings for _ in range(binding.threads)]
    nodes = [x.node for x in each] if len({x.node for x in bindings}) > 1 else []
    try:
        return _native.Pool(threads, [list(x.cpus) for x in each], nodes)
    except RuntimeError as error:
        raise ForerunError(f"could not start {threads} threads ({error}); ask for fewer") from error


class CpuBackend:
    def __init__(
        self,
        plan: Plan,
        capacity: Capacity,
        threads: int,
        pool: _native.Pool | None = None,
        *,
        weights_of: "CpuBackend | None" = None,
        cache_of: "CpuBackend | None" = None,
    ) -> None:
        """It packs only what `weights_of` lacks. Backends that share a cache must take turns."""
        self.isa = chosen_isa()
        self._threads, self._shape = threads, plan.cache
        self.pool = pool or new_pool(threads)
        self.weights: PackedWeights = weights_of.weights if weights_of else PackedWeights(self.isa, self.pool)
        self.groups: list[_native.Cache] = (
            cache_of.groups if cache_of else [_new_group(self.isa, group) for group in plan.cache.paged]
        )
        self.states: list[_native.States] = (
            cache_of.states if cache_of else [*map(_new_states, plan.cache.states)]
        )
        self.ngrams: NgramFeed = NgramFeed(plan, cache_of.ngrams if cache_of else None)
        self._settings: tuple[str, Switches] | None = None
        self._inputs = [op.name for op in plan.ops_of(Input)]
        self.weights.load(plan, threads)

        program = _native.Program(self.pool, capacity.rows, self.weights.native, self.groups, None)
        for states in self.states:
            program.add_state_group(states)
        self._program, self._compiled = program, CpuCompiler(plan, program, self.weights.matrices)
        buffers = {name: self._compiled.buffer[x] for name, x in plan.outputs.items()}
        ranked = NO_LOGITS
        if LOGITS in buffers:
            ranked = program.softmax(buffers.pop(LOGITS), min(capacity.top_k, plan.vocabulary))
        self._outputs = Outputs(*ranked, {name: program.view(buffer) for name, buffer in buffers.items()})

    @property
    def mesh(self) -> _native.MeshOps:
        """Its part as one of two devices."""
        return self._compiled.mesh

    def companion(self, plan: Plan, capacity: Capacity, *, own_cache: bool) -> "CpuBackend":
        cache_of = None if own_cache else self
        other = CpuBackend(plan, capacity, self._threads, self.pool, weights_of=self, cache_of=cache_of)
        if self._settings:
            other.configure(*self._settings)
        return other

    def run(self, batch: Batch) -> Outputs:
        self._program.run(self._segments(batch))
        return self._outputs

    def begin(self, batch: Batch) -> None:
        self._program.begin(self._segments(batch))

    def resume(self, seconds: float) -> Outputs | None:
        return self._outputs if self._program.resume(seconds) else None

    def _segments(self, batch: Batch) -> list[Any]:
        """As the native program takes them."""
        segments = []
        for x in self.ngrams.fed(batch):
            if x.inputs.keys() != set(self._inputs):
                raise ValueError("a segment's inputs must match the plan")
            inputs = [x.inputs[name] for name in self._inputs]
            tables = x.tables(len(self.groups))
            text = x.tokens, x.start, tables, x.parents, x.logits, x.state
            segments.append((*text, x.spans, inputs, x.stand_ins, x.positions, x.shift))
        return segments

    def add_pages(self, count: int, layout: str = "tiled", groups: Sequence[int] | None = None) -> None:
        for group in range(len(self.groups)) if groups is None else groups:
            self._program.add_pages(group, count, [] if layout == "tiled" else [int(axis) for axis in layout])

    def discard_pages(self, pages: list[int], groups: Sequence[int] | None = None) -> None:
        for group in range(len(self.groups)) if groups is None else groups:
            self._program.discard_pages(group, pages)

    def configure(self, compute_layout: str, switches: Switches) -> None:
        """Sets how attention is scheduled, from the next step on."""
        self._settings = compute_layout, switches
        self._program.schedule(compute_layout == "0213", switches.scan_once, switches.alignment)

    def copy_slots(
        self,
        sources: list[int],
        targets: list[int],
        groups: Sequence[int] | None = None,
        source: "CpuBackend | None" = None,
    ) -> None:
        """The sources may lie in another backend's cache."""
        for group in range(len(self.groups)) if groups is None else groups:
            self._program.copy_slots(group, (source or self).groups[group], sources, targets)

    def add_states(self, count: int) -> None:
        self._program.add_states(count)

    def copy_state(self, source: int, target: int) -> None:
        self._program.copy_state(source, target)
        self.ngrams.copy_state(source, target)

    def accept(self, state: int, nodes: list[int]) -> None:
        self._program.accept(state, nodes)
        self.ngrams.accept(state, nodes)

    @property
    def arithmetic(self) -> str:
        """Every instruction set has the same bits, but each holds quantized keys in its own way."""
        return f"cpu {self.isa}"

    def read_page(self, group: int, page: int, count: int) -> NDArray[np.uint8]:
        data = np.empty(self._shape.paged[group].page_bytes, np.uint8)
        self.groups[group].read_page(page, count, data, self.pool)
        return data

    def write_page(self, group: int, page: int, count: int, data: NDArray[np.uint8]) -> None:
        self.groups[group].write_page(page, count, data, self.pool)

    def read_state(self, state: int) -> list[NDArray[np.uint8]]:
        return [group.view(state).copy() for group in self.states] + self.ngrams.read_state(state)

    def write_state(self, state: int, parts: list[NDArray[np.uint8]]) -> None:
        for group, data in zip(self.states, parts, strict=False):
            group.view(state)[:] = data
        self.ngrams.write_state(state, parts[len(self.states) :])

    def trace(self, on: bool) -> None:
        self._program.trace(on)

    def timeline(self) -> list[tuple[Op | None, float, float]]:
        """What ran in the last step, if that was traced, from when to when in seconds of `time.monotonic`.

        An instruction goes by the first of the ops that were fused, and the closing softmax by None.
        """
        spans = zip([*self._compiled.origins, None], self._program.times(), strict=False)
        return [(op, start, end) for op, (start, end) in spans if end]


def _new_group(isa: str, x: PagedGroup) -> _native.Cache:
    keys, values = _native.Form[x.keys.name], _native.Form[x.values.name]
    return _native.Cache(isa, x.layers, x.kv_heads, x.head_size, keys, values, x.window, x.latent)


def _new_states(x: StateGroup) -> _native.States:
    sizes = x.layers, x.key_heads, x.value_heads, x.key_size, x.value_size, x.taps
    return _native.States(*sizes, _native.Form[x.form.name], x.cyclic)
