"""Prompts that a server has not seen. Its cache and its drafters outlive a run, so each run draws its own."""

import random
from collections import Counter
from collections.abc import Hashable
from itertools import product

from forerun.load import Tokenizer
from forerun.measure.quality.diary import diary

_FORMS = (
    "Write a long story about {} and {}.",
    "Describe in detail how {} differs from {}.",
    "Write a long letter to a friend about {} and {}.",
    "Write an essay on what {} has in common with {}.",
    "Plan a school lesson, step by step, on {} and {}.",
)
_SUBJECTS = (
    "a lighthouse|a glacier|a violin|a beehive|a railway|a library|a volcano|a bakery|a telescope|a canal|"
    "an orchard|a submarine|a castle|a desert|a windmill|a hospital|a coral reef|a circus|a clock|a bridge|"
    "a forest|a printing press|a harbour|a comet|a vineyard|a museum|a thunderstorm|a bicycle|a market|a cave"
)


class FreshPrompts:
    """Every place is dealt the same sequence for each purpose, so arms at different places are paired."""

    def __init__(self, tokenizer: Tokenizer, seed: int) -> None:
        self._tokenizer = tokenizer
        self._random = random.Random(seed)
        self._deck: list[str] = []
        self._dealt: dict[tuple[Hashable, int], str] = {}
        self._counts: Counter[tuple[str, Hashable]] = Counter()

    def take(self, place: str, purpose: Hashable, length: int | None = None) -> str:
        """A short request for a long answer; or, given a `length`, about that many tokens to summarise."""
        self._counts[place, purpose] += 1
        key = purpose, self._counts[place, purpose]
        if key not in self._dealt:
            self._dealt[key] = self._short() if length is None else self._long(length)
        return self._dealt[key]

    def _short(self) -> str:
        if not self._deck:
            # A number keeps prompts apart once there have been more than the deck holds.
            mark = f"Task {len(self._dealt)}. " if self._dealt else ""
            subjects = _SUBJECTS.split("|")
            choices = product(_FORMS, subjects, subjects)
            self._deck = [mark + form.format(a, b) for form, a, b in choices if a < b]
            self._random.shuffle(self._deck)
        return self._deck.pop()

    def _long(self, length: int) -> str:
        tokens = diary(self._tokenizer, length, self._random.getrandbits(64))[:length]
        text = b"".join(map(self._tokenizer.token_bytes, tokens)).decode(errors="ignore")
        return f"{text}\n\nSummarise this diary."
