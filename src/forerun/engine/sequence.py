"""A request as the engine holds it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property

from forerun.cache.table import PageTable
from forerun.engine.pictures import PicturePrompt
from forerun.engine.results import Echo, Output, Piece, Stats
from forerun.errors import context_overflow
from forerun.plan.batch import Logits
from forerun.speculate.tree import DraftContext, DraftTree
from forerun.speculate.verify import Draw

Event = Piece | Output | Echo | list[float] | Exception


class Sequence(ABC):
    def __init__(self, prompt: list[int], deliver: Callable[[Event], None]) -> None:
        self.tokens = list(prompt)
        self.pictured = prompt if isinstance(prompt, PicturePrompt) else None
        self._keys = self.pictured.keys() if self.pictured else self.tokens
        self.table = PageTable(prompt=len(prompt), shift=self.pictured.shift if self.pictured else 0)
        self.stats = Stats(prompt_tokens=len(prompt))
        self.deliver = deliver
        self.result: Event | None = None  # delivered once the pages are back
        self.context: DraftContext | None = None  # once its next tokens may be guessed
        self.cancelled = False  # any thread may set it
        self.may_draft = True
        self.use_cache = True
        self.leader: Sequence | None = None  # one with the same prompt, which runs it first

    @property
    def keys(self) -> list[int]:
        """Its tokens as the cache knows them, with each picture's key in place of that picture's rows."""
        if self.pictured:
            self._keys += self.tokens[len(self._keys) :]
        return self._keys

    @property
    def pending(self) -> int:
        """Tokens that the model has not run yet."""
        return len(self.tokens) - self.table.length

    @property
    def reusable(self) -> int:
        """How many tokens may come from the cache. What it gave up to preemption is its own work."""
        return self.first_wanted if self.use_cache or self.stats.preemptions else 0

    @property
    def stored(self) -> bool:
        """Whether its text may be written to disk."""
        return (self.leader or self).use_cache

    @cached_property
    def boundaries(self) -> list[int]:
        """Lengths, in rising order, at which a later request is likely to part from its prompt."""
        return []

    def confine(self, context: int) -> None:
        """The context may have been cut since its request was checked."""
        if len(self.tokens) > context and self.result is None:
            self.result = context_overflow(len(self.tokens), context, remedy="shorten it or raise memory")

    def open(self) -> bool:
        """Takes what it needs to run, besides pages. False if that is still on its way."""
        return True

    def close(self) -> None:  # noqa: B027 (most kinds take nothing)
        """Gives that back."""

    @property
    @abstractmethod
    def first_wanted(self) -> int:
        """The first position whose logits are still needed."""

    @abstractmethod
    def verify(self, tree: DraftTree, logits: Logits, first_row: int, count: int) -> Iterator[Draw]:
        """The tokens that follow from `count` rows of logits and the tree's rows after them."""

    @abstractmethod
    def commit(self, draw: Draw, logits: Logits) -> None:
        """Makes one token real. Sets `result` if it is the last."""
