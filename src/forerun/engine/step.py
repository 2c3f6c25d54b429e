"""One step of the one generation loop: schedule, draft, run, verify, commit."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter, sleep

from forerun.cache.disk.tier import DiskTier
from forerun.engine.commit import commit
from forerun.engine.results import Stats
from forerun.engine.rows import SequenceRows, segment, share_out
from forerun.engine.scheduler import Scheduler, Work
from forerun.engine.sequence import Sequence
from forerun.errors import GpuMemoryError, UnavailableError
from forerun.runtime.runner import Runner
from forerun.speculate.speculator import Speculator
from forerun.speculate.tree import NO_DRAFT, DraftTree

_log = logging.getLogger("forerun")
_NAP = 0.002  # seconds


class EngineCore:
    """The runner, the scheduler and the speculator, and the step that they take together."""

    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        speculator: Speculator | None = None,
        disk: DiskTier | None = None,
    ) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self.speculator = speculator
        self.disk = disk

    @property
    def busy(self) -> bool:
        return bool(
            self.scheduler.running or self.scheduler.waiting or (self.disk and self.disk.writer.behind)
        )

    def step(self) -> None:
        if work := self.scheduler.next():
            self._advance(work)
        elif self.scheduler.waiting or (self.busy and not self.scheduler.running):
            sleep(_NAP)  # their grammars are compiling, or the disk is behind
        if self.speculator and not self.scheduler.running:
            with self._guarded():
                self.speculator.release()  # there may be no next draft to notice who has left
        if self.disk:
            self.disk.writer.pump()

    def save_all(self, unfinished: list[Sequence]) -> None:
        """After the last step: hands the disk all that it has not had yet."""
        for sequence in unfinished:
            self.scheduler.release(sequence)
        if self.speculator:
            with self._guarded():
                self.speculator.release()
                if self.speculator.memory:
                    self.speculator.memory.save()

    def _advance(self, work: list[Work]) -> None:
        trees = self._draft(work)
        try:
            batch = self._run(work, trees)
        except GpuMemoryError as error:  # it spoils only these sequences' own pages and states
            for item in work:
                self.scheduler.finish(item.sequence, UnavailableError(str(error)))
            return
        for rows in batch:
            commit(rows, self.runner, self.scheduler)
        self._learn(batch)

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

    def _run(self, work: list[Work], trees: list[DraftTree]) -> list[SequenceRows]:
        segments = [segment(self.runner, item, tree) for item, tree in zip(work, trees, strict=True)]
        runner = self.runner
        if pictures := self.scheduler.pictures:
            segments = [pictures.placed(x, item.sequence) for x, item in zip(segments, work, strict=True)]
            if sum(len(x.tokens) for x in segments) > runner.capacity.rows:
                runner = pictures.tower.wide
        started = perf_counter()
        logits = runner.run(segments)
        for stats in _decoding(work):
            stats.target_seconds += perf_counter() - started
        return share_out(logits, work, trees)

    def _learn(self, batch: list[SequenceRows]) -> None:
        if self.speculator:
            with self._guarded():
                self.speculator.learn(batch[0].logits, [rows.first_logits for rows in batch])

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Drafting is optional, and changes nothing of the target's but its reserved pages."""
        try:
            yield
        except Exception as error:
            if self.speculator:
                self.speculator.stop()
            self.speculator = None
            _log.warning("drafting failed with %r; going on without it", error)


def _decoding(work: list[Work]) -> list[Stats]:
    return [item.sequence.stats for item in work if item.sequence.context]
