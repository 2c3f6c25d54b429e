"""Drafters that run a model. They are asked about many nodes at once: a pass reads all their weights."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from forerun.options import MAX_GUESSES
from forerun.plan.batch import Capacity, Logits, Segment
from forerun.plan.ops import Embed, Plan
from forerun.runtime.runner import Runner
from forerun.speculate.drafters.base import Proposer
from forerun.speculate.tree import ROOT, DraftContext, Node

DRAFT_TOP_K = 24
GUESSING = Capacity(MAX_GUESSES, DRAFT_TOP_K)  # of a plan that runs nothing but guesses
CATCH_UP = 2048  # tokens in one step, so that a step stays short

Answer = tuple[Node, NDArray[np.int32], NDArray[np.float32]]  # the best ids and logits after a node


def readable_tokens(plan: Plan) -> int:
    """How many ids it has embeddings for."""
    return min(op.table.rows for op in plan.ops_of(Embed))


@dataclass
class Asked:
    """The nodes that a drafter has run for one sequence in this step, as a tree in its cache."""

    slots: dict[Node, int] = field(default_factory=dict)  # numbered from the trunk's end
    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)

    def add(self, node: Node, token: int) -> None:
        self.slots[node] = len(self.tokens)
        self.tokens.append(token)
        self.parents.append(self.slots.get(node.parent, ROOT) if node.parent else ROOT)


class ModelProposer(Proposer, ABC):
    runner: Runner
    trust = ((1, 0), (0.75, -0.1))
    promise = 0.5  # how often it is first taken to be right where the instant drafters are not
    block = 1  # places that one pass guesses
    tokens_read = 0  # in catching up

    def suits(self, context: DraftContext) -> bool:
        """Whether it could pay at this sequence's depth."""
        return True

    def can_ask(self, node: Node) -> bool:
        """Whether the next pass could take this node."""
        return True

    def rows(self, node: Node) -> int:
        """What asking about this node adds to a pass. With none, the answer is at hand already."""
        return 1

    def restore(self, root: Node) -> bool:
        """Takes a step's share of what the disk cache has of the text. False while there is more."""
        return True

    def uncached(self, root: Node) -> int:
        """Tokens that it would have to read, to have seen the whole text."""
        return 0

    def revised(self) -> Iterator[Answer]:
        """Earlier answers of this step that the last `ask` has changed."""
        return iter(())

    def catch_up(self, root: Node, window: int, most: int = CATCH_UP) -> bool:
        """Reads what it must before it is asked about this root. False if it is not yet ready."""
        return True

    def ask(self, nodes: list[Node]) -> Iterator[Answer]:
        """An answer for each node that there is room for. Parents come before children."""
        for batch, asked in self._passes(nodes, self.runner.capacity.rows):
            yield from answers(self.runner.run(batch), asked)

    def learn(self, root: Node, rows: list[Node], logits: Logits, first_row: int) -> None:
        """By default it keeps nothing of the nodes that it ran."""
        self.release(root.context)

    def _passes(self, nodes: list[Node], rows: int) -> Iterator[tuple[list[Segment], list[Node]]]:
        by_context: dict[DraftContext, list[Node]] = {}
        for node in nodes:
            by_context.setdefault(node.context, []).append(node)
        batch: list[Segment] = []
        asked: list[Node] = []
        free = rows
        for context, own in by_context.items():
            if segment := self._segment(context, own):
                if free < len(segment.tokens):
                    yield batch, asked
                    batch, asked, free = [], [], rows
                batch.append(segment)
                asked += own
                free -= len(segment.tokens)
        if batch:
            yield batch, asked

    @abstractmethod
    def _segment(self, context: DraftContext, nodes: list[Node]) -> Segment | None:
        """Rows that fit one pass and end with these nodes' logits, or None if there is no room."""


def answers(logits: Logits, nodes: list[Node]) -> Iterator[Answer]:
    for row, node in enumerate(nodes):
        if math.isfinite(logits.log_sums.item(row)):
            yield node, logits.top_ids[row], logits.top_values[row]
