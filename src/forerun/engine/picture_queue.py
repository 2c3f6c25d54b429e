"""Which picture is encoded in which step, and how its rows reach the chunks of a prompt.

- A picture is encoded when a chunk lacks it, after the cache has given what it can, and once for all requests
  that lack it. The latest pictures' rows are kept, in case one comes again after other text.
- Encoding takes the place of a chunk, for as long as one would and at most half a second. It alternates with
  other prompts' chunks, and is dropped once no request waits for it.
- A chunk never ends inside a span whose rows see each other: it stops before, or grows and runs on a wider
  companion of the model. A cached prefix may end inside one, since its rows saw the whole picture.
- A chunk with pictures states each row's position. After them, a page table's `shift` carries the difference
  from the slots into decoding and trees.
"""

from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from forerun.cache.prefix import PrefixCache
from forerun.engine.pictures import PlacedPicture
from forerun.engine.sequence import Sequence
from forerun.errors import ForerunError, UnavailableError
from forerun.plan.batch import Segment
from forerun.plan.blocks import Floats
from forerun.runtime.tower import Slices, TowerRoom, VisionTower, kept_rows, longest_span

_PATIENCE = 0.02  # seconds that a step with nothing else to do waits for the tower's other thread

_Name = tuple[int, Hashable]  # a picture's key, and the request that keeps its rows to itself, or None


@dataclass
class _PictureJob:
    name: _Name
    slices: Slices[Floats]
    seconds: float = 0.0
    awaited: "Future[Any] | None" = None


