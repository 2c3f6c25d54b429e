"""A user's own drafter, and the guard around it."""

import logging
import operator
from collections.abc import Mapping, Sequence
from heapq import nlargest
from typing import Protocol, runtime_checkable

from forerun.plan.batch import Logits
from forerun.speculate.drafters.base import CANDIDATES, InstantProposer
from forerun.speculate.tree import Node, Proposal

_log = logging.getLogger("forerun")


@runtime_checkable
class Drafter(Protocol):
    """Guesses tokens for `LLM(draft=...)`. Except under `specinfer`, it cannot change the text.

    It is called on the engine's thread, for every sequence. If it also has a method `learn(tokens, count)`,
    that is called after each step that it took part in, with the text so far, of which the last `count`
    tokens are new.
    """

    def guess(self, tokens: Sequence[int]) -> Mapping[int, float]:
        """Candidates for the token after `tokens`, which may end in earlier guesses, with their chances."""


class Custom(InstantProposer):
    trust = ((1, 0), (0.7, 0.7))

    def __init__(self, drafter: Drafter, vocabulary: int) -> None:
        self.name = type(drafter).__name__
        self._drafter: Drafter | None = drafter
        self._vocabulary = vocabulary

    def propose(self, node: Node) -> Proposal | None:
        if self._drafter is None:
            return None
        try:
            guesses = self._drafter.guess([*node.context.text, *node.path])
            if not isinstance(guesses, Mapping):
                raise TypeError(
                    f"guess returned {type(guesses).__name__}, not a mapping of token ids to chances"
                )
            chances = {operator.index(token): float(chance) for token, chance in guesses.items()}
            for token, chance in chances.items():
                if not (0 <= token < self._vocabulary and 0 <= chance <= 1):
                    raise ValueError(f"guess gave the token {token} a chance of {chance}")
        except BaseException as error:  # Ctrl-C never reaches this thread, so even an exit is the drafter's
            self._dismiss(error)
            return None
        tokens = nlargest(CANDIDATES, filter(chances.get, chances), key=chances.__getitem__)
        total = max(sum(chances[token] for token in tokens), 1)
        return Proposal(tokens, [chances[token] / total for token in tokens]) if tokens else None

    def learn(self, root: Node, rows: list[Node], logits: Logits, first_row: int) -> None:
        try:
            if learn := getattr(self._drafter, "learn", None):
                learn(list(root.context.text), len(root.context.tokens) - root.length)
        except BaseException as error:
            self._dismiss(error)

    def _dismiss(self, error: BaseException) -> None:
        self._drafter = None
        _log.warning("the drafter %s failed with %r; going on without it", self.name, error)
