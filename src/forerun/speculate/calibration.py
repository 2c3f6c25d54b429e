"""From what drafters claim to the chance that the target agrees.

Its arithmetic rounds alike on every platform, so that drafting under pinned costs repeats anywhere.
"""

from math import fsum

from forerun._native import exp, log
from forerun.speculate.drafters.base import Trust
from forerun.speculate.tree import Node, Proposal

_RATE = 0.04
_LEAST = 1e-3  # of a chance, and of the chance that all of a drafter's candidates miss


class Calibration:
    """A multinomial logistic regression over a node's candidates and "none of them", learnt as text is made.

    A drafter adds `slope * log(chance / chance that it misses) + offset` to each token that it offers. Beside
    a draft model the others say less that is new, so there they have weights of their own.
    """

    def __init__(self, trusts: list[Trust], models: set[int]) -> None:
        self._weights = [[list(trust[beside_model]) for trust in trusts] for beside_model in (False, True)]
        self._models = models

    def rank(self, node: Node) -> list[tuple[float, int]]:
        """(chance, token), likeliest first."""
        weights = self._weights_for(node)
        odds: dict[int, float] = {}
        for drafter, proposal in node.proposals.items():
            if proposal:
                slope, offset = weights[drafter]
                offset -= slope * log(_miss(proposal))
                for token, chance in zip(*proposal, strict=True):
                    odds[token] = odds.get(token, 1.0) * exp(slope * log(chance + _LEAST) + offset)
        total = 1 + fsum(odds.values())
        return sorted([(value / total, token) for token, value in odds.items()], reverse=True)

    def learn(self, node: Node, truth: int) -> None:
        weights = self._weights_for(node)
        errors = {token: (token == truth) - chance for chance, token in node.ranked or self.rank(node)}
        for drafter, proposal in node.proposals.items():
            if proposal:
                pair, miss = weights[drafter], _miss(proposal)
                evidence = [log((chance + _LEAST) / miss) for chance in proposal.chances]
                slope = fsum(errors[token] * x for token, x in zip(proposal.tokens, evidence, strict=True))
                pair[0] = min(max(pair[0] + _RATE / 4 * slope, 0), 3)
                pair[1] = min(max(pair[1] + _RATE * fsum(errors[token] for token in proposal.tokens), -10), 5)

    def _weights_for(self, node: Node) -> list[list[float]]:
        return self._weights[not self._models.isdisjoint(node.proposals)]


def _miss(proposal: Proposal) -> float:
    return max(1 - fsum(proposal.chances), 0) + 10 * _LEAST
