"""A page that holds text, and one sequence's pages."""

from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class PageNode:
    page: int
    tokens: list[int]
    parent: "PageNode | None" = None
    children: list["PageNode"] = field(default_factory=list)  # only a full page has any
    users: int = 0  # a table that uses a node also uses its ancestors


@dataclass(eq=False, slots=True)
class PageTable:
    """One sequence's share of the cache."""

    prompt: int = 0  # pages that begin before this position are prompt pages, and the rest decode pages
    length: int = 0  # tokens whose keys and values are in place
    pages: list[int] = field(default_factory=list)  # the nodes' pages, then any that are its own alone
    nodes: list[PageNode] = field(default_factory=list)
    state: int = -1  # of a recurrent model, once it has pages


def shared_length(a: list[int], b: list[int]) -> int:
    if a == b:
        return len(a)
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
