"""What guessing may cost. Time is priced in tokens: a second is worth what decoding would make of it."""

import math
from dataclasses import dataclass

from forerun.runtime.costs import CostCurve, Load

_HOPELESS = 0.9  # no guess is likelier than this often enough to pay for looking
_ALLOWANCE = 0.007  # of plain decoding's time, which drafting may lose
_GRANT = 1.5  # plain steps' time to start with, so that a few early misses stop nothing
_MOST_SAVED = 6  # plain steps' time that a good run may lay by for a bad one
_CREDIT = 0.35  # of a plain step, which rows may cost beyond what has been saved
_MEMORY = 0.95  # of the speed-up's running sums, each step


@dataclass(frozen=True)
class StepCost:
    """The prices of one step."""

    costs: CostCurve
    load: Load  # with no guesses
    row_work: float
    rate: float  # tokens a second
    plain_token: float  # seconds that a token takes undrafted
    funds: float  # seconds that guessed rows may add

    def seconds(self, rows: int) -> float:
        return self.costs.seconds(self.load.read, self.load.work + rows * self.row_work)

    def price(self, row: int) -> float:
        """The chance of acceptance at which one more guess, after `row` others, breaks even."""
        seconds = self.seconds(row + 1)
        if seconds - self.seconds(0) > self.funds:
            return math.inf
        return self.rate * (seconds - self.seconds(row))


class Budget:
    """Quotes each step, and keeps an account of the time that drafting has saved and lost.

    When the account is overdrawn, drafting rests until a small allowance has refilled it. So whatever the
    drafters do, they lose little more than that allowance. One large loss may be the system's doing, so debt
    has a limit, which doubles each time that it is reached.
    """

    def __init__(self, costs: CostCurve, vouched: bool) -> None:
        self._costs = costs
        self._balance, self._most_debt = _GRANT * (2 if vouched else 1), 1.0  # in plain steps
        self._plain, self._taken = 1.0, 1.0  # running sums of undrafted and of actual time, in plain steps

    @property
    def speedup(self) -> float:
        return max(self._plain / self._taken, 1)

    def step_cost(self, load: Load, depths: list[int]) -> StepCost:
        """For a batch of this load in which sequences at these depths are decoding."""
        costs = self._costs
        token = costs.seconds(*costs.load([(depth, 1, 1) for depth in depths])) / len(depths)
        funds = (self._balance + _CREDIT) * token * len(depths)
        return StepCost(
            costs, load, costs.row_work(sum(depths) // len(depths)), self.speedup / token, token, funds
        )

    def allows(self, cost: StepCost) -> bool:
        return self._balance >= 0 and cost.price(0) < _HOPELESS

    def settle(self, cost: StepCost, sequences: int, rows: int, accepted: int, draft_seconds: float) -> None:
        saved = accepted / sequences
        spent = (cost.seconds(rows) - cost.seconds(0) + draft_seconds) / (cost.plain_token * sequences)
        self._balance += saved - spent + _ALLOWANCE
        if self._balance > _MOST_SAVED:
            self._balance, self._most_debt = _MOST_SAVED, 1.0
        elif self._balance < -self._most_debt:
            self._balance, self._most_debt = -self._most_debt, 2 * self._most_debt
        self._plain = self._plain * _MEMORY + 1 + saved
        self._taken = self._taken * _MEMORY + 1 + min(spent, _MOST_SAVED)
