"""Reads a plan's matrices and packs them for the kernels, on several threads."""

from concurrent.futures import ThreadPoolExecutor

from forerun import _native
from forerun.plan.ops import Embed, Plan
from forerun.plan.weights import QuantType, Weight

_READ_BYTES = 1 << 20  # at a time, so that a piece is packed while it is still in the CPU's cache
_PACK_BYTES = 16 << 20  # in one thread's task, so that threads seldom fault in the same huge page
_LOADERS = 8


class PackedWeights:
    def __init__(self, isa: str, pool: _native.Pool) -> None:
        self.native = _native.Weights(isa, pool)
        self.matrices: dict[Weight, int] = {}
        self._forms: set[QuantType] = set()  # that it has met

    def load(self, plan: Plan, threads: int) -> None:
        """Adds the matrices that it lacks."""
        lacking = [weight for weight in _in_order_of_use(plan) if weight not in self.matrices]
        for form in {form for weight in lacking for form in (weight.stored, weight.form)} - self._forms:
            if form.codebook:
                self.native.set_codebook(_native.Form[form.name], form.codebook.grid.reshape(-1))
            self._forms.add(form)
        added = {w: self.native.add(packed_form(w), w.rows, w.columns) for w in lacking}
        loaders = ThreadPoolExecutor(min(threads, _LOADERS))
        try:
            tasks = [
                loaders.submit(self._pack, weight, matrix, rows)
                for weight, matrix in added.items()
                for rows in _pieces(weight, range(weight.rows), _PACK_BYTES)
            ]
            for task in tasks:
                task.result()
        finally:
            loaders.shutdown(cancel_futures=True)
        self.matrices.update(added)

    def _pack(self, weight: Weight, matrix: int, rows: range) -> None:
        stored = _native.Form[weight.stored.name]
        for piece in _pieces(weight, rows, _READ_BYTES):
            self.native.pack(matrix, piece.start, stored, weight.read(piece.start, piece.stop).reshape(-1))


def packed_form(weight: Weight) -> _native.Form:
    return _native.Form["Q8_HEADROOM" if weight.takes_headroom else weight.form.name]


def _in_order_of_use(plan: Plan) -> list[Weight]:
    """So that prefetching past one matrix reaches the next."""
    ordered = sorted(plan.ops, key=lambda op: isinstance(op, Embed))
    return list(dict.fromkeys(weight for op in ordered for weight in op.weights() if len(weight.shape) > 1))


def _pieces(weight: Weight, rows: range, size: int) -> list[range]:
    """Runs of about `size` bytes, in whole panels."""
    count = max(size // weight.stored.nbytes(weight.columns) // 64, 1) * 64
    return [rows[i : i + count] for i in range(0, len(rows), count)]
