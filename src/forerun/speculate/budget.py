"""What guessing may cost. Time is priced in tokens: a second is worth what decoding would make of it."""

import math
from collections import deque
from dataclasses import dataclass, field
from statistics import median_low

from forerun.runtime.costs import CostCurve, Load

_ALLOWANCE = 0.008  # of plain decoding's time, which drafting may lose
_GRANT = 1.5  # plain steps' time to start with, so that a few early misses stop nothing
_MOST_SAVED = 12  # plain steps' time that a good run may lay by for a bad one
_MEMORY = 0.95  # of the speed-up's running sums, each step
_UNCHECKED = 256  # drafted steps in a row, after which a plain one shows what they are set against
_AHEAD = 4  # rows over which the price of a step in the curve may be spread


@dataclass(frozen=True)
class StepCost:
    """The prices of one step."""

    costs: CostCurve
    load: Load  # with no guesses
    plain: Load  # nor any prompt
    depth: int  # of its sequences, on average
    rate: float  # tokens a second
    plain_token: float  # seconds that a token takes undrafted
    funds: float  # seconds that guessed rows may add
    _seconds: list[float] = field(default_factory=list)

    def seconds(self, guesses: int) -> float:
        """More rows never take less time, whatever noise has done to the curve."""
        known = self._seconds
        while len(known) <= guesses:
            seconds = self.costs.seconds(*self.costs.more(self.load, len(known), self.depth))
            known.append(max(seconds, known[-1]) if known else seconds)
        return known[guesses]

    def price(self, others: int) -> float:
        """The least chance of acceptance at which one more guess, after this many others, could pay."""
        before = self.seconds(others)
        if others and self.seconds(others + 1) - self.seconds(0) > self.funds:
            return math.inf
        return self.rate * min((self.seconds(others + n) - before) / n for n in range(1, _AHEAD + 1))

    def best_count(self, values: list[float]) -> int:
        """How many of these guesses, from the first, gain the most."""
        gains, total = [-self.rate * self.seconds(0)], 0.0
        for count, value in enumerate(values, 1):
            total += value
            gains.append(total - self.rate * self.seconds(count))
        return gains.index(max(gains))


class Budget:
    """Quotes each step, and keeps an account of the time that drafting has saved and lost.

    Drafting stakes no more than the account holds. When that is overdrawn, it rests until a small allowance
    has refilled it, so whatever the drafters do, they lose little more than the allowance. Passes are charged
    by their curves, and Python by its median, so a stalling host is not held against drafting.
    """

    def __init__(self, costs: CostCurve) -> None:
        self._costs = costs
        self._balance = _GRANT  # in plain steps
        self._plain, self._taken = 1.0, 1.0  # running sums of undrafted and of actual time, in plain steps
        self._drafted, self._most_drafted = 0, 1  # steps since the last plain one
        self._python = deque([0.0] * 2, maxlen=5)  # seconds in the latest drafted steps

    @property
    def resting(self) -> bool:
        return self._balance < 0 or (self._drafted >= self._most_drafted and not self._costs.pinned)

    def vouch(self) -> None:
        """For a drafter that is known to suit the target, so that its early misses are only bad luck."""
        self._balance = max(self._balance, 3 * _GRANT)

    def step_cost(self, load: Load, depths: list[int]) -> StepCost:
        """For a batch of this load in which sequences at these depths are decoding."""
        costs = self._costs
        plain = costs.load([(depth, 1, 1) for depth in depths])
        step = costs.seconds(*plain)
        rate = max(self._plain / self._taken, 1) * len(depths) / step
        return StepCost(
            costs, load, plain, sum(depths) // len(depths), rate, step / len(depths), self._balance * step
        )

    def python_seconds(self, clocked: float) -> float:
        """What to charge for a step whose drafting took this long outside of passes."""
        self._python.append(clocked)
        return median_low(self._python)

    def settle(self, cost: StepCost, sequences: int, rows: int, accepted: int, draft_seconds: float) -> None:
        if not rows and self._drafted >= self._most_drafted:
            self._most_drafted = min(4 * self._most_drafted, _UNCHECKED)
        self._drafted = self._drafted + 1 if rows else 0
        saved = accepted / sequences
        costs, load = cost.costs, cost.load  # the curve has learnt from this very step
        added = max(costs.seconds(*costs.more(load, rows, cost.depth)) - costs.seconds(*load), 0)
        spent = (added + draft_seconds) / costs.seconds(*cost.plain)
        self._balance = min(self._balance + saved - spent + _ALLOWANCE, _MOST_SAVED)
        self._plain = self._plain * _MEMORY + 1 + saved
        self._taken = self._taken * _MEMORY + 1 + spent
