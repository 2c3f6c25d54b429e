"""The disk cache as an engine sees it."""

import logging
import time
from collections.abc import Sequence
from functools import partial
from typing import cast

from forerun.cache.disk.contents import CacheContents
from forerun.cache.disk.folder import DiskFolder, cache_home, charge
from forerun.cache.disk.identity import cache_key
from forerun.cache.disk.names import STATE, beginnings, folders_of, name_of
from forerun.cache.disk.restore import DiskReaders, Restore
from forerun.cache.disk.writer import DiskWriter, Unsaved
from forerun.cache.portable import Bytes, PortableBackend
from forerun.cache.prefix import PrefixCache
from forerun.errors import ForerunError
from forerun.options import Options, format_size, parse_size
from forerun.plan.batch import Backend
from forerun.plan.ops import Plan
from forerun.plan.shapes import PAGE

_log = logging.getLogger("forerun")
_TICK = 1000  # nanoseconds by which an entry counts as older than the one before it in its text


class DiskTier:
    """What an engine's models share: the folder, and the threads that write and read it."""

    def __init__(self, folder: DiskFolder, adapter: str) -> None:
        self.folder, self._adapter = folder, adapter
        self.writer, self.readers = DiskWriter(folder), DiskReaders(folder)

    @classmethod
    def open(cls, options: Options, adapter: str) -> "DiskTier | None":
        """None unless the options ask for it. `adapter` names the LoRA adapter's content."""
        if not (limit := parse_size(options.disk_cache or 0)):
            return None
        if limit < charge(1):  # to go on would empty the cache of all models
            raise ForerunError(f"a disk_cache of {limit} bytes holds nothing; give a unit, such as 10GB")
        if options.device == "reference" or options.devices == "torchrun":
            other = "device=reference" if options.device == "reference" else "devices=torchrun"
            raise ForerunError(f"disk_cache does not work with {other}; leave one of them out")
        folder = DiskFolder(cache_home() / "disk-cache", limit)
        try:
            folder.make_private()
        except OSError as error:
            _log.warning("cannot use the disk cache in %s (%s); going on", folder.path, error.strerror)
            return None
        return cls(folder, adapter)

    def attach(self, plans: Sequence[Plan], backend: Backend, cache: PrefixCache) -> "StoredCache | None":
        """For a loaded model. Its plan comes first, then those of a head that shares its page numbers."""
        portable = cast(PortableBackend, backend)
        facts = [portable.arithmetic, self._adapter, f"whole pages: {cache.pool.observer.whole_pages}"]
        try:
            key = cache_key(plans, facts)
        except ForerunError as error:
            _log.warning("going on without the disk cache: %s", error)
            return None
        state_bytes, limit = plans[0].cache.state_bytes, self.folder.limit
        if (least := charge(cache.pool.page_bytes + state_bytes)) > limit:
            sizes = format_size(limit), PAGE, format_size(least)
            _log.warning("disk_cache is %s, and this model's first %d tokens take %s; raise it", *sizes)
        return StoredCache(self, key, CacheContents(cache, portable, state_bytes))

    def close(self, *, flush: bool) -> None:
        self.writer.close(flush=flush)
        self.readers.threads.close()


class StoredCache:
    """One model's part of the disk cache. Only the engine's thread may call it."""

    def __init__(self, tier: DiskTier, key: str, contents: CacheContents) -> None:
        self._tier, self._key, self._contents = tier, key, contents

    def restore(self, text: list[int]) -> Restore:
        return Restore(self._tier.readers, self._key, self._contents, text)

    def save(self, text: list[int], adopted: int) -> None:
        """Stores what memory has of a text, of which the first `adopted` tokens were not computed just now.

        The end goes first, since that is what memory evicts first.
        """
        entries, now, contents = list[Unsaved](), time.time_ns(), self._contents
        path = zip(folders_of(self._key, text), contents.cache.path(text), strict=False)
        for page, (folder, node) in enumerate(path):
            tokens = text[page * PAGE : (page + 1) * PAGE]
            for kind, length in contents.kept(node, len(tokens)):
                name, copy = (
                    name_of(folder, tokens[:length], kind),
                    partial(contents.copy, node, kind, length),
                )
                shorter = partial(_shorter, self._tier.folder, folder, tokens, kind)
                stamp, fresh = now - _TICK * len(entries), page * PAGE + length > adopted
                entries.append(Unsaved(name, stamp, copy, fresh, shorter))
        self._tier.writer.add(entries[::-1])

    def save_memory(self, drafter: str, parts: list[Bytes]) -> None:
        self._tier.writer.add([Unsaved(self._memory(drafter), time.time_ns(), lambda: parts, fresh=True)])

    def load_memory(self, drafter: str) -> list[Bytes] | None:
        return self._tier.folder.read(self._memory(drafter))

    def _memory(self, drafter: str) -> str:
        return f"{self._key}/{drafter}.drafter"


def _shorter(disk: DiskFolder, folder: str, tokens: list[int], kind: int) -> list[str]:
    """The entries that hold only a beginning of this page."""
    return [] if kind == STATE else [*beginnings(folder, disk.files(folder), tokens[:-1], kind).values()]
