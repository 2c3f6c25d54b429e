"""Guesses from earlier requests, since agents repeat themselves (suffix decoding; Oliaro et al., 2024)."""

from forerun._native import SuffixIndex
from forerun.speculate.drafters.base import InstantProposer
from forerun.speculate.tree import DraftContext, Node, Proposal

_BITS = 20  # it holds the last million tokens, in 20 MB
_LONGEST = 32  # tokens of a match that the index counts
_OFFERED = 3


class Suffix(InstantProposer):
    """A request joins the index as it ends. Until then its own text is `Lookup`'s to search."""

    name = "suffix"
    trust = ((0.8, -0.4), (0.6, 0.0))

    def __init__(self) -> None:
        self._index: SuffixIndex | None = None

    def propose(self, node: Node) -> Proposal | None:
        if self._index is None or not node.context.shares:
            return None
        found = self._index.successors([*node.context.tokens[-_LONGEST:], *node.path], _OFFERED)
        return Proposal(*found) if found[0] else None

    def release(self, context: DraftContext) -> None:
        if context.shares:
            self._index = self._index or SuffixIndex(_BITS)
            self._index.add(context.tokens)

    def forget(self) -> None:
        self._index = None
