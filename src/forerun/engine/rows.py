"""Where a sequence lies in a batch: its pending tokens, the trunk, and then its tree of guesses."""

from collections.abc import Iterator
from typing import NamedTuple

from forerun.engine.scheduler import Work
from forerun.plan.batch import Outputs, Segment
from forerun.runtime.runner import Runner
from forerun.speculate.tree import DraftTree
from forerun.speculate.verify import Draw


class SequenceRows(NamedTuple):
    """One sequence's part of a batch that has run."""

    work: Work
    tree: DraftTree
    logits: Outputs  # the whole batch's
    first: int  # among all the batch's rows
    first_logits: int  # among those that have logits

    def verify(self) -> Iterator[Draw]:
        """The path that the target takes. It is lazy: each token is committed before the next is drawn."""
        sequence, _, wanted = self.work
        return sequence.verify(self.tree, self.logits, self.first_logits, wanted) if wanted else iter(())

    def kept(self, accepted: list[int]) -> list[int]:
        """The batch's rows that stay as text: the trunk's, then those of these guesses."""
        tree = self.first + self.work.count
        return [*range(self.first, tree), *(tree + node for node in accepted)]


def segment(runner: Runner, work: Work, tree: DraftTree) -> Segment:
    table = work.sequence.table
    trunk = work.sequence.tokens[table.length : table.length + work.count]
    return runner.segment(table, trunk + tree.tokens, tree.parents, work.wanted + len(tree))


def share_out(logits: Outputs, work: list[Work], trees: list[DraftTree]) -> list[SequenceRows]:
    batch, first, first_logits = [], 0, 0
    for item, tree in zip(work, trees, strict=True):
        batch.append(SequenceRows(item, tree, logits, first, first_logits))
        first += item.count + len(tree.tokens)
        first_logits += item.wanted + len(tree.tokens)
    return batch
