"""One step of the one generation loop: schedule, draft, run, verify, commit."""

from collections.abc import Iterator
from typing import Protocol

from forerun.engine.scheduler import Scheduler, Work
from forerun.errors import ForerunError
from forerun.plan.batch import Logits, Segment
from forerun.runtime.runner import Runner
from forerun.speculate.tree import NO_DRAFT, DraftTree
from forerun.speculate.verify import Draw


class Speculator(Protocol):
    def draft(self, work: list[Work]) -> list[DraftTree]:
        """A tree for each item, with the pages for its rows reserved."""


class Engine:
    def __init__(self, runner: Runner, scheduler: Scheduler, speculator: Speculator | None = None) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self.speculator = speculator

    def step(self) -> None:
        work = self.scheduler.next()
        if not work:
            return
        trees = self.speculator.draft(work) if self.speculator else [NO_DRAFT] * len(work)
        logits = self._run(work, trees)
        paths = self._verify(work, trees, logits)
        for item, path in zip(work, paths, strict=True):
            self._commit(item, path, logits)

    def _run(self, work: list[Work], trees: list[DraftTree]) -> Logits:
        batch = []
        for (sequence, count, wanted), tree in zip(work, trees, strict=True):
            table = sequence.table
            tokens = sequence.tokens[table.length : table.length + count] + tree.tokens
            batch.append(Segment(tokens, table.length, table.pages, tree.parents, wanted + len(tree.tokens)))
        return self.runner.backend.run(batch)

    def _verify(self, work: list[Work], trees: list[DraftTree], logits: Logits) -> list[Iterator[Draw]]:
        paths, row = [], 0
        for (sequence, _, wanted), tree in zip(work, trees, strict=True):
            paths.append(sequence.verify(tree, logits, row, wanted) if wanted else iter(()))
            row += wanted + len(tree.tokens)
        return paths

    def _commit(self, item: Work, path: Iterator[Draw], logits: Logits) -> None:
        """The only place where a token becomes real. They come one at a time, however many were guessed."""
        sequence, cache = item.sequence, self.runner.cache
        start = sequence.table.length
        trunk = start + item.count
        kept: list[int] = []  # the slots of the guesses that proved right
        try:
            for draw in path:
                sequence.commit(draw, logits)
                if sequence.result is not None:
                    break
                if draw.node is not None:
                    kept.append(trunk + draw.node)
        except ForerunError as error:
            self.scheduler.finish(sequence, error)
            return
        if kept:
            cache.gather(sequence.table, trunk, kept)
        cache.advance(sequence.table, sequence.tokens[start : trunk + len(kept)])
        if sequence.result is not None:
            self.scheduler.finish(sequence, sequence.result)
