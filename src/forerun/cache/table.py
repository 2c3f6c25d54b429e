"""A page that holds text, and one sequence's pages."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter

# A picture's row has a key in place of a token: the complement of a digest of this size, and so negative.
KEY_BYTES = 16

_TOKENS = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class PageNode:
    page: int
    tokens: list[int]
    parent: "PageNode | None" = None
    children: list["PageNode"] = field(default_factory=list)  # sorted by tokens; only a full page has any
    users: int = 0  # a table that uses a node also uses its ancestors
    evicted: bool = False  # its page now belongs to another text

    def children_near(self, tokens: list[int]) -> list["PageNode"]:
        """The child that sorts just before `tokens`, and the next two. No other shares more of them."""
        at = bisect_left(self.children, tokens, key=_TOKENS)
        return self.children[max(at - 1, 0) : at + 2]

    def extend(self, tokens: list[int]) -> None:
        siblings = self.detach()
        self.tokens += tokens
        insort(siblings, self, key=_TOKENS)

    def detach(self) -> list["PageNode"]:
        """Takes it off its parent's list, and returns that."""
        assert self.parent is not None
        siblings = self.parent.children
        del siblings[siblings.index(self, bisect_left(siblings, self.tokens, key=_TOKENS))]
        return siblings


@dataclass(eq=False, slots=True)
class PageTable:
    """One sequence's share of the cache."""

    prompt: int = 0  # pages that begin before this position are prompt pages, and the rest decode pages
    length: int = 0  # tokens whose keys and values are in place
    pages: list[int] = field(default_factory=list)  # the nodes' pages, then any that are its own alone
    nodes: list[PageNode] = field(default_factory=list)
    windows: dict[int, list[int]] = field(default_factory=dict)  # as in a Segment
    state: int = -1  # of a recurrent model, once it has pages
    shift: int = 0  # as in a Segment, for the rows after its prompt's pictures

    @property
    def lists(self) -> list[list[int]]:
        """Its pages in each of the cache's pools."""
        return [self.pages, *self.windows.values()]

    @property
    def text(self) -> list[int]:
        """Its tokens, as far as others may share them."""
        return [token for node in self.nodes for token in node.tokens]


def shared_length(a: Sequence[object], b: Sequence[object]) -> int:
    if a == b:
        return len(a)
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
