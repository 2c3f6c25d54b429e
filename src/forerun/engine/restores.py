"""Sequences and the disk cache: what it gives them before their prompts run, and takes when they leave."""

from collections.abc import Callable

from forerun.cache.disk.restore import Restore, StepShare
from forerun.cache.disk.tier import StoredCache
from forerun.cache.prefix import PrefixCache
from forerun.engine.sequence import Sequence

_IDLE_WAIT = 0.02  # seconds that a step waits for the disk, if it has no rows to run
_BUSY_WAIT = 0.001  # and if it has some


class RestoreQueue:
    def __init__(self, disk: StoredCache, cache: PrefixCache) -> None:
        self._disk, self._cache = disk, cache
        self._restores: dict[Sequence, Restore | None] = {}  # None once it is over

    def advance(
        self, sequences: list[Sequence], running: int, adopt: Callable[[Sequence], None]
    ) -> list[Sequence]:
        """Those that have all that the disk can give them. Of the others, the shortest go first."""
        for sequence in sequences:
            if sequence not in self._restores:
                most = min(sequence.reusable, self._cache.exact_length(sequence.table))
                self._restores[sequence] = self._disk.restore(sequence.keys[:most])
        restoring = {x: restore for x in sequences if (restore := self._restores[x])}
        share = StepShare(_IDLE_WAIT if len(restoring) == running else _BUSY_WAIT)
        for sequence in sorted(restoring, key=lambda x: x.pending):
            if restoring[sequence].advance(share):
                self._restores[sequence] = None
                adopt(sequence)  # before anything can evict it
        return [x for x in sequences if not self._restores[x]]

    def release(self, sequence: Sequence, keep: bool) -> None:
        """Gives back its pages. If they are kept, the disk gets them too."""
        if restore := self._restores.pop(sequence, None):
            restore.close()
        text = sequence.table.text if keep and sequence.stored else []
        self._cache.release(sequence.table, keep=keep)
        if text:
            self._disk.save(text, sequence.stats.cached_tokens)
