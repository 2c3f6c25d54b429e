"""A head that guesses a whole block in one pass, as DFlash and DSpark do."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ForerunError
from forerun.models import Head
from forerun.models.dflash import BlockHead
from forerun.models.dspark import BASE, STATE
from forerun.options import Options
from forerun.plan.batch import Capacity, Outputs, Segment
from forerun.plan.ops import HIDDEN, Input, Plan
from forerun.plan.passes import expose
from forerun.plan.shapes import PAGE
from forerun.runtime.runner import Model, Runner
from forerun.speculate.drafters.model_proposer import CATCH_UP, DRAFT_TOP_K, Answer, ModelProposer, answers
from forerun.speculate.head_cache import HeadCache
from forerun.speculate.tree import DraftContext, Node

_CONTEXT = Capacity(128, DRAFT_TOP_K)
_MARKOV = Capacity(16, DRAFT_TOP_K)  # few rows, since each holds whole logits three times


@dataclass
class _Block:
    """What one pass gave a sequence. Row d is for the token after any node of depth d."""

    ids: NDArray[np.int32]
    values: NDArray[np.float32]
    inputs: dict[str, NDArray[np.float32]]  # of the Markov head
    states: dict[Node | None, NDArray[np.float32]] = field(default_factory=dict)  # of a recurrent one


class BlockProposer(ModelProposer):
    """DFlash. A place has the same logits whatever is guessed before it, so a root's pass answers a tree."""

    vouched = True
    promise = 0.7

    def __init__(self, runner: Runner, head: BlockHead, cache: HeadCache) -> None:
        self.name = head.kind
        self.runner = runner
        self.block = head.size - (not head.anchor_guesses)
        self._head = head
        self._cache = cache
        self._blocks: dict[DraftContext, _Block] = {}

    def suits(self, context: DraftContext) -> bool:
        return not self._cache.stopped

    def can_ask(self, node: Node) -> bool:
        block = self._blocks.get(node.context)
        return node.parent is None or (block is not None and node.depth < len(block.ids))

    def rows(self, node: Node) -> int:
        return 0 if node.parent else self._head.size

    def catch_up(self, root: Node, window: int, most: int = CATCH_UP) -> bool:
        return not self._cache.stopped

    def ask(self, nodes: list[Node]) -> Iterator[Answer]:
        self._run_blocks([node for node in nodes if not node.parent])
        ready = [node for node in nodes if node.context in self._blocks and self.can_ask(node)]
        for node, ids, values in self._answers(ready):
            yield node, ids if self._head.ids is None else self._head.ids[ids], values

    def release(self, context: DraftContext) -> None:
        self._blocks.pop(context, None)

    def stop(self) -> None:
        self._cache.stop()
        self._blocks.clear()

    def _answers(self, nodes: list[Node]) -> Iterator[Answer]:
        for node in nodes:
            block = self._blocks[node.context]
            yield node, block.ids[node.depth], block.values[node.depth]

    def _inputs(self, outputs: Outputs, places: slice, rows: slice) -> dict[str, NDArray[np.float32]]:
        """What else a block must keep. Its places lie at `places` among the logits, and at `rows` in all."""
        return {}

    def _run_blocks(self, roots: list[Node]) -> None:
        self._cache.write([root.context.table for root in roots])
        for batch, asked in self._passes([] if self._cache.stopped else roots, self.runner.capacity.rows):
            outputs, place, row = self.runner.run(batch), 0, 0
            for segment, root in zip(batch, asked, strict=True):
                place, row = place + segment.logits, row + len(segment.tokens)
                places, rows = slice(place - segment.logits, place), slice(row - segment.logits, row)
                if np.isfinite(outputs.log_sums[places]).all():
                    best = outputs.top_ids[places].copy(), outputs.top_values[places].copy()
                    self._blocks[root.context] = _Block(*best, self._inputs(outputs, places, rows))

    def _segment(self, context: DraftContext, nodes: list[Node]) -> Segment | None:
        """The block lies in the slots past the text, and is cut short where the context or the pages end."""
        head, table, start = self._head, context.table, context.table.length
        end = min(start + head.size, self.runner.context)
        if not self.runner.cache.reserve(table, end):
            end = len(table.pages) * PAGE
        if (places := end - start - (not head.anchor_guesses)) < 1:
            return None
        tokens = [nodes[0].token, *[head.mask_token] * (end - start - 1)]
        return Segment(tokens, start, table.pages, [], places, spans=[(start, end)])


class MarkovProposer(BlockProposer):
    """DSpark. A node's own token corrects the logits of its place, at a small share of a block row's cost."""

    def __init__(self, runner: Runner, head: BlockHead, cache: HeadCache, markov: Plan) -> None:
        super().__init__(runner, head, cache)
        self._markov = runner.backend.companion(markov, _MARKOV, own_cache=True)
        self._state_size = next((op.size for op in markov.ops_of(Input) if op.name == STATE), 0)

    def can_ask(self, node: Node) -> bool:
        if not super().can_ask(node):
            return False
        return not (self._state_size and node.parent) or node.parent in self._blocks[node.context].states

    def _inputs(self, outputs: Outputs, places: slice, rows: slice) -> dict[str, NDArray[np.float32]]:
        hidden = {name: values[rows].copy() for name, values in outputs.named.items()}
        return {BASE: outputs.whole[places].copy(), **hidden}

    def _answers(self, nodes: list[Node]) -> Iterator[Answer]:
        for start in range(0, len(nodes), _MARKOV.rows):
            some = nodes[start : start + _MARKOV.rows]
            outputs = self._markov.run([self._row(node) for node in some])
            for row, node in enumerate(some if self._state_size else ()):
                self._blocks[node.context].states[node] = outputs.named[STATE][row : row + 1].copy()
            for node, ids, values in answers(outputs, some):
                yield node, ids.copy(), values.copy()

    def _row(self, node: Node) -> Segment:
        block = self._blocks[node.context]
        inputs = {name: values[node.depth : node.depth + 1] for name, values in block.inputs.items()}
        if self._state_size:
            inputs[STATE] = block.states.get(node.parent, np.zeros((1, self._state_size), np.float32))
        return Segment([node.token], 0, [], [], 1, inputs=inputs)


def models(name: str, head: Head, target: Model) -> list[Model]:
    """The target, which now gives back the hidden states that the head reads, and the head."""
    assert isinstance(head, BlockHead)
    plan = expose(target.plan, head.reads)
    if (given := plan.outputs[HIDDEN].width) != (read := head.context.ops_of(Input)[0].size):
        raise ForerunError(
            f"the head {name} reads {read} numbers a token, and those layers of {target.name} hold {given}; "
            "pick a head that was made for it"
        )
    companions = ((head.context, _CONTEXT), *([(head.markov, _MARKOV)] if head.markov else []))
    own = Model(name, head.plan, target.context, DRAFT_TOP_K, own_pages=False, companions=companions)
    return [replace(target, plan=plan), own]


def proposer(head: Head, runners: list[Runner], options: Options) -> ModelProposer:
    assert isinstance(head, BlockHead)
    target, own = runners
    cache = HeadCache(own.companion(head.context, _CONTEXT))
    cache.attach(target)
    return MarkovProposer(own, head, cache, head.markov) if head.markov else BlockProposer(own, head, cache)
