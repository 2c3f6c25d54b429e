"""What a step costs on this machine, learnt from the steps themselves."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

import numpy as np

from forerun._native import Kalman
from forerun.plan.ops import Attention, Experts, Op, Plan, Recurrent, Tensor
from forerun.plan.shapes import PAGE

_OVERHEAD = 2e-4  # seconds of Python around a pass
_ATTENTION = 3  # attention multiplies floats, at about this many times the cost of a matmul's integers
_RECURRENCE = 3 * _ATTENTION  # a row fades, corrects and reads each number of a state
_MOST_ROWS = 1024  # beyond this many, rows add no experts worth counting

# The filter's state is the logs of the two prices, then of a factor for each small count of rows.
_COUNTS = 16
_NOISE = 0.1**2  # variance of the log of one step's time
_FACTOR = 0.15**2  # variance of the log of a factor
_KEPT = 0.998  # of that log, each step, so that a count which is not tried is forgiven


class Load(NamedTuple):
    """What a batch asks of the machine."""

    read: float  # bytes
    work: float  # multiply-adds
    rows: int = 0


class Prices(NamedTuple):
    """Seconds for a byte read, and for a multiply-add."""

    read: float = 1 / 30e9
    work: float = 1 / 120e9


# To start from. They differ most in how cheap a further row is.
CPU_PRICES, GPU_PRICES = Prices(), Prices(1 / 800e9, 1 / 40e12)
_FULL, _DISCOUNT = Prices(1, 1), Prices(GPU_PRICES.read / CPU_PRICES.read, GPU_PRICES.work / CPU_PRICES.work)


class CostCurve:
    """Reading and arithmetic overlap, so a step takes about the longer of the two: their 4-norm fits well.

    That serves any number of rows, at any depth, in any batch. Where trees are, a kernel's tiles may give the
    curve steps, so each small count of rows has a factor too. One Kalman filter follows prices and factors.
    """

    def __init__(self, plan: Plan, prices: Prices = CPU_PRICES, on_card: Container[Tensor] = ()) -> None:
        """A split model has the CPU's prices. Its ops `on_card` count for as much less as a GPU's are."""

        def worth(op: Op) -> Prices:
            return _DISCOUNT if op.out in on_card else _FULL

        self.prices, self.on_card = prices, on_card
        self.pinned = False
        self.clocked = self.priced = 0.0  # seconds in all passes so far: by the clock, and by the curve
        self._weight_bytes = _weight_bytes(plan, worth)
        self._row_work, self._logits_work = (
            sum(
                worth(op).work * w.rows * w.columns
                for op in plan.ops
                if op.out.selected == selected
                for w in op.matrices()
            )
            for selected in (False, True)
        )
        # For layers that are alike: the most positions that a row sees, and a position's bytes and work.
        self._reaches: list[tuple[float, float, float]] = []
        alike = Counter((op.cache.group, op.reach, op.out.width, worth(op)) for op in plan.ops_of(Attention))
        for (number, reach, width, share), layers in alike.items():
            group = plan.cache.paged[number]
            read = layers * group.page_bytes / PAGE / group.layers
            self._reaches.append((reach, share.read * read, share.work * layers * _ATTENTION * 2 * width))
        self._state_bytes = 0.0
        for op in plan.ops_of(Recurrent):
            state, share = plan.cache.states[op.group], worth(op)
            self._state_bytes += share.read * 2 * (state.nbytes // state.layers)  # read, and written back
            self._row_work += share.work * _RECURRENCE * state.value_heads * state.key_size * state.value_size
        self._filter, self._state = _new_filter(), [0.0] * (2 + _COUNTS)

    def load(self, segments: Iterable[tuple[int, int, int]]) -> Load:
        """For segments given as (positions before, rows, rows with logits)."""
        read, work, total = 0.0, 0.0, 0
        for start, rows, logits in segments:
            total += rows
            read += self._state_bytes
            for reach, each, _ in self._reaches:
                read += each * min(start, reach)
            work += (
                rows * (self._row_work + self._attention_work(start + rows / 2)) + logits * self._logits_work
            )
        return Load(read + self._weights_for(total), work, total)

    def more(self, load: Load, rows: int, depth: int) -> Load:
        """With this many more rows that want logits. In a mixture they read more experts."""
        total = load.rows + rows
        read = load.read + self._weights_for(total) - self._weights_for(load.rows)
        each = self._row_work + self._logits_work + self._attention_work(depth)
        return Load(read, load.work + rows * each, total)

    def seconds(self, read: float, work: float, rows: int = 0) -> float:
        reading, working = read * self.prices.read, work * self.prices.work
        reading, working = reading * reading, working * working  # no pow or hypot: their rounding varies
        factor = math.exp(self._state[rows + 1]) if 0 < rows <= _COUNTS else 1
        return _OVERHEAD + factor * math.sqrt(math.sqrt(reading * reading + working * working))

    def observe(self, load: Load, seconds: float, cold: bool = False) -> None:
        if not (self.pinned or cold) and seconds > 0:
            self._update(load, seconds)
        self.clocked += seconds
        self.priced += self.seconds(*load)

    def _update(self, load: Load, seconds: float) -> None:
        reading, working = (load.read * self.prices.read) ** 4, (load.work * self.prices.work) ** 4
        slopes = [
            reading / (reading + working),
            working / (reading + working),
            *[0.0] * _COUNTS,
        ]  # of log time
        error, before = math.log(seconds) - math.log(reading + working) / 4, self._state
        if 0 < load.rows <= _COUNTS:
            slopes[load.rows + 1] = 1
            error -= before[load.rows + 1]
        after = self._state = self._filter.update(slopes, error)
        read, work = self.prices
        self.prices = Prices(read * math.exp(after[0] - before[0]), work * math.exp(after[1] - before[1]))

    def _weights_for(self, rows: int) -> float:
        return self._weight_bytes[min(rows, len(self._weight_bytes) - 1)]

    def _attention_work(self, depth: float) -> float:
        work = 0.0
        for reach, _, each in self._reaches:
            work += each * min(depth, reach)
        return work


def _new_filter() -> Kalman:
    counts, kept = np.arange(_COUNTS), np.array([1, 1, *[_KEPT] * _COUNTS])
    prior = np.zeros((len(kept), len(kept)))
    prior[:2, :2] = 3**2 + 0.5 * np.eye(2)  # a machine may be far faster or slower, but mostly at both
    prior[2:, 2:] = _FACTOR * 0.7 ** abs(counts - counts[:, None])  # neighbours are alike
    drift = prior * (1 - np.outer(kept, kept))
    drift[:2, :2] = 0.04**2 + 0.005**2 * np.eye(2)  # a busy host, too, moves both prices together
    return Kalman(prior.tolist(), kept.tolist(), drift.tolist(), _NOISE)


def _weight_bytes(plan: Plan, worth: Callable[[Op], Prices]) -> list[float]:
    """By the count of rows. A row is taken to pick its experts at random, and each is read once."""
    mixtures: dict[float, float] = defaultdict(float)  # a row's bytes, by the share of experts that it skips
    for op in plan.ops_of(Experts):
        mixtures[1 - op.active / len(op.ups)] += worth(op).read * sum(x.nbytes for x in op.matrices())
    totals = [float(sum(worth(op).read * x.nbytes for op in plan.ops for x in op.matrices()))] * 2
    added = dict(mixtures)
    while added and len(totals) <= _MOST_ROWS:
        added = {left: size * left for left, size in added.items()}
        totals.append(totals[-1] + math.fsum(added.values()))
    return totals
