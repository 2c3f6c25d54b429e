"""Builds a native program from a plan, and replays it."""

import os
from typing import NamedTuple

from forerun import _native
from forerun.backends.cpu.compiler import compile_plan
from forerun.backends.cpu.packing import PackedWeights
from forerun.errors import ForerunError
from forerun.options import Switches
from forerun.plan.batch import Batch, Capacity, Logits
from forerun.plan.mesh_ops import Link
from forerun.plan.ops import Choose, Op, Plan
from forerun.plan.shapes import CacheShape


def chosen_isa() -> str:
    """The fastest instruction set that this CPU runs, unless FORERUN_ISA names another."""
    usable = _native.usable_isas()
    name = os.environ.get("FORERUN_ISA") or usable[0]
    if name not in usable:
        raise ForerunError(f"FORERUN_ISA is {name!r}, but this machine runs only {', '.join(usable)}")
    return name


class Span(NamedTuple):
    """When an instruction ran, in seconds of `time.monotonic`."""

    op: Op | None  # the first of those that were fused; None for the closing softmax
    start: float
    end: float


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
        self._threads = threads
        try:
            self.pool = pool or _native.Pool(threads)
        except RuntimeError as error:
            raise ForerunError(f"could not start {threads} threads ({error}); ask for fewer") from error
        self._weights: PackedWeights = weights_of._weights if weights_of else PackedWeights(self.isa)
        self._cache: _native.Cache = cache_of._cache if cache_of else _new_cache(self.isa, plan.cache)
        self._settings: tuple[str, Switches] | None = None
        self._weights.load(plan, threads)

        program = self._program = _native.Program(self.pool, capacity.rows, self._weights.native, self._cache)
        buffer, self._origins = compile_plan(plan, program, self._weights.matrices)
        self._logits = Logits(
            *program.softmax(buffer[plan.logits], min(capacity.top_k, plan.vocabulary)),
            hidden=program.view(buffer[plan.exposed]) if plan.exposed else None,
            hits=program.hits() if any(isinstance(op, Choose) for op in plan.ops) else None,
        )

    def companion(self, plan: Plan, capacity: Capacity, *, own_cache: bool) -> "CpuBackend":
        other = CpuBackend(
            plan, capacity, self._threads, self.pool, weights_of=self, cache_of=None if own_cache else self
        )
        if self._settings:
            other.configure(*self._settings)
        return other

    def run(self, batch: Batch) -> Logits:
        self._program.run(batch)
        return self._logits

    def add_pages(self, count: int, layout: str = "tiled") -> None:
        self._program.add_pages(count, [] if layout == "tiled" else [int(axis) for axis in layout])

    def configure(self, compute_layout: str, switches: Switches) -> None:
        """Sets how attention is scheduled, from the next step on."""
        self._settings = compute_layout, switches
        self._program.schedule(compute_layout == "0213", switches.scan_once, switches.alignment)

    def copy_slots(self, sources: list[int], targets: list[int], source: "CpuBackend | None" = None) -> None:
        """The sources may lie in another backend's cache."""
        self._program.copy_slots((source or self)._cache, sources, targets)

    def add_states(self, count: int) -> None:
        self._program.add_states(count)

    def copy_state(self, source: int, target: int) -> None:
        self._program.copy_state(source, target)

    def accept(self, state: int, nodes: list[int]) -> None:
        self._program.accept(state, nodes)

    def connect(self, link: Link | _native.LocalLink, rank: int) -> None:
        """Makes this one device of a mesh. Its `hits` are then those of the layers in which it sent."""
        self._program.connect(link, rank)

    def rest_in(self, layers: list[int]) -> None:
        """In these layers the receiver waits, and the sender never skips. Tell both devices alike."""
        self._program.rest_in(layers)

    @property
    def is_sender(self) -> bool:
        """Whether it held the main path at the end of the last step."""
        return self._program.is_sender()

    def trace(self, on: bool) -> None:
        self._program.trace(on)

    def timeline(self) -> list[Span]:
        """What ran in the last step, if that was traced."""
        spans = zip([*self._origins, None], self._program.times(), strict=False)
        return [Span(op, start, end) for op, (start, end) in spans if end]


def _new_cache(isa: str, shape: CacheShape) -> _native.Cache:
    keys, values = (_native.Form[form.name] for form in (shape.keys, shape.values))
    x = shape.state
    sizes = (x.layers, x.key_heads, x.value_heads, x.key_size, x.value_size, x.taps) if x else None
    state = (*sizes, _native.Form[x.form.name], x.cyclic) if x and sizes else None
    return _native.Cache(isa, shape.layers, shape.kv_heads, shape.head_size, keys, values, state)
