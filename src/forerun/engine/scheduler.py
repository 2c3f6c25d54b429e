"""Decides which rows run in each step, and who holds the cache's pages."""

import itertools
from bisect import insort
from typing import NamedTuple

from forerun.cache.prefix import PrefixCache
from forerun.engine.sequence import Event, Sequence
from forerun.runtime.runner import MAX_SEQUENCES
from forerun.speculate.tree import Subject

_SHARED = 8  # tokens in common that make it cheaper to wait a step for another sequence than to compute them
_OVERTAKES = 32  # times that smaller requests may pass one that is waiting for pages
_TURN = 4  # in one of this many steps, the oldest prompt goes before the shortest


class Work(NamedTuple):
    """A sequence's next `count` tokens, of which the last `wanted` need logits."""

    sequence: Sequence
    count: int  # type: ignore[assignment]  # hides tuple.count
    wanted: int

    @property
    def subject(self) -> Subject | None:
        return self.sequence.subject if self.sequence.pending == 1 else None

    @property
    def extent(self) -> tuple[int, int, int]:
        return self.sequence.table.length, self.count, self.wanted


class Scheduler:
    """Both lists stay in order of arrival, and the youngest gives way, so the oldest request always ends."""

    def __init__(self, cache: PrefixCache, prefill_chunk: int, most_running: int = MAX_SEQUENCES) -> None:
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        self._cache = cache
        self._chunk = prefill_chunk
        self._most_running = most_running
        self._overtakes = 0
        self._ranks: dict[Sequence, int] = {}
        self._arrivals, self._prefills = itertools.count(), itertools.count(1)

    def add(self, sequence: Sequence) -> None:
        self._ranks[sequence] = next(self._arrivals)
        self.waiting.append(sequence)

    def next(self) -> list[Work]:
        """One row for each sequence that is decoding, and a chunk's worth for those with prompts to run."""
        for sequence in [x for x in self.running + self.waiting if x.cancelled]:
            self.finish(sequence, None)
        if self.waiting:
            self._admit()
        work, prefilling = [], []
        for sequence in self.running:  # preemption shortens the list from its end
            if sequence.pending > 1:
                prefilling.append(sequence)
            elif self._make_room(sequence):
                work.append(Work(sequence, 1, 1))
        return work + self._prefill(prefilling) if prefilling else work

    def finish(self, sequence: Sequence, result: Event | None) -> None:
        # The pages go first: should that fail, the sequence is still listed, and its caller hears of it.
        self._cache.release(sequence.table, keep=not isinstance(result, Exception))
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        del self._ranks[sequence]
        if result is not None:
            sequence.deliver(result)

    def _spare(self) -> int:
        """Pages left once every running sequence has room for the tokens it already has."""
        return self._cache.available - sum(self._missing(sequence) for sequence in self.running)

    def _missing(self, sequence: Sequence) -> int:
        return self._cache.missing(sequence.table, sequence.tokens, sequence.first_wanted)

    def _admit(self) -> None:
        spare = self._spare()
        for sequence in self.waiting[:MAX_SEQUENCES]:
            first = sequence is self.waiting[0]
            if len(self.running) == self._most_running or (not first and self._overtakes >= _OVERTAKES):
                return
            if (missing := self._missing(sequence)) <= spare:
                spare -= missing
                self._overtakes = 0 if first else self._overtakes + 1
                self.waiting.remove(sequence)
                insort(self.running, sequence, key=self._ranks.__getitem__)

    def _make_room(self, sequence: Sequence) -> bool:
        """Finds a slot for one more token. Short of pages, the youngest sequence gives its own back."""
        while not self._cache.reserve(sequence.table, len(sequence.tokens)):
            if self._preempt() is sequence:
                return False
        return True

    def _preempt(self) -> Sequence:
        sequence = self.running.pop()
        sequence.stats.preemptions += sequence.table.length > 0
        self._cache.release(sequence.table)
        insort(self.waiting, sequence, key=self._ranks.__getitem__)
        return sequence

    def _prefill(self, sequences: list[Sequence]) -> list[Work]:
        """The shortest go first, so none waits behind a long prompt; the oldest has its turns, so it ends."""
        for sequence in sequences:
            self._adopt(sequence)  # a long prompt that is mostly cached is a short one
        favoured = None if next(self._prefills) % _TURN else sequences[0]
        rows = self._chunk
        work: list[Work] = []
        for sequence in sorted(sequences, key=lambda x: 0 if x is favoured else x.pending):
            if not rows:
                break
            if any(_about_to_compute(other.sequence, sequence) for other in work):
                continue
            count = min(sequence.pending, rows)
            end = sequence.table.length + count
            if self._cache.reserve(sequence.table, end):
                work.append(Work(sequence, count, min(max(end - sequence.first_wanted, 0), count)))
                rows -= count
        if not work and len(sequences) == len(self.running):
            self._preempt()  # all hold part of their pages and wait for more
        return work

    def _adopt(self, sequence: Sequence) -> None:
        before = sequence.table.length
        self._cache.adopt(sequence.table, sequence.tokens, sequence.first_wanted)
        if not sequence.stats.preemptions:
            sequence.stats.cached_tokens += sequence.table.length - before


def _about_to_compute(leader: Sequence, follower: Sequence) -> bool:
    """Whether the leader's rows in this step hold tokens that the follower could take in the next."""
    start = follower.table.length
    end = start + _SHARED
    if end > follower.first_wanted or leader.table.length >= end:
        return False
    return (
        leader.tokens[start:end] == follower.tokens[start:end]
        and leader.tokens[:start] == follower.tokens[:start]
    )
