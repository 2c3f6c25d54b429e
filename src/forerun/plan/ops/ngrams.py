"""The embedding of hashed n-grams, whose table is too large to load and is read a row at a time."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, takewhile
from operator import xor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.plan.blocks import Floats
from forerun.plan.ops.base import Row
from forerun.plan.ops.rows import Input
from forerun.plan.weights import Weight, decode

Ngram = tuple[int, ...]  # a token and then those before it, newest first; short at the start of a text


@dataclass(frozen=True, eq=False)
class NgramTable:
    """Each head hashes an n-gram to a row in its own part of the table. The 2-grams' heads come first."""

    shards: tuple[Weight, ...]  # the table's rows, in order
    multipliers: tuple[int, ...]  # by how far back a token lies
    sizes: tuple[int, ...]  # by head: the rows of its part
    offsets: tuple[int, ...]  # and the first of them
    separator: int  # the token that ends a text, and stands for all before it

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(shard.rows for shard in self.shards)]

    def extended(self, before: Ngram, token: int) -> Ngram:
        return (token, *before)[: len(self.multipliers)]

    def embed(self, ngrams: Sequence[Ngram]) -> Floats:
        """For each, its heads' rows side by side."""
        numbers = [number for ngram in ngrams for number in self._hashed(ngram)]
        rows = {number: self._read(number) for number in sorted(set(numbers))}
        return np.array([rows[number] for number in numbers]).reshape(len(ngrams), -1)

    def _hashed(self, ngram: Ngram) -> list[int]:
        length = len(self.multipliers)
        tokens = [ngram[0], *takewhile(lambda x: x != self.separator, ngram[1:]), *[self.separator] * length]
        hashes = [*accumulate((int(x) * m for x, m in zip(tokens, self.multipliers, strict=False)), xor)]
        each, parts = len(self.sizes) // (length - 1), zip(self.offsets, self.sizes, strict=True)
        return [offset + hashes[1 + head // each] % size for head, (offset, size) in enumerate(parts)]

    def _read(self, number: int) -> Floats:
        place = bisect_right(self._starts, number) - 1
        shard, row = self.shards[place], number - self._starts[place]
        return decode(shard.read(row, row + 1), shard.stored)


@dataclass(frozen=True)
class NgramEmbed(Input):
    """An input that the backend reads from the table. The tokens before a row are part of its state."""

    table: NgramTable

    def reference(self, row: Row) -> NDArray[Any]:
        ngram = row.after[self.name] = self.table.extended(row.before.get(self.name, ()), row.token)
        return self.table.embed([ngram])
