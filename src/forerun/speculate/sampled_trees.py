"""Trees for `specinfer`. The shape is fixed first and then filled with samples, so neither the values drawn
nor the clock can bias it, and a seed repeats."""

from heapq import heappop, heappush

from forerun import _native
from forerun.speculate.builder import TreeShape
from forerun.speculate.drafters.base import InstantProposer, Proposer, shortlist
from forerun.speculate.drafters.grammar import Forced
from forerun.speculate.drafters.model_proposer import ModelProposer
from forerun.speculate.specinfer import sample_trials
from forerun.speculate.tree import Node, Proposal, SampledGuess

_DEFAULT_ROWS = 4
_FIRST, _SECOND = 0.68, 0.12  # how often a first child and a second are accepted
_FALL = 0.4  # and each later one, against the one before

Place = tuple[int, ...]  # a node of the shape, as the ranks on the way to it
Filled = dict[Node, tuple[str, list[SampledGuess]]]  # by parent: who filled it, and the trials to make there


class SampledTrees:
    """One drafter fills a node: the draft model if there is one, else the first that has an offer."""

    def __init__(self, proposers: list[Proposer], shape: TreeShape) -> None:
        self._shape = shape
        self._fans = _fans(shape)
        self.rows = sum(self._fans.values())  # the most in one tree
        self._model = next((proposer for proposer in proposers if isinstance(proposer, ModelProposer)), None)
        self._forced = next((proposer for proposer in proposers if isinstance(proposer, Forced)), None)
        self._instant = [x for x in proposers if isinstance(x, InstantProposer) and x is not self._forced]

    def build(self, roots: list[Node]) -> tuple[list[Node], Filled]:
        """The guesses, and how their parents were filled."""
        chosen: list[Node] = []
        filled: Filled = {}
        level: dict[Node, Place] = dict.fromkeys(roots, ())
        while level := {
            x: place for x, place in level.items() if place in self._fans and self._shape.allows_below(x)
        }:
            below: dict[Node, Place] = {}
            for node, (name, proposal) in self._distributions(list(level)).items():
                filled[node] = name, sample_trials(proposal, node.key, self._fans[level[node]])
                for rank, trial in enumerate(filled[node][1]):
                    below.setdefault(node.child(trial.token), (*level[node], rank))
            chosen += below
            level = below
        return chosen, filled

    def _distributions(self, nodes: list[Node]) -> dict[Node, tuple[str, Proposal]]:
        found = {}
        for node in nodes:
            if self._forced and (proposal := self._forced.propose(node)):
                found[node] = self._forced.name, proposal
        if model := self._model:
            ready = [x for x in nodes if x.parent or model.catch_up(x, x.length, most=x.length)]
            for node, ids, values in model.ask(ready):
                sampler = node.context.sampler
                ids, values = shortlist(node, ids, values)
                if node in found or not len(ids):
                    continue  # it was asked all the same, since its children are read after it
                odds = [1.0] if sampler.greedy else _native.odds(values, sampler.scale).tolist()
                if odds[0] > 0:  # not so if a bias has banned every candidate
                    found[node] = model.name, Proposal(ids[: len(odds)].tolist(), odds)
            return found
        for node in nodes:
            for proposer in () if node in found else self._instant:
                if (proposal := node.sift(proposer.propose(node))) and proposal.tokens:
                    found[node] = proposer.name, Proposal(proposal.tokens[:1], [1.0])
                    break
        return found


def _fans(shape: TreeShape) -> dict[Place, int]:
    """How many children each place has, in the tree that is best at the usual rates of acceptance."""
    fans: dict[Place, int] = {}
    heap: list[tuple[float, Place, float]] = [(-_FIRST, (0,), 1.0)]  # (-value, place, its parent's value)
    for _ in range(shape.rows or _DEFAULT_ROWS):
        if not heap:
            break
        value, place, above = heappop(heap)
        fans[place[:-1]] = place[-1] + 1
        if len(place) < shape.depth:
            heappush(heap, (value * _FIRST, (*place, 0), -value))
        chance = _SECOND * _FALL ** place[-1]
        if place[-1] + 1 < shape.branches and chance >= shape.split:
            heappush(heap, (-above * chance, (*place[:-1], place[-1] + 1), above))
    return fans
