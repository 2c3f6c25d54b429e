"""One step of the one generation loop: schedule, draft, run, verify, commit."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from time import perf_counter, sleep

from forerun.engine.results import Stats
from forerun.engine.scheduler import Scheduler, Work
from forerun.errors import ForerunError
from forerun.plan.batch import Logits
from forerun.runtime.runner import Runner
from forerun.speculate.speculator import Speculator
from forerun.speculate.tree import NO_DRAFT, DraftTree
from forerun.speculate.verify import Draw

_log = logging.getLogger("forerun")
_NAP = 0.002  # seconds


class Engine:
    def __init__(self, runner: Runner, scheduler: Scheduler, speculator: Speculator | None = None) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self.speculator = speculator

    def step(self) -> None:
        if work := self.scheduler.next():
            self._advance(work)
        elif self.scheduler.waiting:
            sleep(_NAP)  # their grammars are compiling
        if self.speculator and not self.scheduler.running:
            with self._guarded():
                self.speculator.release()  # there may be no next draft to notice who has left

    def _advance(self, work: list[Work]) -> None:
        trees = self._draft(work)
        logits = self._run(work, trees)
        first_rows = [
            0,
            *accumulate(item.wanted + len(tree.tokens) for item, tree in zip(work, trees, strict=True)),
        ]
        row = 0  # of the batch
        for item, tree, first_row in zip(work, trees, first_rows, strict=False):
            path = item.sequence.verify(tree, logits, first_row, item.wanted) if item.wanted else iter(())
            self._commit(item, path, logits, row)
            row += item.count + len(tree)
        if self.speculator:
            with self._guarded():
                self.speculator.learn(logits, first_rows[:-1])

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Drafting is optional, and changes nothing of the target's but its reserved pages."""
        try:
            yield
        except Exception as error:
            self.speculator = None
            if mirror := self.runner.cache.pool.mirror:
                mirror.stop()
            _log.warning("drafting failed with %r; going on without it", error)

    def _draft(self, work: list[Work]) -> list[DraftTree]:
        trees = [NO_DRAFT] * len(work)
        if not self.speculator:
            return trees
        started = perf_counter()
        with self._guarded():
            trees = self.speculator.draft(work)
        for stats in _decoding(work):
            stats.draft_seconds += perf_counter() - started
        return trees

    def _run(self, work: list[Work], trees: list[DraftTree]) -> Logits:
        batch = []
        for (sequence, count, wanted), tree in zip(work, trees, strict=True):
            table = sequence.table
            tokens = sequence.tokens[table.length : table.length + count] + tree.tokens
            batch.append(self.runner.segment(table, tokens, tree.parents, wanted + len(tree)))
        started = perf_counter()
        logits = self.runner.run(batch)
        for stats in _decoding(work):
            stats.target_seconds += perf_counter() - started
        return logits

    def _commit(self, item: Work, path: Iterator[Draw], logits: Logits, row: int) -> None:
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
        table, tokens = sequence.table, sequence.tokens[start : trunk + len(kept)]
        if kept:
            cache.gather(table, trunk, kept)
        if logits.hits is not None or logits.hidden is not None:
            rows = [row + slot - start for slot in (*range(start, trunk), *kept)]
            if logits.hits is not None and item.wanted:  # rows that are only recomputed were counted before
                first = max(cache.exact_length(table), trunk - 1) - start
                sequence.count_hits(logits.hits[:, rows[first:]])
            if logits.hidden is not None and cache.pool.mirror:
                cache.pool.mirror.follow(table, tokens, logits.hidden[rows])
        cache.advance(table, tokens)
        if cache.recurrent and table.length in sequence.boundaries:
            cache.checkpoint(table)
        if sequence.result is not None:
            self.scheduler.finish(sequence, sequence.result)


def _decoding(work: list[Work]) -> list[Stats]:
    return [item.sequence.stats for item in work if item.sequence.subject]