class PictureQueue:
    """A picture is encoded once a prompt's next chunk needs it, so one in a cached prefix never is."""

    def __init__(self, tower: VisionTower, room: TowerRoom, chunk: int) -> None:
        self.tower, self.room = tower, room
        self._has_room = False  # until the cache has shrunk
        self._chunk = chunk
        self._rows: dict[_Name, Floats] = {}  # the least recently used first
        self._job: _PictureJob | None = None
        self._had_turn = False

    @property
    def busy(self) -> bool:
        return self._job is not None

    def forget(self) -> None:
        """Drops the rows that it has kept, so that a benchmark can start cold."""
        self._rows.clear()

    def make_room(
        self,
        cache: PrefixCache,
        running: list[Sequence],
        waiting: list[Sequence],
        preempt: Callable[[], object],
    ) -> None:
        """Shrinks the cache for the tower, once no running sequence is longer than the context left."""
        if not self._has_room and all(len(x.tokens) <= self.room.context for x in running):
            while not cache.shrink(self.room.limits, longest_span(self.tower.vision)):
                preempt()
            self._has_room = True
            for sequence in running + waiting:
                self.confine(sequence)

    def confine(self, sequence: Sequence) -> None:
        if self._has_room:
            sequence.confine(self.room.context)

    def keep_for(self, sequences: list[Sequence]) -> None:
        """Drops the work, and the unshared rows, of those who have left. These have prompts to run."""
        if self._job and not any(self._lacked(x) == self._job.name for x in sequences):
            self._job = None
        owners = {None, *map(_owner, sequences)}
        for name in [name for name in self._rows if name[1] not in owners]:
            del self._rows[name]

    def lacks(self, sequence: Sequence) -> bool:
        return self._lacked(sequence) is not None

    def take_turn(self, sequences: list[Sequence], seconds: float, alone: bool) -> bool:
        """Encodes for about so long, in place of this step's chunk. It alternates with other prompts."""
        self.keep_for(sequences)
        ready = [x for x in sequences if not self.lacks(x)]
        had_turn, self._had_turn = self._had_turn, False
        if (ready and had_turn) or not (job := self._job or self._start(sequences, ready)):
            return False
        if job.awaited and not wait([job.awaited], _PATIENCE if alone and not ready else 0).done:
            return False
        wanting = [x for x in sequences if self._lacked(x) == job.name]
        self._had_turn, started = True, perf_counter()
        self.tower.deadline = started + seconds
        try:
            job.awaited = next(job.slices)
            job.seconds += perf_counter() - started
        except StopIteration as end:
            self._job, self._rows[job.name] = None, end.value
            wanting[0].stats.pictures_encoded += 1
            wanting[0].stats.picture_seconds += job.seconds + perf_counter() - started
        except Exception as error:  # the tower shares no state with the model, which can go on
            self._job = None
            for sequence in wanting:
                sequence.result = _failure(error)
        return True

    def fit(self, sequence: Sequence, count: int, first: bool) -> int:
        """A chunk's rows, up to a picture that is not encoded, and never ending inside a span.

        The `first` chunk of a step grows to hold a span that it begins with. Others wait for their turn.
        """
        if not (prompt := sequence.pictured):
            return count
        start, owner = sequence.table.length, _owner(sequence)
        stop = start + count
        for picture in prompt.pictures_in(start, stop):
            if (picture.key, owner) not in self._rows:
                return max(picture.start - start, 0)
            for low, high in picture.runs if self.tower.vision.bidirectional else ():
                if low < stop < high:
                    return low - start if low > start else (high - start) * (first and count > 0)
        return count

    def placed(self, segment: Segment, sequence: Sequence) -> Segment:
        """A chunk of the sequence's prompt, with its pictures' rows, spans and positions."""
        prompt, start = sequence.pictured, segment.start
        if not prompt or start >= prompt.pictures[-1].stop:
            return segment
        stop, stand_ins = start + len(segment.tokens), []
        for picture in prompt.pictures_in(start, stop):
            name = picture.key, _owner(sequence)
            rows = self._rows[name] = self._rows.pop(name)
            stand_ins += [(slot, rows[part]) for slot, part in picture.within(start, stop)]
        spans = [(slot, slot + len(rows)) for slot, rows in stand_ins if self.tower.vision.bidirectional]
        if (positions := prompt.positions) is not None:  # after preemption a chunk runs on into the answer
            answer = np.arange(max(len(prompt), start), stop, dtype=np.int32) + prompt.shift
            positions = np.concatenate([positions[start:stop], np.repeat(answer[:, None], 3, axis=1)])
        return segment._replace(stand_ins=stand_ins, spans=spans, positions=positions)

    def _upcoming(self, sequence: Sequence) -> PlacedPicture | None:
        """The first picture in its next chunk."""
        start, prompt = sequence.table.length, sequence.pictured
        if not prompt or sequence.result is not None:
            return None
        return next(iter(prompt.pictures_in(start, start + self._chunk)), None)

    def _lacked(self, sequence: Sequence) -> _Name | None:
        picture = self._upcoming(sequence)
        return name if picture and (name := (picture.key, _owner(sequence))) not in self._rows else None

    def _start(self, sequences: list[Sequence], ready: list[Sequence]) -> _PictureJob | None:
        """For the oldest that lacks a picture. It waits while the room for rows is full of unread ones."""
        sequence = next(filter(self.lacks, sequences), None)
        if not (self._has_room and sequence and (picture := self._upcoming(sequence))):
            return None
        unread = {(own.key, _owner(x)) for x in ready if (own := self._upcoming(x))}
        excess = sum(map(len, self._rows.values())) + picture.layout.rows - kept_rows(self.tower.vision)
        for name in [name for name in self._rows if name not in unread]:
            if excess > 0:
                excess -= len(self._rows.pop(name))
        if excess <= 0 or not self._rows:
            slices = self.tower.encode(lambda: picture.source.image)
            self._job = _PictureJob((picture.key, _owner(sequence)), slices)
        return self._job


def _owner(sequence: Sequence) -> Sequence | None:
    """A request that takes nothing from the cache takes no other's rows either."""
    return None if sequence.stored else sequence.leader or sequence


def _failure(error: Exception) -> ForerunError:
    if isinstance(error, ForerunError):
        return type(error)(str(error))  # without its frames, which hold the tower
    if isinstance(error, MemoryError):
        return UnavailableError("the system refused the memory to encode a picture; free some, and try again")
    return ForerunError(f"a picture could not be encoded: {error!r}")
