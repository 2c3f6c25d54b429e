"""The tokens that may still be drawn, as they pass from one sampler to the next."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.plan.batch import Logits

Ids = NDArray[np.int32]
Values = NDArray[np.float32]
# New logits for these ids, or for the whole row if it is given a slice. It leaves the old ones as they are.
Edit = Callable[[Values, Ids | slice], Values]


class Candidates:
    """At first a whole row, and after a cut a list.

    A row is read only when its best few, the head, cannot prove a result. Whether the candidates are a row
    or a list never depends on the head's length, so a sum over them always has the same order.
    """

    def __init__(self, ids: Ids, values: Values, row: Callable[[], Values] | None = None) -> None:
        self.ids, self.values = ids, values  # the list or the head: best first, ties to the lower id
        self.whole = row is not None
        self.scale = 1.0  # one over the temperature, by which no value has been multiplied
        self._read = row
        self._row: Values | None = None
        self._edits: list[Edit] = []  # that the row has yet to get
        self._floor = values[-1] if len(values) else np.inf  # nothing outside the head is above it

    @classmethod
    def of_row(cls, logits: Logits, row: int, prefilter: bool) -> "Candidates":
        head = slice(None if prefilter else 0)
        return cls(logits.top_ids[row, head], logits.top_values[row, head], lambda: logits.whole[row])

    def all_values(self) -> Values:
        """The row by token id, with -inf for a token that is out; or the list."""
        if not self.whole:
            return self.values
        if self._row is None:
            assert self._read
            self._row = self._read()
        while self._edits:
            self._row = self._edits.pop(0)(self._row, slice(None))
        return self._row

    def heads(self, least: int = 0) -> Iterator[bool]:
        """Makes the head ever longer, from `least` tokens on, and says each time whether that is all."""
        if not self.whole:
            yield True
            return
        if len(self.ids) >= max(least, 1):
            yield False
        row = self.all_values()
        count = least or 256
        while True:
            self.ids, self.values = _native.top_k(row, min(count, len(row)))
            self._floor = self.values[-1]
            yield bool(count >= len(row) or self._floor == -np.inf)
            count *= 8

    def odds(self) -> NDArray[np.float64]:
        """The head's probabilities, over the best one's."""
        return _native.odds(self.values, self.scale)

    def mass(self) -> float:
        """The sum of all candidates' odds. The head must not be empty."""
        if not self.whole:
            return total(self.odds())
        log_sum = _native.log_sum_exp(self.all_values(), self.scale)
        return _native.exp(log_sum - self.values.item(0) * self.scale)

    def edit(self, change: Edit, only_lowers: bool) -> None:
        if self.whole:
            self._edits.append(change)
            if not only_lowers:  # any token may have climbed into the head
                self.ids, self.values = self.ids[:0], self.values[:0]
        if len(self.ids):
            values = change(self.values, self.ids)
            # A candidate that sank to the floor may have been passed by a token from outside.
            proven = np.count_nonzero(values > (self._floor if self.whole else -np.inf))
            order = np.lexsort((self.ids, -values))[:proven]
            self.ids, self.values = self.ids[order], values[order]

    def remove(self, from_row: Callable[[Values], Values], staying: NDArray[np.bool_] | slice) -> None:
        """Takes tokens out with no cut, so a row stays a row. `staying` picks from the head."""
        self.ids, self.values = self.ids[staying], self.values[staying]
        if self.whole:
            self._edits.append(lambda row, _: from_row(row))

    def cut(self, kept: NDArray[np.intp] | slice) -> None:
        """Leaves these places of the head, and nothing else."""
        ids, values = self.ids[kept], self.values[kept]
        if values[-1] == -np.inf:
            ids, values = ids[values > -np.inf], values[values > -np.inf]
        self.ids, self.values, self.whole = ids, values, False

    def apply_scale(self) -> None:
        """For a penalty that comes after the temperature."""
        if self.scale != 1:
            scale, self.scale = np.float32(self.scale), 1.0
            self.edit(lambda values, _: values * scale, only_lowers=False)


def total(values: NDArray[np.float64]) -> float:
    """Added strictly in order, which NumPy's `sum` does not promise."""
    return float(values.cumsum()[-1])
