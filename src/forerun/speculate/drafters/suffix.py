"""Guesses from earlier requests, since agents repeat themselves (suffix decoding; Oliaro et al., 2024)."""

from collections import deque

import numpy as np

from forerun._native import SuffixIndex
from forerun.cache.disk.names import packed, unpacked
from forerun.cache.portable import Bytes
from forerun.speculate.drafters.base import InstantProposer
from forerun.speculate.tree import DraftContext, Node, Proposal

_BITS = 20  # it holds the last million tokens, in 20 MB
_LONGEST = 32  # tokens of a match that the index counts
_OFFERED = 3
_RECENT = 64  # texts among which a conversation's earlier turn is looked for


class Suffix(InstantProposer):
    """A request joins the index as it ends. Until then its own text is `Lookup`'s to search."""

    name = "suffix"
    remembers = True
    trust = ((0.8, -0.4), (0.6, 0.0))

    def __init__(self) -> None:
        self._index: SuffixIndex | None = None
        self._texts: deque[bytes] | None = None  # those in the index, if they are to outlive the process
        self._text_bytes = 0

    def propose(self, node: Node) -> Proposal | None:
        if self._index is None or not node.context.shares:
            return None
        found = self._index.successors([*node.context.tokens[-_LONGEST:], *node.path], _OFFERED)
        return Proposal(*found) if found[0] else None

    def release(self, context: DraftContext) -> None:
        if context.shares:
            self._add(context.text)

    def forget(self) -> None:
        self._index, self._text_bytes = None, 0
        if self._texts:
            self._texts.clear()

    def memory(self) -> list[Bytes]:
        return [np.frombuffer(text, np.uint8) for text in self._texts or ()]

    def recall(self, parts: list[Bytes]) -> None:
        self._texts = deque()
        for part in parts:
            self._add(unpacked(part))

    def _add(self, tokens: list[int]) -> None:
        self._index = self._index or SuffixIndex(_BITS)
        self._index.add(tokens)
        if self._texts is not None:
            self._log(self._texts, packed(tokens).tobytes())

    def _log(self, texts: deque[bytes], text: bytes) -> None:
        """A text takes the place of one that it goes on from."""
        for back in range(1, min(len(texts), _RECENT) + 1):
            if text.startswith(texts[-back]):
                self._text_bytes -= len(texts[-back])
                del texts[-back]
                break
        texts.append(text)
        self._text_bytes += len(text)
        while self._text_bytes > 4 << _BITS:
            self._text_bytes -= len(texts.popleft())
