"""Trees of guesses: as they grow, and as the target is given them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import NamedTuple

from forerun.cache.prefix import PageTable
from forerun.sampling.noise import next_key
from forerun.sampling.sampler import Sampler

ROOT = -1


@dataclass(frozen=True, eq=False)
class DraftContext:
    """A sequence as drafters see it. Its last token is the root of its next tree."""

    tokens: list[int]  # the sequence's own list, which grows
    table: PageTable
    sampler: Sampler
    prompt_length: int
    limit: int  # the most tokens that it will ever hold
    prediction: list[int]
    shares: bool = True  # whether it may use, and add to, the memory of other requests' text
    picture_runs: Sequence[tuple[int, int]] = ()  # [start, stop) of the tokens that stand for pictures
    cold: bool = False  # it also has a calibration and a budget of its own, as on an engine that just started

    @cached_property
    def picture_rows(self) -> int:
        return sum(stop - start for start, stop in self.picture_runs)

    @property
    def text(self) -> list[int]:
        """Its tokens for a drafter that cannot see. A picture's markers stay."""
        return without_runs(self.tokens, self.picture_runs)


def without_runs(tokens: list[int], runs: Sequence[tuple[int, int]]) -> list[int]:
    """The list itself, if there are none."""
    if not runs:
        return tokens
    kept, start = [], 0
    for stop, resumed in runs:
        kept += tokens[start:stop]
        start = resumed
    return kept + tokens[start:]


class Proposal(NamedTuple):
    """A drafter's candidates for the next token, with the chance that it gives each."""

    tokens: list[int]
    chances: list[float]


class Node:
    """A guess, or the root, while a tree grows."""

    def __init__(self, context: DraftContext, parent: "Node | None" = None, token: int = 0) -> None:
        self.context = context
        self.parent = parent
        self.token: int = token if parent else context.tokens[-1]
        self.before: int = parent.token if parent else context.tokens[-2]
        self.path: tuple[int, ...] = (*parent.path, token) if parent else ()
        self.depth = len(self.path)
        self.length = len(context.tokens) + self.depth  # of the text that ends here
        self.key: int = next_key(parent.key, token) if parent else context.sampler.key  # of the next draw
        self.value = 1.0  # the chance that the target gets this far
        self.proposals: dict[int, Proposal | None] = {}  # by the drafters that have been asked
        self.ranked: list[tuple[float, int]] | None = None  # the offers merged: (chance, token), best first
        self.children: dict[int, Node] = {}
        self.forced: list[int] = []  # tokens that are known to follow it
        self.predicted: int | None = None  # the token after it in the request's prediction

    def committed(self) -> "list[tuple[Node, int]]":
        """From a root whose step is over: the nodes that the text went through, each with the next token."""
        node: Node | None = self
        passed = []
        for token in self.context.tokens[self.length :]:
            if node is None:
                break
            passed.append((node, token))
            node = node.children.get(token)
        return passed

    def permitted(self, tokens: list[int]) -> list[bool] | None:
        """Which of these the request's grammar and samplers let follow, where that is cheap to see."""
        return self.context.sampler.plausible(self.path, tokens)

    def sift(self, proposal: Proposal | None) -> Proposal | None:
        if proposal and (kept := self.permitted(proposal.tokens)):
            return Proposal(list(compress(proposal.tokens, kept)), list(compress(proposal.chances, kept)))
        return proposal

    def child(self, token: int) -> "Node":
        if token not in self.children:
            self.children[token] = Node(self.context, self, token)
        return self.children[token]


class SampledGuess(NamedTuple):
    """A sampled guess, with the distribution that it was sampled from."""

    token: int
    chances: dict[int, float]


@dataclass(frozen=True)
class DraftTree:
    """Guesses that hang from a sequence's last token, the root. A parent comes before its children."""

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    proposers: list[str] = field(default_factory=list)  # who guessed each, if anyone is to be named
    trials: dict[int, list[SampledGuess]] = field(default_factory=dict)  # by parent; only `specinfer` has any
    predicted: Collection[int] = ()  # the guesses that were taken from the request's prediction

    def __len__(self) -> int:
        return len(self.tokens)

    def child(self, node: int, token: int) -> int | None:
        for i in range(node + 1, len(self.tokens)):
            if self.parents[i] == node and self.tokens[i] == token:
                return i
        return None


NO_DRAFT = DraftTree()


def flatten(root: Node, nodes: list[Node]) -> tuple[list[Node], list[int]]:
    """The nodes depth first, and their parents. The likeliest path leads, so its keys seldom have to move."""
    below: dict[Node | None, list[Node]] = {}
    for node in reversed(nodes):
        below.setdefault(node.parent, []).append(node)
    order: list[Node] = []
    parents: list[int] = []
    stack = [(node, ROOT) for node in below.get(root, ())]
    while stack:
        node, parent = stack.pop()
        stack += [(child, len(order)) for child in below.get(node, ())]
        order.append(node)
        parents.append(parent)
    return order, parents
