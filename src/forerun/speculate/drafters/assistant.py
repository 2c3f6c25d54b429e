"""An assistant as the drafter: a head that reads the target's keys and values, and has none of its own."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from forerun.cache.observer import CacheObserver
from forerun.cache.table import PageTable
from forerun.errors import ForerunError
from forerun.models import Head
from forerun.options import Options
from forerun.plan.batch import Segment
from forerun.plan.ops import HIDDEN
from forerun.plan.shapes import PAGE
from forerun.runtime.costs import CostCurve
from forerun.runtime.runner import KeptRows, Model, Runner
from forerun.speculate.drafters.model_proposer import GUESSING, Answer, ModelProposer, answers
from forerun.speculate.tree import DraftContext, Node


class LastStates(CacheObserver):
    """The target's hidden state at the last cached token of each sequence, kept from every step."""

    def __init__(self) -> None:
        self.of: dict[PageTable, NDArray[np.float32]] = {}

    def follow(self, kept: KeptRows) -> None:
        if kept.answered:
            self.of[kept.table] = kept.outputs.named[HIDDEN][kept.last_logits].copy()
        else:
            self.leaving(kept.table)

    def leaving(self, table: PageTable) -> None:
        self.of.pop(table, None)


class AssistantProposer(ModelProposer):
    """Every node reads the cached text from its last slot, and knows its path only by its parent's state."""

    vouched = True
    promise = 0.7

    def __init__(self, name: str, runner: Runner, last: LastStates) -> None:
        self.name = name
        self.runner = runner
        self._last = last
        self._hidden: dict[DraftContext, dict[Node, NDArray[np.float32]]] = {}  # what this step's nodes left

    def can_ask(self, node: Node) -> bool:
        if node.parent:
            return node.parent in self._hidden.get(node.context, ())
        return node.context.table in self._last.of

    def ask(self, nodes: list[Node]) -> Iterator[Answer]:
        nodes, rows = list(filter(self.can_ask, nodes)), self.runner.capacity.rows
        for start in range(0, len(nodes), rows):
            asked = nodes[start : start + rows]
            outputs = self.runner.run([self._segment(node.context, [node]) for node in asked])
            for node, state in zip(asked, outputs.named[HIDDEN], strict=False):
                self._hidden.setdefault(node.context, {})[node] = state.copy()
            yield from answers(outputs, asked)

    def release(self, context: DraftContext) -> None:
        self._hidden.pop(context, None)

    def _segment(self, context: DraftContext, nodes: list[Node]) -> Segment:
        """Of one node, since a segment's rows lie in different slots. It writes nothing to the cache."""
        (node,), table = nodes, context.table
        hidden = self._hidden[context][node.parent] if node.parent else self._last.of[table]
        segment = self.runner.segment(table, [node.token], logits=1, start=table.length - 1)
        return segment._replace(inputs={HIDDEN: hidden[None]})


def models(name: str, head: Head, target: Model) -> list[Model]:
    """Only the target, which now gives back its last hidden state and has the assistant as a companion."""
    for window in (group.window for group in target.plan.cache.paged if group.window):
        if window % PAGE == 1:  # only then may the last cached row see a page that has been freed
            raise ForerunError(f"the assistant {name} cannot read a sliding window of {window} tokens")
    # Only for rows with logits, so that a prompt's others still skip the layers that share a cache.
    plan = replace(target.plan, outputs={**target.plan.outputs, HIDDEN: target.plan.marks[head.reads[0]]})
    return [replace(target, plan=plan, companions=(*target.companions, (head.plan, GUESSING)))]


def proposer(head: Head, runners: list[Runner], options: Options) -> ModelProposer:
    target, last = runners[0], LastStates()
    target.cache.pool.observer = last
    target.readers.append(last.follow)
    own = target.companion(head.plan, GUESSING)
    return AssistantProposer(head.kind, replace(own, costs=CostCurve(own.plan, target.costs.prices)), last)
