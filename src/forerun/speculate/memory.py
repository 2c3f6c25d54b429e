"""What the drafters have learnt from earlier requests, kept in the disk cache."""

import math
from collections.abc import Sequence
from time import monotonic

from forerun.cache.disk.tier import StoredCache
from forerun.speculate.drafters.base import Proposer

_EVERY = 30  # seconds; it is some megabytes, and is written whole


class DrafterMemory:
    def __init__(self, disk: StoredCache, proposers: Sequence[Proposer]) -> None:
        self._disk = disk
        self._proposers = [x for x in proposers if x.remembers]
        self._saved, self._changed = -math.inf, False
        for proposer in self._proposers:
            proposer.recall(disk.load_memory(proposer.name) or [])

    def request_ended(self) -> None:
        self._changed = True
        if monotonic() >= self._saved + _EVERY:
            self.save()

    def save(self) -> None:
        for proposer in self._proposers if self._changed else ():
            if parts := proposer.memory():
                self._disk.save_memory(proposer.name, parts)
                self._saved = monotonic()
        self._changed = False
