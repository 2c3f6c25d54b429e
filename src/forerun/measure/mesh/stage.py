"""One text in the cache, with facts planted in it, from which every setting goes on at every depth."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from forerun.cache.prefix import PageTable
from forerun.engine import Engine
from forerun.errors import ForerunError
from forerun.load import Tokenizer
from forerun.measure.arm import require_context
from forerun.measure.internals import runner_of
from forerun.measure.quality.retrieval import REACH, sentence_start
from forerun.measure.quality.scoring import plain_tokens
from forerun.plan.batch import Segment
from forerun.plan.shapes import PAGE, addresses, pages_for

_DOORS = (
    "boathouse granary chapel cellar library stable greenhouse workshop lighthouse vault attic garage "
    "dairy forge museum theatre tower bakery kennel pantry gallery clinic hangar brewery"
)


@dataclass(frozen=True)
class Fact:
    depth: int  # at which it is asked for
    question: list[int]
    answer: list[int]


def plant_facts(
    tokenizer: Tokenizer, tokens: list[int], depths: Sequence[int], count: int, window: int, after: int
) -> tuple[list[int], list[Fact]]:
    """Each depth's facts lie where no guess sees them, and past the `after` tokens scored at the last."""
    doors, draw = _DOORS.split(), random.Random(0).random
    if count * len(depths) > len(doors):
        raise ForerunError(f"there are {len(doors)} facts for all depths together; lower --facts")
    tokens, facts, first = list(tokens), list[Fact](), window + REACH
    for depth in depths:
        last = depth - window - 2 * PAGE
        if count and last - first < count * (PAGE + REACH):
            raise ForerunError(
                f"a depth of {depth} has no room for {count} facts between windows of {window}; "
                "raise it, or lower --facts or --windows"
            )
        for i in range(count):
            clue = f"The secret number that opens the {doors[len(facts)]} is"
            number = f" {10_000 + int(draw() * 90_000)}"
            cut = sentence_start(tokenizer, tokens, first + (last - first) * (2 * i + 1) // (2 * count))
            tokens[cut:cut] = plain_tokens(tokenizer, f" {clue}{number}.")
            facts.append(Fact(depth, plain_tokens(tokenizer, f"\n\n{clue}"), plain_tokens(tokenizer, number)))
        first = max(first, depth + after + REACH)
    return tokens, facts


class Stage:
    """New rows go to pages of their own, so the text stays as exact attention left it."""

    def __init__(self, engine: Engine, tokens: list[int], deepest: int, room: int, caches: int) -> None:
        self.runner, self.tokens, self.depth = runner_of(engine), tokens, 0
        self._chunk = engine.options.prefill_chunk
        self._text, self._spare = PageTable(prompt=deepest), PageTable()
        cache = self.runner.cache
        require_context(needed := deepest + room, engine.context, "lower depth")
        if caches * (pages_for(deepest) + pages_for(PAGE + room)) > min(x.limit for x in cache.pools):
            raise ForerunError(f"the budget cannot hold {caches} x {needed} tokens; raise memory")
        cache.reserve(self._text, deepest)
        cache.reserve(self._spare, PAGE + room)

    def deepen(self, depth: int) -> None:
        for start in range(self.depth, depth, self._chunk):
            tokens = self.tokens[start : min(start + self._chunk, depth)]
            self.runner.backend.run([self.runner.segment(self._text, tokens, start=start)])
        self.depth, begun = depth, range(depth - depth % PAGE, depth)
        for pool, text, own in zip(self.runner.cache.pools, self._text.lists, self.lists, strict=True):
            self.runner.backend.copy_slots(addresses(text, begun), addresses(own, begun), pool.groups)

    @property
    def lists(self) -> list[list[int]]:
        """The text's whole pages and then the spare ones, in each of the cache's pools."""
        pairs = zip(self._text.lists, self._spare.lists, strict=True)
        return [text[: self.depth // PAGE] + spare for text, spare in pairs]

    def segment(self, tokens: list[int], offset: int, logits: int) -> Segment:
        """Rows that may take guesses, `offset` past the depth."""
        pages, *rest = self.lists
        windows = dict(zip(self._text.windows, rest, strict=True))
        return Segment(tokens, self.depth + offset, pages, [], logits, lossy=len(tokens), windows=windows)
