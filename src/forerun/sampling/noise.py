"""The key of a draw: a hash of the seed, the choice and every token so far.

The noise on each candidate is a function of this key and the candidate's id (csrc/draw.cpp). A draw has no
state, so neither a neighbour in the batch nor a rejected guess can disturb it.
"""

from collections.abc import Iterable
from functools import reduce

from forerun import _native

next_key = _native.next_key


def first_key(seed: int, prompt: Iterable[int], choice: int = 0) -> int:
    return reduce(next_key, prompt, next_key(next_key(0, seed % 2**64), choice))
