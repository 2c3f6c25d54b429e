"""The key of a draw: a hash of the seed, the choice and every token so far.

The noise on each candidate is a function of this key and the candidate's id (csrc/draw.cpp). A draw has no
state, so neither a neighbour in the batch nor a rejected guess can disturb it.
"""

from collections.abc import Iterable, Iterator
from enum import IntEnum
from functools import reduce
from itertools import count

from forerun import _native

next_key = _native.next_key


def first_key(seed: int, prompt: Iterable[int], choice: int = 0) -> int:
    return reduce(next_key, prompt, next_key(next_key(0, seed % 2**64), choice))


class Stream(IntEnum):
    """Randomness apart from the noise. These lie past every token id, so no text leads to their keys."""

    DRAFT = 1 << 40
    TEST = 2 << 40
    XTC = 3 << 40


def uniforms(key: int, stream: Stream) -> Iterator[float]:
    """Strictly between 0 and 1."""
    own = next_key(key, stream)
    return (((next_key(own, i) >> 12) + 0.5) / 2**52 for i in count())
