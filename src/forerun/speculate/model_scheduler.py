"""When a draft model is worth asking, about which nodes, and how much of the prompt it should read."""

import math
from time import perf_counter

from forerun.speculate.budget import StepCost
from forerun.speculate.drafters.base import likeliest_draws
from forerun.speculate.drafters.model import LEAST_WINDOW
from forerun.speculate.drafters.model_proposer import CATCH_UP, ModelProposer
from forerun.speculate.tree import Node

_FIRST_STRETCH, _STRETCH = 32, 3  # an answer is expected to go on for this, plus this many times its length
_READING_SHARE = 0.2  # of the time that drafting is expected to save, which may go on reading the prompt
_PAUSE = 0.3  # seconds of reading in one step, while other sequences wait for it
_GOOD_LIFT = 0.35
_LIKELY = 0.5  # a first guess's usual chance: a pass whose best node needs more is not made
_MEMORY = 100  # trials that the lift remembers
_PROBE_SHARE = 0.003  # of the time, in which a model that seems useless gets another try


class ModelDraftScheduler:
    def __init__(self, index: int, model: ModelProposer, coupled: bool) -> None:
        self.index = index  # among the proposers
        self.spent = 0.0  # seconds in this step's passes, by the cost curve
        self.reading_seconds = 0.0  # in this step's catching up, by the clock
        self.stalled = 0.0  # seconds that this step's passes lost to page faults
        self.overread = 0.0  # seconds of that, by the cost curve, which it was not expected to repay
        self._model = model
        self._coupled = coupled
        self._lift, self._trials = model.promise, 4  # how often it alone has the first guess right
        self._unasked = float("inf")  # seconds of drafted steps since its last pass
        self._reading_left = math.inf  # seconds in this step, by the cost curve
        self._unaided: dict[Node, int | None] = {}  # the first guess after each node before it was asked
        self._unready: set[object] = set()  # sequences that it cannot read in this step

    def begin_step(self, cost: StepCost, alone: bool) -> None:
        self._reading_left = math.inf if alone else _PAUSE
        self._unasked += cost.seconds(0)
        self.spent = self.reading_seconds = self.stalled = self.overread = 0.0
        self._unaided.clear()
        self._unready.clear()

    def enlist(self, roots: list[Node]) -> bool:
        """Whether the model suits any of this step's sequences. It is asked about no others."""
        self._unready.update(root.context for root in roots if not self._model.suits(root.context))
        return len(self._unready) < len(roots)

    def consult(self, nodes: list[Node], bar: float, cost: StepCost | None) -> bool:
        """One pass, if it would pay; with no quote, if it could change the tree. `nodes` are best first."""
        nodes = [
            x for x in nodes if x not in self._unaided and x.context not in self._unready and x.value > bar
        ]
        nodes = list(filter(self._model.can_ask, nodes))
        if nodes and cost:
            nodes = self._worthwhile(nodes, bar, cost)
        elif nodes and nodes[0].parent and nodes[0].value * _LIKELY <= bar:
            return False
        if not nodes:
            return False
        for root in nodes:
            if not root.parent:
                self._catch_up(root, cost)
        nodes = [node for node in nodes if node.context not in self._unready]
        self._unaided.update((node, node.ranked[0][1] if node.ranked else None) for node in nodes)
        stalled = self._model.runner.costs.stalled
        for node, ids, values in self._model.ask(nodes):
            node.proposals[self.index] = likeliest_draws(node, ids, values, self._coupled)
            node.ranked = None
        self.stalled += self._model.runner.costs.stalled - stalled
        self._unready.update(node.context for node in nodes if self.index not in node.proposals)
        self._unasked = 0
        return True

    def learn(self, node: Node, truth: int) -> None:
        if (proposal := node.proposals.get(self.index)) and proposal.tokens and self._unaided[node] != truth:
            self._trials = min(self._trials + 1, _MEMORY)
            self._lift += ((proposal.tokens[0] == truth) - self._lift) / self._trials

    def _catch_up(self, root: Node, cost: StepCost | None) -> None:
        model, window, started = self._model, self._window(root, cost), perf_counter()
        before, each = model.tokens_read, self._token_seconds(root)
        if not model.catch_up(root, window, most=int(min(max(self._reading_left, 0) / each, CATCH_UP))):
            self._unready.add(root.context)
        self.reading_seconds += perf_counter() - started
        self.overread += max(model.tokens_read - before - window, 0) * each
        self._reading_left -= (model.tokens_read - before) * each

    def _token_seconds(self, root: Node) -> float:
        costs = self._model.runner.costs
        return (
            costs.load([(min(root.length, self._model.runner.context) // 2, 1, 0)]).work * costs.prices.work
        )

    def _worthwhile(self, nodes: list[Node], bar: float, cost: StepCost) -> list[Node]:
        """The first few nodes, as many as give the most tokens over what their pass costs."""
        costs = self._model.runner.costs
        read, work = costs.load(())
        gain, best, count, seconds = 0.0, 0.0, 0, 0.0
        for i, node in enumerate(nodes):
            if not node.parent:
                work += costs.row_work(0) * min(self._model.unread(node) or 1, 4) - costs.row_work(0)
            work += costs.row_work(min(node.length, self._model.runner.context))
            known = node.ranked[0][0] if node.ranked else 0
            hoped = known + (1 - known) * self._lift
            gain += max(node.value * hoped - max(node.value * known, bar), 0)
            if (net := gain - cost.rate * costs.seconds(read, work)) > best:
                best, count, seconds = net, i + 1, costs.seconds(read, work)
        if not count and not nodes[0].parent:
            probe = costs.seconds(*costs.load([(0, LEAST_WINDOW, 1)]))
            if self._unasked * _PROBE_SHARE > probe:
                count, seconds = 1, probe
        self.spent += seconds
        return nodes[:count]

    def _window(self, root: Node, cost: StepCost | None) -> int:
        """The whole text if the rest of the answer should repay reading it, and else nothing.

        A part is of little use: the draft's guesses get better about as slowly as the reading gets dearer.
        """
        if cost is None:
            return root.length
        written = root.length - root.context.prompt_length
        remaining = min(root.context.limit - root.length, _FIRST_STRETCH + _STRETCH * written)
        saving = remaining * (cost.plain_token - 1 / cost.rate) * min(self._lift / _GOOD_LIFT, 1)
        length = min(root.length, self._model.runner.context)
        return root.length if length * self._token_seconds(root) <= _READING_SHARE * saving else 0
