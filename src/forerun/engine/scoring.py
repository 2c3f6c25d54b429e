"""A request that only scores its text."""

from collections.abc import Callable, Iterator

from forerun.engine.sequence import Event, Sequence
from forerun.plan.batch import Logits
from forerun.sampling.sampler import check_finite
from forerun.speculate.tree import DraftTree
from forerun.speculate.verify import Draw


class Scoring(Sequence):
    """Reads off each next token's log-probability as the text runs, a chunk of rows at a time."""

    def __init__(self, text: list[int], deliver: Callable[[Event], None]) -> None:
        super().__init__(text[:-1], deliver)
        self.use_cache = False  # it needs every row's logits
        self._targets = text[1:]
        self._scores: list[float] = []
        if not self._targets:
            self.result = self._scores

    @property
    def first_wanted(self) -> int:
        return len(self._scores)

    def verify(self, tree: DraftTree, logits: Logits, first_row: int, count: int) -> Iterator[Draw]:
        targets = self._targets[len(self._scores) : len(self._scores) + count]
        return (Draw(token, first_row + i, None) for i, token in enumerate(targets))

    def commit(self, draw: Draw, logits: Logits) -> None:
        check_finite(logits, draw.row)
        self._scores.append(logits.whole.item(draw.row, draw.token) - logits.log_sums.item(draw.row))
        if len(self._scores) == len(self._targets):
            self.result = self._scores
