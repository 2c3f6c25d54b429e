"""Generated prose of any length, to fill a prompt."""

import random
from collections.abc import Iterator
from itertools import count

from forerun.load import Tokenizer
from forerun.measure.quality.scoring import plain_tokens

_PHRASES = (  # a sentence takes one from each line
    "Before dawn|In the rain|After lunch|At low water|Towards evening|During the fair",
    "the baker|a pilot|the doctor|Ines|the chandler|a teacher|the miller|a fisherman|the warden",
    "mended|painted|borrowed|sold|measured|lost|found|cleaned|carried|ordered|inspected",
    "a ladder|two oars|the lantern|a green cart|some rope|an old stove|the scales|a bench",
    "by the quay|behind the school|at the market|near the mill|on the far shore|in the yard",
)


def diary(tokenizer: Tokenizer, length: int, seed: int = 0) -> list[int]:
    """At least `length` tokens of made-up days, no two alike."""
    days, tokens = _days(seed), list[int]()
    while len(tokens) < length:
        tokens += plain_tokens(tokenizer, next(days))
    return tokens


def _days(seed: int) -> Iterator[str]:
    draw = random.Random(seed).random  # the one method whose stream is the same in every Python
    choices = [line.split("|") for line in _PHRASES]
    for day in count(1):
        events = (" ".join(each[int(draw() * len(each))] for each in choices) for _ in range(4))
        yield f"Day {day}. {'. '.join(events)}.\n"
