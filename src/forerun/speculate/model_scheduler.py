"""When a draft model is worth asking, about which nodes, and how much of the prompt it should read."""

import logging
import math
from dataclasses import dataclass
from itertools import chain
from time import perf_counter

from forerun.speculate.budget import StepCost
from forerun.speculate.drafters.base import likeliest_draws
from forerun.speculate.drafters.model_proposer import CATCH_UP, ModelProposer
from forerun.speculate.tree import DraftContext, Node

_log = logging.getLogger("forerun")
_FIRST_STRETCH, _STRETCH = 32, 3  # an answer is expected to go on for this, plus this many times its length
_READING_SHARE = 0.2  # of the time that drafting is expected to save, which may go on reading the prompt
_PAUSE = 0.3  # seconds of reading in one step, while other sequences wait for it
_PRIOR_TRIALS = 4  # that a model's promise counts for
_MEMORY = 0.98  # of a sequence's trials, each step: a model that was given up is tried again in time


@dataclass
class _Record:
    """How a model has done on one sequence, in the places where the instant drafters were wrong."""

    hits: float = 0
    trials: float = 0


class ModelDraftScheduler:
    def __init__(self, index: int, model: ModelProposer, coupled: bool) -> None:
        self.index = index  # among the proposers
        self.model = model
        self.failed = False
        self.clocked = 0.0  # seconds in this step's passes
        self.charged = 0.0  # the same by their curve, less the reading that the answer is expected to repay
        self._coupled = coupled
        self._records: dict[DraftContext, _Record] = {}
        self._reading_left = math.inf  # seconds in this step, by the cost curve
        self._unaided: dict[Node, int | None] = {}  # the first guess after each node before it was asked
        self._unready: set[DraftContext] = set()  # sequences that it cannot read in this step

    def begin_step(self, roots: list[Node], alone: bool) -> None:
        self._reading_left = math.inf if alone else _PAUSE
        self.clocked = self.charged = 0.0
        self._unaided.clear()
        self._unready = {x.context for x in roots if self.failed or not self.model.suits(x.context)}
        self._records = {x.context: self._records.get(x.context) or _Record() for x in roots}
        for record in self._records.values():
            record.hits, record.trials = record.hits * _MEMORY, record.trials * _MEMORY

    @property
    def enlisted(self) -> bool:
        """Whether the model suits any of this step's sequences. It is asked about no others."""
        return len(self._unready) < len(self._records)

    def consult(self, nodes: list[Node], bar: float, cost: StepCost | None) -> bool:
        """One pass, if it would pay; with no quote, if it could change the tree. `nodes` are best first."""
        model = self.model
        nodes = [x for x in nodes if x not in self._unaided and x.context not in self._unready]
        nodes = [x for x in nodes if x.value > bar and model.can_ask(x)]
        if at_hand := [x for x in nodes if not model.rows(x)]:
            nodes = at_hand
        elif nodes and cost:
            nodes = self._worthwhile(nodes, bar, cost)
        elif nodes and nodes[0].parent and nodes[0].value * model.promise <= bar:
            return False
        if not nodes:
            return False
        costs = model.runner.costs
        clocked, priced = costs.clocked, costs.priced
        try:
            self._ask(nodes, cost)
        except Exception as error:  # the other drafters go on
            self.failed, self._unready = True, set(self._records)
            model.stop()
            _log.warning("the drafter %s failed with %r; going on without it", model.name, error)
        self.clocked += costs.clocked - clocked
        self.charged += costs.priced - priced
        return True

    def learn(self, node: Node, truth: int) -> None:
        if (proposal := node.proposals.get(self.index)) and proposal.tokens and self._unaided[node] != truth:
            record = self._records[node.context]
            record.hits += proposal.tokens[0] == truth
            record.trials += 1

    def _ask(self, nodes: list[Node], cost: StepCost | None) -> None:
        for root in nodes:
            if not root.parent:
                self._catch_up(root, cost)
        nodes = [node for node in nodes if node.context not in self._unready]
        self._unaided.update((node, node.ranked[0][1] if node.ranked else None) for node in nodes)
        for node, ids, values in chain([*self.model.ask(nodes)], self.model.revised()):
            node.proposals[self.index] = likeliest_draws(node, ids, values, self._coupled)
            node.ranked = None
        self._unready.update(node.context for node in nodes if self.index not in node.proposals)

    def _lift(self, context: DraftContext) -> float:
        """The chance that the model is right where the instant drafters are wrong."""
        record = self._records[context]
        return (record.hits + _PRIOR_TRIALS * self.model.promise) / (record.trials + _PRIOR_TRIALS)

    def _worthwhile(self, nodes: list[Node], bar: float, cost: StepCost) -> list[Node]:
        """The first few nodes, as many as give the most tokens over what their pass costs."""
        model, costs = self.model, self.model.runner.costs
        load, gain, best, count = costs.load(()), 0.0, 0.0, 0
        for i, node in enumerate(nodes, 1):
            load = costs.more(load, model.rows(node), min(node.length, model.runner.context))
            known = node.ranked[0][0] if node.ranked else 0
            hoped = known + (1 - known) * self._lift(node.context)
            unaided = aided = node.value
            for _ in range(model.block):
                unaided, aided = unaided * known, aided * hoped
                gain += max(aided - max(unaided, bar), 0)
            if (net := gain - cost.rate * costs.seconds(*load)) > best:
                best, count = net, i
        return nodes[:count]

    def _catch_up(self, root: Node, cost: StepCost | None) -> None:
        """The model reads the whole text if the rest of the answer should repay that, and else only its end.

        A middling part is of little use: guesses get better about as slowly as the reading gets dearer.
        """
        model, costs = self.model, self.model.runner.costs
        started = perf_counter()
        restored = model.restore(root)
        self.clocked += perf_counter() - started
        if not restored:
            self._unready.add(root.context)
            return
        each = costs.load([(min(root.length, model.runner.context) // 2, 1, 0)]).work * costs.prices.work
        whole = cost is None or model.uncached(root) * each <= _READING_SHARE * self._saving(root, cost)
        read, priced = model.tokens_read, costs.priced
        most = int(min(max(self._reading_left, 0) / each, CATCH_UP))
        if not model.catch_up(root, root.length if whole else 0, most):
            self._unready.add(root.context)
        self._reading_left -= (model.tokens_read - read) * each
        if whole:
            self.charged -= costs.priced - priced

    def _saving(self, root: Node, cost: StepCost) -> float:
        """Seconds that the model is expected to save in the rest of this answer."""
        written = root.length - root.context.prompt_length
        remaining = min(root.context.limit - root.length, _FIRST_STRETCH + _STRETCH * written)
        merit = min(self._lift(root.context) / self.model.promise, 1)
        return remaining * (cost.plain_token - 1 / cost.rate) * merit
