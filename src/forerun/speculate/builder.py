"""The one tree builder: merges all drafters' offers, and keeps the guesses that are worth their rows."""

from dataclasses import dataclass
from heapq import heappop, heappush
from weakref import WeakKeyDictionary

from forerun.options import MAX_GUESSES
from forerun.speculate.budget import StepCost
from forerun.speculate.calibration import Calibration
from forerun.speculate.drafters.base import InstantProposer, Proposer
from forerun.speculate.drafters.grammar import Forced
from forerun.speculate.drafters.model_proposer import ModelProposer
from forerun.speculate.model_scheduler import ModelDraftScheduler
from forerun.speculate.tree import DraftContext, Node

_LEAST_VALUE = 0.02  # a guess is never cheaper than this, for the Python that it takes
_MOST_CERTAIN = 32  # rows in a step that go unpriced: they cannot lose, but the step must stay short
_STAGES = (0.04, 0.0)  # the least value of a guess, as a tree of fixed size fills


@dataclass(frozen=True)
class TreeShape:
    rows: int | None  # for each sequence, whatever they cost; None leaves it to the budget
    depth: int
    branches: int
    split: float  # the chance that a guess needs if it is not its parent's first

    def allows_below(self, node: Node) -> bool:
        """A guess at the sequence's last token would gain nothing: that one is drawn anyway."""
        return node.depth < self.depth and node.length + 1 < node.context.limit


class Builder:
    """Grows the batch's trees best first, so that all sequences compete for the same rows.

    The instant drafters grow a tree; a draft model is asked about those of its nodes that seem worth a pass;
    the tree is grown again from the better offers; and so on, until no pass would pay.
    """

    def __init__(self, proposers: list[Proposer], shape: TreeShape, coupled: bool) -> None:
        self._proposers = proposers
        self._shape = shape
        instant = [(i, x) for i, x in enumerate(proposers) if isinstance(x, InstantProposer)]
        self._instant = [(i, x) for i, x in instant if not isinstance(x, Forced)]
        self._forced = [(i, x) for i, x in instant if isinstance(x, Forced)]
        self.schedulers = [
            ModelDraftScheduler(i, proposer, coupled)
            for i, proposer in enumerate(proposers)
            if isinstance(proposer, ModelProposer)
        ]
        self._calibration = self._new_calibration()
        self._cold_calibrations: WeakKeyDictionary[DraftContext, Calibration] = WeakKeyDictionary()

    def build(self, roots: list[Node], cost: StepCost) -> list[Node]:
        """The guesses to verify, likeliest first."""
        schedulers = [scheduler for scheduler in self.schedulers if scheduler.enlisted]
        # A tree of fixed size starts with its likely nodes. Filled at once, it would be grown mostly from
        # weak guesses that the model's first answers then throw away.
        for least in _STAGES if self._shape.rows and schedulers else (0.0,):
            prices = [least] * (MAX_GUESSES + 1) if self._shape.rows else []
            pricing = None if self._shape.rows else cost
            while True:
                chosen, bar = self._choose(roots, cost, prices)
                open_nodes = [node for node in roots + chosen if node.ranked is not None]
                if not any(scheduler.consult(open_nodes, bar, pricing) for scheduler in schedulers):
                    break
        if self._shape.rows:
            return chosen
        certain = sum(node.value == 1 for node in chosen[:_MOST_CERTAIN])
        return chosen[: max(cost.best_count([node.value for node in chosen]), certain)]

    def certain(self, roots: list[Node]) -> list[Node]:
        """Only the guesses that cannot be wrong, for a step in which no others would pay."""
        chosen: list[Node] = []
        for node in roots:
            while len(chosen) < _MOST_CERTAIN and self._shape.allows_below(node) and self._is_forced(node):
                node = node.child(node.forced[0])
                chosen.append(node)
        return chosen

    def learn(self, root: Node) -> None:
        for node, truth in root.committed():
            if node.proposals and not node.forced:
                self._calibration_of(node.context).learn(node, truth)
                for scheduler in self.schedulers:
                    scheduler.learn(node, truth)

    def proposer_of(self, node: Node) -> str:
        """The drafter that was surest of this guess."""
        assert node.parent is not None
        claims = [
            (proposal.chances[proposal.tokens.index(node.token)], -i)
            for i, proposal in node.parent.proposals.items()
            if proposal and node.token in proposal.tokens
        ]
        return self._proposers[-max(claims)[1]].name

    def _choose(self, roots: list[Node], cost: StepCost, prices: list[float]) -> tuple[list[Node], float]:
        """The best nodes that the present offers give, and the value that a new one would have to beat."""
        shape = self._shape
        heap: list[tuple[float, int, int, Node]] = []  # (-value, order of arrival, rank, parent)
        chosen: list[Node] = []
        counts = dict.fromkeys((root.context for root in roots), 0)
        arrivals = 0

        def consider(parent: Node, rank: int) -> None:
            nonlocal arrivals
            if parent.ranked is None and shape.allows_below(parent):
                parent.ranked = self._rank(parent)
            if parent.ranked and rank < min(len(parent.ranked), shape.branches):
                chance = parent.ranked[rank][0]
                if not rank or chance >= shape.split:
                    arrivals += 1
                    heappush(heap, (-parent.value * chance, arrivals, rank, parent))

        for root in roots:
            consider(root, 0)
        while len(chosen) < MAX_GUESSES:
            if len(prices) == len(chosen):
                prices.append(max(cost.price(len(chosen)), _LEAST_VALUE))
            certain = heap and -heap[0][0] == 1 and len(chosen) < _MOST_CERTAIN
            if not certain and (not heap or -heap[0][0] <= prices[len(chosen)]):
                break
            value, _, rank, parent = heappop(heap)
            if counts[parent.context] != shape.rows:
                assert parent.ranked is not None
                node = parent.child(parent.ranked[rank][1])
                node.value = -value
                chosen.append(node)
                counts[node.context] += 1
                consider(node, 0)
                consider(parent, rank + 1)

        # A new node either takes a new row, or the place of the weakest.
        weakest = chosen[-1].value if chosen else 1
        if len(chosen) == (min(shape.rows * len(roots), MAX_GUESSES) if shape.rows else MAX_GUESSES):
            return chosen, weakest
        return chosen, min(prices[len(chosen)], weakest)

    def _rank(self, node: Node) -> list[tuple[float, int]]:
        if not node.proposals and not self._is_forced(node):
            node.proposals = {i: node.sift(proposer.propose(node)) for i, proposer in self._instant}
        return [(1.0, node.forced[0])] if node.forced else self._calibration_of(node.context).rank(node)

    def _calibration_of(self, context: DraftContext) -> Calibration:
        if not context.cold:
            return self._calibration
        if context not in self._cold_calibrations:
            self._cold_calibrations[context] = self._new_calibration()
        return self._cold_calibrations[context]

    def _new_calibration(self) -> Calibration:
        return Calibration([x.trust for x in self._proposers], {x.index for x in self.schedulers})

    def _is_forced(self, node: Node) -> bool:
        if node.context.sampler.constraint:
            node.proposals.update(
                (i, proposal) for i, proposer in self._forced if (proposal := proposer.propose(node))
            )
        return bool(node.forced)
