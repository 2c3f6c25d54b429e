"""What a page's entry and a state's entry hold, copied out of a model's cache and back into it."""

from functools import partial
from typing import cast

from forerun.cache.disk.names import STATE, packed, packed_text, unpacked, unpacked_text
from forerun.cache.hybrid import HybridCache
from forerun.cache.portable import Bytes, PortableBackend
from forerun.cache.prefix import PrefixCache
from forerun.cache.table import PageNode, PageTable


class CacheContents:
    """An entry's parts are its page's tokens, what the cache's observer adds, and the backend's bytes."""

    def __init__(self, cache: PrefixCache, backend: PortableBackend, state_bytes: int) -> None:
        self.cache, self._backend, self._state_bytes = cache, backend, state_bytes
        self._hybrid = cast(HybridCache, cache)

    def nbytes(self, kind: int) -> int:
        return self._state_bytes if kind == STATE else self.cache.pools[kind].page_bytes

    def kept(self, node: PageNode, length: int) -> list[tuple[int, int]]:
        """The kind and the length of each entry that memory has for a page's first tokens."""
        windows = [i for i, x in enumerate(self.cache.windows, 1) if x.own(node.page) is not None]
        states = [(STATE, n) for n in sorted(self.cache.checkpoints(node)) if n <= length]
        return [(kind, length) for kind in (0, *windows)] + states

    def copy(self, node: PageNode, kind: int, length: int) -> list[Bytes] | None:
        """None if it has left memory. A page's later tokens may be another request's, and stay out."""
        if node.evicted or (block := self._block(node, kind, length)) is None:
            return None
        observer = self.cache.pool.observer
        if kind == STATE:
            added, own = observer.read_state(block), self._backend.read_state(block)
        else:
            added = [] if kind else observer.read_page(node, length)
            own = [self._backend.read_page(group, block, length) for group in self.cache.pools[kind].groups]
        if added is None:
            return None
        return [packed_text(node.tokens[:length]), packed([len(added)]), *added, *own]

    def has(self, node: PageNode | None, kind: int, length: int) -> bool:
        if node and kind > 0:
            self.cache.windows[kind - 1].renew(node.page)  # or those that join it might evict it
        return node is not None and self._block(node, kind, length) is not None

    def put(
        self, holder: PageTable, node: PageNode | None, kind: int, length: int, parts: list[Bytes]
    ) -> bool:
        """Adds an entry to its node. With no node yet, a page follows the holder's. False if it cannot."""
        tokens, (count,) = unpacked_text(parts[0]), unpacked(parts[1])
        added, own, observer = parts[2 : 2 + count], parts[2 + count :], self.cache.pool.observer
        if kind == 0:
            node = self.cache.graft(holder, tokens[:length], partial(self._write, 0, length, own))
            if node:
                observer.write_page(node.page, length, added)
            return node is not None
        if node is None:
            return False
        if kind == STATE:
            state = self._hybrid.graft_checkpoint(node, length, partial(self._write_state, own))
            if state is not None:
                observer.write_state(state, added)
            return state is not None
        if tokens[: len(node.tokens)] != node.tokens:
            return False  # memory's page goes further than the entry
        return self.cache.windows[kind - 1].graft(
            node.page, partial(self._write, kind, len(node.tokens), own)
        )

    def _block(self, node: PageNode, kind: int, length: int) -> int | None:
        if kind == STATE:
            return self.cache.checkpoints(node).get(length)
        return self.cache.windows[kind - 1].own(node.page) if kind else node.page

    def _write(self, kind: int, length: int, parts: list[Bytes], page: int) -> None:
        for group, data in zip(self.cache.pools[kind].groups, parts, strict=True):
            self._backend.write_page(group, page, length, data)

    def _write_state(self, parts: list[Bytes], state: int) -> None:
        self._backend.write_state(state, parts)
