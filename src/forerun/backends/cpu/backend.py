"""Builds a native program from a plan, fills its weights, and replays it."""

import os
from concurrent.futures import ThreadPoolExecutor

from forerun import _native
from forerun.backends.cpu.compiler import compile_plan
from forerun.errors import ForerunError
from forerun.options import Switches
from forerun.plan.batch import Batch, Capacity, Logits
from forerun.plan.ops import Plan
from forerun.plan.weights import Weight

_READ_BYTES = 1 << 20  # at a time, so that a piece is packed while it is still in the CPU's cache
_PACK_BYTES = 16 << 20  # in one thread's task, so that threads seldom fault in the same huge page
_LOADERS = 8


def chosen_isa() -> str:
    """The fastest instruction set that this CPU runs, unless FORERUN_ISA names another."""
    usable = _native.usable_isas()
    name = os.environ.get("FORERUN_ISA") or usable[0]
    if name not in usable:
        raise ForerunError(f"FORERUN_ISA is {name!r}, but this machine runs only {', '.join(usable)}")
    return name


class CpuBackend:
    def __init__(
        self, plan: Plan, capacity: Capacity, threads: int, pool: _native.Pool | None = None
    ) -> None:
        self.isa = chosen_isa()
        try:
            self.pool = pool or _native.Pool(threads)
        except RuntimeError as error:
            raise ForerunError(f"could not start {threads} threads ({error}); ask for fewer") from error
        self._program = _native.Program(
            self.isa,
            self.pool,
            capacity.rows,
            plan.cache.layers,
            plan.cache.kv_heads,
            plan.frequencies.tolist(),
            _native.Form[plan.cache.keys.name],
            _native.Form[plan.cache.values.name],
        )
        matrices, logits = compile_plan(plan, self._program)
        self._logits = Logits(*self._program.softmax(logits, min(capacity.top_k, plan.vocabulary)))

        loaders = ThreadPoolExecutor(min(threads, _LOADERS))
        try:
            tasks = [
                loaders.submit(self._pack, weight, matrix, rows)
                for weight, matrix in matrices.items()
                for rows in _pieces(weight, range(weight.rows), _PACK_BYTES)
            ]
            for task in tasks:
                task.result()
        finally:
            loaders.shutdown(cancel_futures=True)

    def run(self, batch: Batch) -> Logits:
        self._program.run(batch)
        return self._logits

    def add_pages(self, count: int, layout: str = "tiled") -> None:
        self._program.add_pages(count, [] if layout == "tiled" else [int(axis) for axis in layout])

    def configure(self, compute_layout: str, switches: Switches) -> None:
        """Sets how attention is scheduled, from the next step on."""
        self._program.schedule(compute_layout == "0213", switches.scan_once, switches.alignment)

    def copy_slots(self, sources: list[int], targets: list[int]) -> None:
        self._program.copy_slots(sources, targets)

    def _pack(self, weight: Weight, matrix: int, rows: range) -> None:
        stored = _native.Form[weight.stored.name]
        for piece in _pieces(weight, rows, _READ_BYTES):
            self._program.pack(matrix, piece.start, stored, weight.read(piece.start, piece.stop).reshape(-1))


def _pieces(weight: Weight, rows: range, size: int) -> list[range]:
    """Runs of about `size` bytes, in whole panels."""
    count = max(size // weight.stored.nbytes(weight.columns) // 64, 1) * 64
    return [rows[i : i + count] for i in range(0, len(rows), count)]
