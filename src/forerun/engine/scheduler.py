"""Decides which rows run in each step, and who holds the cache's pages."""

import itertools
from bisect import bisect, insort
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.cache.disk.tier import StoredCache
from forerun.cache.prefix import PrefixCache
from forerun.engine.picture_queue import PictureQueue
from forerun.engine.restores import RestoreQueue
from forerun.engine.sequence import Event, Sequence
from forerun.errors import ForerunError, GpuMemoryError, UnavailableError
from forerun.runtime.costs import CostCurve
from forerun.runtime.runner import MAX_SEQUENCES
from forerun.speculate.tree import DraftContext

_SHARED = 8  # tokens in common that make it cheaper to wait a step for another sequence than to compute them
_OVERTAKES = 32  # times that smaller requests may pass one that is waiting for pages
_TURN = 4  # in one of this many steps, the oldest prompt goes before the shortest
_PAUSE = 0.5  # seconds that a step may take while a prompt runs beside sequences that are decoding
_SLOWDOWN = 1.5  # or this many times their own step, if that is longer
_LEAST_CHUNK = 8  # rows, whatever they cost, so that the prompt ends


class Work(NamedTuple):
    """A sequence's next `count` tokens, of which the last `wanted` need logits."""

    sequence: Sequence
    count: int  # type: ignore[assignment]  # hides tuple.count
    wanted: int

    @property
    def context(self) -> DraftContext | None:
        return self.sequence.context if self.sequence.pending == 1 and self.sequence.may_draft else None

    @property
    def extent(self) -> tuple[int, int, int]:
        return self.sequence.table.length, self.count, self.wanted


