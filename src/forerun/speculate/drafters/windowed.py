"""The target as its own drafter, reading only the first and the last positions of its cache."""

from dataclasses import replace
from functools import cached_property

from forerun.options import MAX_GUESSES
from forerun.plan.batch import Segment
from forerun.plan.ops import Attention, Indexer, Plan
from forerun.runtime.costs import CostCurve
from forerun.runtime.runner import Runner
from forerun.speculate.drafters.model_proposer import GUESSING, Asked, ModelProposer
from forerun.speculate.tree import DraftContext, Node

_MOST_SHARE = 0.55  # of a plain step, which a pass may cost: beyond it, a chain of good guesses barely gains


def windowed(plan: Plan, size: int) -> Plan:
    ops = (
        replace(op, mask=replace(op.mask, window=size, prefix=size), picks=None)
        if isinstance(op, Attention) and not op.mask.window
        else op
        for op in plan.ops
        if not isinstance(op, Indexer)
    )
    return replace(plan, ops=tuple(ops))


class Windowed(ModelProposer):
    """It writes its nodes to the slots past the sequence's text, which the target's step then overwrites.

    The root is a node of its tree too, so it leaves a recurrent state as it was.
    """

    name = "window"
    promise = 0.75

    def __init__(self, target: Runner, window: int, unasked: bool) -> None:
        self._target, self._window, self._unasked = target, window, unasked
        self._asked: dict[DraftContext, Asked] = {}

    @cached_property
    def runner(self) -> Runner:  # type: ignore[override]
        """Made on first use."""
        target, plan = self._target, windowed(self._target.plan, self._window)
        costs = CostCurve(plan, target.costs.prices, target.costs.on_card)
        costs.pinned = target.costs.pinned
        return replace(target.companion(plan, GUESSING), costs=costs)

    def suits(self, context: DraftContext) -> bool:
        if not self._unasked:
            return True
        costs, seen, depth = self._target.costs, 2 * self._window, context.table.length
        if seen >= _MOST_SHARE * depth:
            return False
        own, plain = (costs.seconds(*costs.load([(positions, 1, 1)])) for positions in (seen, depth))
        return own < _MOST_SHARE * plain

    def release(self, context: DraftContext) -> None:
        self._asked.pop(context, None)

    def _segment(self, context: DraftContext, nodes: list[Node]) -> Segment | None:
        table, cache, asked = context.table, self.runner.cache, self._asked.setdefault(context, Asked())
        count = len(asked.tokens) + len(nodes)
        if count > MAX_GUESSES or not cache.reserve(table, table.length + count):
            return None
        first = 0 if cache.recurrent else len(asked.tokens)  # a recurrent layer keeps nothing of a tree
        for node in nodes:
            asked.add(node, node.token)
        start = table.length + first
        return self.runner.segment(table, asked.tokens[first:], asked.parents, len(nodes), start)
