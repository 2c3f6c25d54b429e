"""What a step costs on this machine, learnt from the steps themselves."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from forerun.plan.ops import Attention, Plan
from forerun.plan.shapes import PAGE

_OVERHEAD = 2e-4  # seconds of Python around a pass
_ATTENTION = 3  # attention multiplies floats, at about this many times the cost of a matmul's integers
_RECURRENCE = 3 * _ATTENTION  # a row fades, corrects and reads each number of a state
_MOST_IF_FAULTED = 1.2  # times the expected time. Fresh memory can stall a pass, but only once.
_NOISE = 0.1**2  # variance of the log of one step's time
_DRIFT_TOGETHER, _DRIFT_APART = 0.02**2, 0.005**2  # of the log of the two prices, each step


class Load(NamedTuple):
    """What a batch asks of the machine."""

    read: float  # bytes
    work: float  # multiply-adds


class Prices(NamedTuple):
    """Seconds for a byte read, and for a multiply-add."""

    read: float = 1 / 30e9
    work: float = 1 / 120e9


class CostCurve:
    """Reading and arithmetic overlap, so a step takes about the longer of the two: their 4-norm fits well.

    Only the two prices are unknown, and a Kalman filter on their logarithms follows them. That one curve
    serves any number of rows, at any depth, in any batch.
    """

    def __init__(self, plan: Plan) -> None:
        self.prices = Prices()
        self.pinned = False
        self.stalled = 0.0  # seconds so far that are put down to page faults
        self._weight_bytes = sum(weight.nbytes for weight in plan.matrices)
        self._row_work, self._logits_work = (
            sum(w.rows * w.columns for op in plan.ops if op.out.selected == selected for w in op.matrices())
            for selected in (False, True)
        )
        # For layers that are alike: the most positions that a row sees, and a position's bytes and work.
        self._reaches: list[tuple[float, float, float]] = []
        alike = Counter((op.cache.group, op.reach, op.out.width) for op in plan.ops_of(Attention))
        for (number, reach, width), layers in alike.items():
            group = plan.cache.paged[number]
            read = layers * group.page_bytes / PAGE / group.layers
            self._reaches.append((reach, read, layers * _ATTENTION * 2 * width))
        self._state_bytes = 0
        if state := plan.cache.state:
            self._state_bytes = 2 * plan.cache.state_bytes  # read, and written back
            self._row_work += (
                _RECURRENCE * state.layers * state.value_heads * state.key_size * state.value_size
            )
        self._variance = (1.0, 0.0, 1.0)  # of the read price, between the two, of the work price

    def load(self, segments: Iterable[tuple[int, int, int]]) -> Load:
        """For segments given as (positions before, rows, rows with logits)."""
        read, work = float(self._weight_bytes), 0.0
        for start, rows, logits in segments:
            read += self._state_bytes
            for reach, each, _ in self._reaches:
                read += each * min(start, reach)
            work += (
                rows * (self._row_work + self._attention_work(start + rows / 2)) + logits * self._logits_work
            )
        return Load(read, work)

    def row_work(self, depth: int) -> float:
        """What one more row with logits adds."""
        return self._row_work + self._logits_work + self._attention_work(depth)

    def _attention_work(self, depth: float) -> float:
        work = 0.0
        for reach, _, each in self._reaches:
            work += each * min(depth, reach)
        return work

    def seconds(self, read: float, work: float) -> float:
        reading, working = read * self.prices.read, work * self.prices.work
        reading, working = reading * reading, working * working  # no pow or hypot: their rounding varies
        return _OVERHEAD + math.sqrt(math.sqrt(reading * reading + working * working))

    def observe(self, load: Load, seconds: float, faulted: bool = False) -> None:
        if self.pinned or seconds <= 0:
            return
        if faulted and seconds > (most := _MOST_IF_FAULTED * self.seconds(*load)):
            self.stalled += seconds - most
            seconds = most
        reading, working = (load.read * self.prices.read) ** 4, (load.work * self.prices.work) ** 4
        share = reading / (reading + working)  # the slope of log time against the log of the read price
        a, ab, b = self._variance
        a, b = (x + _DRIFT_TOGETHER + _DRIFT_APART for x in (a, b))
        ab += _DRIFT_TOGETHER
        pull_a, pull_b = a * share + ab * (1 - share), ab * share + b * (1 - share)
        spread = pull_a * share + pull_b * (1 - share) + _NOISE
        # A step that the system interrupted counts as no more than two deviations.
        limit = 2 * math.sqrt(spread)
        error = max(min(math.log(seconds) - math.log(reading + working) / 4, limit), -limit) / spread
        self.prices = Prices(
            self.prices.read * math.exp(pull_a * error), self.prices.work * math.exp(pull_b * error)
        )
        self._variance = (
            a - pull_a * pull_a / spread,
            ab - pull_a * pull_b / spread,
            b - pull_b * pull_b / spread,
        )
