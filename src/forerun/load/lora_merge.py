"""The arithmetic of merging an adapter, which has the same bits on every machine and in any order of rows."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ForerunError
from forerun.load.weight_file import check_rows
from forerun.plan.weights import GROUP, QuantType, Weight, decode

Floats = NDArray[np.float32]
Factors = Callable[[], tuple[Floats, Floats]]  # [stack, outputs, rank] and [stack, rank, inputs]

_EXPONENT = np.uint32(0x7F800000)
_ULP = {QuantType.BF16: 2.0**-7, QuantType.F16: 2.0**-10}  # of a number between 1 and 2
_PERIOD = 65521  # of the noise; a prime, so that no two rows near each other share it
# The factors that a thread used last. Loaders' threads end with the load, and then no adapter is in memory.
_LAST = threading.local()


@dataclass(frozen=True)
class WeightUpdate:
    """What an adapter adds to a matrix, from the row `first` on."""

    delta: Weight
    magnitudes: Weight | None = None  # DoRA's: the length that each row has afterwards
    first: int = 0


def low_rank(name: str, shape: tuple[int, int], factors: Factors, scale: float, source: str) -> Weight:
    """`scale` times the product of two thin matrices, or several such products, one below the other.

    BLAS adds in an order that depends on the CPU. So the factors are rounded to about 24 bits, on grids on
    which every product and every partial sum is exact in float64, and then the order does not matter.
    """
    key = object()

    def rounded() -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        up, down = factors()
        if not (np.isfinite(up).all() and np.isfinite(down).all()):
            raise ForerunError(f"{source}: the update of {name} holds numbers that are not finite")
        bits = (53 - (up.shape[2] - 1).bit_length()) // 2
        return _on_grid(up.astype(np.float64) * scale, 2, bits), _on_grid(down.astype(np.float64), 1, bits)

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        check_rows(name, shape[0], start, stop)
        if getattr(_LAST, "owner", None) is not key:
            _LAST.factors, _LAST.owner = rounded(), key
        up, down = _LAST.factors
        rows, each = np.empty((stop - start, shape[1]), np.float32), up.shape[1]
        for part in range(start // each, -(-stop // each)):
            top, bottom = max(start, part * each), min(stop, (part + 1) * each)
            rows[top - start : bottom - start] = (
                up[part, top - part * each : bottom - part * each] @ down[part]
            )
        return rows.view(np.uint8)

    return Weight(name, shape, QuantType.F32, QuantType.F32, read)


def merged(base: Weight, updates: Sequence[WeightUpdate]) -> Weight:
    """The sum, as floats that a backend rounds to the form that keeps the update."""
    form = form_after(base)
    # Rounding to nearest would put a weight back on the grid that it came from, and so undo a small update.
    gridded = form in _ULP or (form is QuantType.Q8 and (base.stored.quantized or base.origin is not None))

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        rows = np.ascontiguousarray(decode(base.read(start, stop), base.stored))
        for update in updates:
            top, bottom = max(start - update.first, 0), min(stop - update.first, update.delta.rows)
            if top >= bottom:
                continue
            own = rows[top + update.first - start : bottom + update.first - start]
            own += update.delta.read(top, bottom).view(np.float32)
            if update.magnitudes:
                own *= (update.magnitudes.floats()[top:bottom] / _lengths(own)).astype(np.float32)[:, None]
        if gridded:
            _dither(rows, start, form)
        return rows.view(np.uint8)

    return Weight(base.name, base.shape, QuantType.F32, form, read)


def form_after(base: Weight) -> QuantType:
    """A matrix that was stored in a few bits gets q8: rounding it to those again would swamp the update."""
    return QuantType.Q8 if base.stored.quantized and base.form.quantized else base.form


def _on_grid(values: NDArray[np.float64], axis: int, bits: int) -> NDArray[np.float64]:
    """Each line along `axis` as integers of at most 2**bits, times one power of two."""
    step = np.ldexp(1.0, np.frexp(np.abs(values).max(axis, keepdims=True))[1] - bits)
    rounded: NDArray[np.float64] = np.rint(values / step) * step
    return rounded


def _lengths(rows: Floats) -> NDArray[np.float64]:
    """A running sum has one order. A row of zeros stays one."""
    lengths: NDArray[np.float64] = np.sqrt(np.square(rows, dtype=np.float64).cumsum(axis=1)[:, -1])
    return np.where(lengths > 0, lengths, 1)


def _dither(rows: Floats, start: int, form: QuantType) -> None:
    """Adds noise one step of `form` wide, so that rounding to nearest is right on average."""
    flat, first = rows.reshape(-1), start * rows.shape[1] % _PERIOD
    if form is QuantType.Q8:
        steps = np.abs(flat)
        groups = steps.reshape(-1, GROUP)
        groups[:] = groups.max(axis=1, keepdims=True) / np.float32(127)
    else:
        steps = (flat.view(np.uint32) & _EXPONENT).view(np.float32)
        steps *= np.float32(_ULP[form])
    for at in range(0, len(steps), _PERIOD):
        piece = steps[at : at + _PERIOD]
        piece *= _noise()[first : first + len(piece)]
    flat += steps


@cache
def _noise() -> Floats:
    """Two periods, uniform between -0.5 and 0.5. NumPy promises that this stream never changes."""
    draws = np.random.PCG64(0).random_raw(_PERIOD) >> np.uint64(48)
    return np.tile((draws + 0.5) / 65536 - 0.5, 2).astype(np.float32)
