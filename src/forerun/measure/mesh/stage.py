"""One text in the cache, with facts planted in it, from which every setting goes on at every depth."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from forerun.cache.pages import pages_for
from forerun.cache.prefix import PageTable
from forerun.engine import Engine
from forerun.errors import ForerunError
from forerun.load import Tokenizer
from forerun.measure.arm import require_context
from forerun.measure.internals import runner_of
from forerun.measure.quality.retrieval import REACH, sentence_start
from forerun.measure.quality.scoring import plain_tokens
from forerun.plan.batch import Segment
from forerun.plan.shapes import PAGE, addresses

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
        if caches * (pages_for(deepest) + pages_for(PAGE + room)) > cache.pool.limit:
            raise ForerunError(f"the budget cannot hold {caches} x {needed} tokens; raise memory")
        cache.reserve(self._text, deepest)
        cache.reserve(self._spare, PAGE + room)

    def deepen(self, depth: int) -> None:
        backend, pages = self.runner.backend, self._text.pages
        for start in range(self.depth, depth, self._chunk):
            backend.run([Segment(self.tokens[start : min(start + self._chunk, depth)], start, pages, [], 0)])
        self.depth, begun = depth, range(depth - depth % PAGE, depth)
        backend.copy_slots(addresses(pages, begun), self.slots(begun))

    def slots(self, positions: range) -> list[int]:
        return addresses(self._pages, positions)

    def segment(self, tokens: list[int], offset: int, logits: int) -> Segment:
        """Speculative rows, `offset` past the depth."""
        return Segment(tokens, self.depth + offset, self._pages, [], logits, speculative=len(tokens))

    @property
    def _pages(self) -> list[int]:
        return self._text.pages[: self.depth // PAGE] + self._spare.pages
