"""A head as the drafter: one layer that reads the target's hidden states, as MTP and EAGLE-3 do."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ForerunError
from forerun.models import Head
from forerun.options import MAX_GUESSES, Options
from forerun.plan.batch import Segment
from forerun.plan.ops import HIDDEN
from forerun.plan.passes import expose
from forerun.runtime.runner import Model, Runner
from forerun.speculate.drafters.model_proposer import (
    CATCH_UP,
    DRAFT_TOP_K,
    GUESSING,
    Answer,
    Asked,
    ModelProposer,
    answers,
    readable_tokens,
)
from forerun.speculate.head_cache import ShiftedHeadCache
from forerun.speculate.tree import ROOT, DraftContext, Node


class HeadProposer(ModelProposer):
    """A root's row reads the target's hidden state, and a guess's what the head made of its parent."""

    vouched = True
    promise = 0.7

    def __init__(self, name: str, runner: Runner, plans: Head, cache: ShiftedHeadCache) -> None:
        self.name = name
        self.runner = runner
        self._cache = cache
        self._ids = plans.ids
        self._deeper = runner if plans.deeper is plans.plan else runner.companion(plans.deeper, GUESSING)
        self._asked: dict[DraftContext, Asked] = {}
        self._hidden: dict[Node, NDArray[np.float32]] = {}  # what this step's nodes left

    def can_ask(self, node: Node) -> bool:
        return node.parent is None or node.parent in self._hidden

    def catch_up(self, root: Node, window: int, most: int = CATCH_UP) -> bool:
        return self._cache.behind(root.context.table) is not None

    def ask(self, nodes: list[Node]) -> Iterator[Answer]:
        roots = [node for node in nodes if not node.parent]
        guesses = [node for node in nodes if node.parent in self._hidden]
        for runner, own in ((self.runner, roots), (self._deeper, guesses)):
            for batch, asked in self._passes(own, runner.capacity.rows):
                logits = runner.run(batch)
                rows, end = list[int](), 0
                for segment in batch:
                    end += len(segment.tokens)
                    rows += range(end - segment.logits, end)
                self._hidden.update(zip(asked, logits.named[HIDDEN][rows], strict=True))
                for node, ids, values in answers(logits, asked):
                    yield node, ids if self._ids is None else self._ids[ids], values

    def release(self, context: DraftContext) -> None:
        """Rows that came true are written again, from the target's own hidden states."""
        for node in self._asked.pop(context, Asked()).slots:
            self._hidden.pop(node, None)

    def stop(self) -> None:
        self._cache.stop()

    def _segment(self, context: DraftContext, nodes: list[Node]) -> Segment | None:
        if not nodes[0].parent:
            self._asked[context] = Asked({nodes[0]: ROOT})
            return self._cache.next_rows(context.table, nodes[0].token)
        asked = self._asked[context]
        start = len(context.tokens) + len(asked.tokens)
        if len(asked.tokens) + len(nodes) > MAX_GUESSES:
            return None
        if not self.runner.cache.reserve(context.table, start + len(nodes)):
            return None
        for node in nodes:
            asked.add(node, node.token)
        hidden = np.stack([self._hidden[node.parent] for node in nodes if node.parent])
        tokens = asked.tokens[-len(nodes) :]
        return Segment(tokens, start, context.table.pages, asked.parents, len(nodes), inputs={HIDDEN: hidden})


def models(name: str, head: Head, target: Model) -> list[Model]:
    """The target, which now gives back the hidden states that the head reads, and the head."""
    if (readable := readable_tokens(head.plan)) < target.plan.vocabulary:
        raise ForerunError(
            f"the head {name} reads {readable} tokens, and {target.name} has {target.plan.vocabulary}; "
            "pick a head that was made for it"
        )
    deeper = () if head.deeper is head.plan else ((head.deeper, GUESSING),)
    own = Model(name, head.plan, target.context, DRAFT_TOP_K, own_pages=False, companions=deeper)
    return [replace(target, plan=expose(target.plan, head.reads)), own]


def proposer(head: Head, runners: list[Runner], options: Options) -> ModelProposer:
    target, own = runners
    # Under specinfer a guess decides the text, so it must not depend on what was cached.
    cache = ShiftedHeadCache(own, whole_pages=options.verify == "specinfer" and not own.cache.recurrent)
    cache.attach(target)
    return HeadProposer(head.kind, own, head, cache)