class Scheduler:
    """Both lists stay in order of arrival, and the youngest gives way, so the oldest request always ends."""

    def __init__(
        self,
        cache: PrefixCache,
        prefill_chunk: int,
        most_running: int = MAX_SEQUENCES,
        costs: CostCurve | None = None,
        disk: StoredCache | None = None,
    ) -> None:
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        self.cache = cache
        self.pictures: PictureQueue | None = None  # from the first picture on; any thread may set it
        self._chunk = prefill_chunk
        self.most_running = most_running
        self._costs = costs
        self._restores = RestoreQueue(disk, cache) if disk else None
        self._overtakes = 0
        self._ranks: dict[Sequence, int] = {}
        self._arrivals, self._prefills = itertools.count(), itertools.count(1)

    def add(self, sequence: Sequence) -> None:
        self._ranks[sequence] = next(self._arrivals)
        self.waiting.append(sequence)
        if self.pictures:
            self.pictures.confine(sequence)

    def next(self) -> list[Work]:
        """One row for each sequence that is decoding, and a chunk's worth for those with prompts to run."""
        if self.pictures:
            self.pictures.make_room(self.cache, self.running, self.waiting, self._preempt)
        for sequence in self.running + self.waiting:
            if sequence.cancelled:
                self.finish(sequence, None)
            elif sequence.result is not None and not self._held(sequence):
                self.finish(sequence, sequence.result)
        if self.waiting:
            self._admit()
        work, prefilling = [], []
        for sequence in self.running:  # preemption shortens the list from its end
            if sequence.pending > 1:
                prefilling.append(sequence)
            elif self._make_room(sequence):
                work.append(Work(sequence, 1, 1))
        if self.pictures:
            self.pictures.keep_for(prefilling)
        if self._restores:
            prefilling = self._restores.advance(prefilling, len(self.running), self._adopt)
        return work + self._prefill(prefilling, work) if prefilling else work

    def finish(self, sequence: Sequence, result: Event | None) -> None:
        # The pages go first: should that fail, the sequence is still listed, and its caller hears of it.
        self.release(sequence, keep=not isinstance(result, Exception))
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        del self._ranks[sequence]
        sequence.close()
        if result is not None:
            sequence.deliver(result)

    def release(self, sequence: Sequence, *, keep: bool = True) -> None:
        """Gives back its pages."""
        if self._restores:
            self._restores.release(sequence, keep)
        else:
            self.cache.release(sequence.table, keep=keep)

    def _held(self, sequence: Sequence) -> bool:
        """Whether its leader has yet to put their prompt in the cache."""
        leader = sequence.leader
        return leader is not None and leader.context is None and leader in self._ranks

    def _spare(self) -> NDArray[np.int64]:
        """Each pool's pages that are left once every running sequence has room for the tokens that it has."""
        return self.cache.room() - sum(self._missing(sequence) for sequence in self.running)

    def _missing(self, sequence: Sequence) -> NDArray[np.int64]:
        return self.cache.missing(sequence.table, sequence.keys, sequence.reusable)

    def _admit(self) -> None:
        spare, places = self._spare(), min(self.most_running, self.cache.most_tables) - len(self.running)
        first = True  # nobody before it has been passed over
        free = itertools.filterfalse(self._held, self.waiting)
        for sequence in list(itertools.islice(free, MAX_SEQUENCES)):
            if places <= 0 or (not first and self._overtakes >= _OVERTAKES):
                return
            if all((missing := self._missing(sequence)) <= spare):
                spare, places = spare - missing, places - 1
                if not sequence.open():
                    continue  # its place and its pages are kept for it
                self._overtakes = 0 if first else self._overtakes + 1
                self.waiting.remove(sequence)
                insort(self.running, sequence, key=self._ranks.__getitem__)
            else:
                first = False

    def _make_room(self, sequence: Sequence) -> bool:
        """Finds a slot for one more token. Short of pages, the youngest sequence gives its own back."""
        while not self._reserve(sequence, len(sequence.tokens)):
            if sequence.result is not None or self._preempt() is sequence:
                return False
        return True

    def _reserve(self, sequence: Sequence, slots: int) -> bool:
        return bool(self._allocating(sequence, lambda: self.cache.reserve(sequence.table, slots)))

    def _allocating(self, sequence: Sequence, take_pages: Callable[[], bool | None]) -> bool | None:
        """The system may refuse what the budget allows. Old prefixes then go, and after them this request."""
        for _ in range(2):
            try:
                return take_pages()
            except GpuMemoryError as error:
                failure: ForerunError = UnavailableError(str(error))
            except MemoryError:
                failure = ForerunError(
                    f"the system refused the memory to cache {len(sequence.tokens)} tokens; "
                    "free some memory, or send less at once"
                )
            self.cache.clear()
        sequence.result = failure
        return False

    def _preempt(self) -> Sequence:
        sequence = self.running.pop()
        sequence.stats.preemptions += sequence.table.length > 0
        self.release(sequence)
        insort(self.waiting, sequence, key=self._ranks.__getitem__)
        return sequence

    def _prefill(self, sequences: list[Sequence], decoding: list[Work]) -> list[Work]:
        """The shortest go first, so none waits behind a long prompt; the oldest has its turns, so it ends."""
        for sequence in sequences:
            self._adopt(sequence)  # a long prompt that is mostly cached is a short one
        ready, pictures = sequences, self.pictures
        if pictures:
            if pictures.take_turn(sequences, self._chunk_seconds(), alone=not decoding):
                return []
            ready = list(itertools.filterfalse(pictures.lacks, sequences))
        favoured = ready[0] if ready and not next(self._prefills) % _TURN else None
        rows = self._chunk
        work: list[Work] = []
        for sequence in sorted(ready, key=lambda x: 0 if x is favoured else x.pending):
            if rows <= 0:
                break
            follows = (self._about_to_compute(other.sequence, sequence) for other in work)
            if sequence.result is not None or any(follows):
                continue
            count = self._affordable(sequence, min(self._stretch(sequence), rows), decoding, work)
            if pictures:
                count = pictures.fit(sequence, count, first=not work)
            if count and self._reserve(sequence, sequence.table.length + count):
                work.append(_chunk(sequence, count))
                rows -= count
        stalled = not work and len(sequences) == len(self.running) and not (pictures and pictures.busy)
        if stalled and all(x.result is None for x in sequences):
            self._preempt()  # all hold part of their pages and wait for more
        return work

    def _chunk_seconds(self) -> float:
        """How long a prompt's chunk holds up the answers that are under way."""
        costs = self._costs
        return min(costs.seconds(*costs.load([(0, self._chunk, 0)])), _PAUSE) if costs else _PAUSE

    def _stretch(self, sequence: Sequence) -> int:
        """Its rows up to the next place where a recurrent state is to be kept."""
        start, ends = sequence.table.length, sequence.boundaries if self.cache.recurrent else ()
        return next((end - start for end in ends if end > start), sequence.pending)

    def _about_to_compute(self, leader: Sequence, follower: Sequence) -> bool:
        """Whether the leader, which runs in this step, is on its way to text that the follower could take."""
        start = follower.table.length
        end = start + _SHARED
        if self.cache.recurrent:
            ahead = (x for x in leader.boundaries if x >= end and x > leader.table.length)
            end = next(ahead, len(follower.tokens))
        if end > follower.reusable or leader.table.length >= end:
            return False
        ours, theirs = follower.keys, leader.keys
        return theirs[start:end] == ours[start:end] and theirs[:start] == ours[:start]

    def _affordable(self, sequence: Sequence, most: int, decoding: list[Work], chunks: list[Work]) -> int:
        """How many of its rows fit in this step, without a pause in the answers that are under way."""
        costs = self._costs
        if costs is None or not any(item.sequence.context for item in decoding):
            return most

        def seconds(work: list[Work]) -> float:
            return costs.seconds(*costs.load([item.extent for item in work]))

        allowed = max(_PAUSE, _SLOWDOWN * seconds(decoding))
        count = bisect(
            range(1, most + 1), allowed, key=lambda n: seconds([*decoding, *chunks, _chunk(sequence, n)])
        )
        return min(max(count, _LEAST_CHUNK - sum(item.count for item in chunks)), most)

    def _adopt(self, sequence: Sequence) -> None:
        table, before = sequence.table, sequence.table.length
        self._allocating(sequence, lambda: self.cache.adopt(table, sequence.keys, sequence.reusable))
        if not sequence.stats.preemptions:
            sequence.stats.cached_tokens += table.length - before


def _chunk(sequence: Sequence, count: int) -> Work:
    return Work(sequence, count, min(max(sequence.table.length + count - sequence.first_wanted, 0), count))
