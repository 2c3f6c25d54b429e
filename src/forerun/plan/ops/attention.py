"""The ops of attention: one writes a row's key and value to the cache, and the others read the cache."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.plan.blocks import Floats
from forerun.plan.ops.base import Op, Row, Tensor, wide
from forerun.plan.rounding import hadamard, quantize, stored
from forerun.plan.shapes import PAGE
from forerun.plan.weights import Weight


class CacheLayer(NamedTuple):
    """Whose keys and values an op writes or reads: a paged group, and a layer of that group."""

    group: int
    layer: int


@dataclass(frozen=True, eq=False)
class Rope:
    """Turns the first `2 * len(frequencies)` dimensions of a head, pairing their two halves."""

    frequencies: NDArray[np.float64]  # radians a position
    scale: float = 1.0  # of the cosines and sines
    # Llama 4's scaling: a whole query is multiplied by 1 + growth * ln(1 + position // period).
    growth: float = 0.0
    period: int = 1
    axes: tuple[int, ...] = ()  # for each frequency, which of a row's three positions turns it; or the first

    def angles(self, positions: NDArray[np.int32]) -> NDArray[np.float64]:
        """From [..., axis] to [..., frequency]."""
        return np.asarray(positions[..., list(self.axes or [0])] * self.frequencies)

    def turn(self, heads: Floats, positions: NDArray[np.int32]) -> Floats:
        half, angles = len(self.frequencies), self.angles(positions)
        first, second, rest = np.split(heads, [half, 2 * half], axis=1)
        cos, sin = ((f(angles) * self.scale).astype(np.float32) for f in (np.cos, np.sin))
        return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=1)


@dataclass(frozen=True)
class Mask:
    """The positions that a row sees. By default they are its own and all before it."""

    window: int | None = None  # only this many, its own included
    prefix: int = 0  # and this many first positions; the window then reaches back to the start of a page
    spans: bool = False  # and the rest of its span, if the segment puts it in one
    symmetric: bool = False  # but of that rest, only as much as the window holds

    def seen(self, position: int, span: range) -> list[int]:
        first, end = max(position + 1 - self.window, 0) if self.window else 0, position + 1
        if self.spans and self.symmetric and self.window:
            end = min(position + self.window, span.stop)
        elif self.spans:
            end = span.stop
        first -= first % PAGE if self.prefix else 0
        return [*range(min(self.prefix, first)), *range(first, end)]


CAUSAL = Mask()


@dataclass(frozen=True)
class RopeCache(Op):
    """Rotates q and k, if there is a rope, and writes k and v to the cache.

    It gives q in an order of the backend's choosing, which only Attention may read.
    """

    q: Tensor
    k: Tensor | None  # None if an earlier layer has written what this one reads
    v: Tensor | None  # None then too, and in a latent group
    cache: CacheLayer
    rope: Rope | None

    @property
    def every_row(self) -> bool:
        return self.k is not None

    def reference(self, row: Row) -> NDArray[Any]:
        group, layer = self.cache
        shape = row.cache.paged[group]
        q, k, v = (row[x or self.q].reshape(-1, shape.head_size) for x in (self.q, self.k, self.v))
        if rope := self.rope:
            q, k = (rope.turn(x, row.axes) for x in (q, k))
            q *= np.float32(1 + rope.growth * np.log1p(int(row.axes[0]) // rope.period))
        if self.k:
            slot = row.paths[group][row.position]
            row.slots[group][slot, layer] = stored(k, shape.keys), stored(v if self.v else k, shape.values)
        return q


@dataclass(frozen=True)
class Indexer(Op):
    """Picks the `count` blocks of `block` positions that sparse attention sees, among those that are whole.

    A block's key lies at its last position. Its score is the sum of that key's positive products with the
    heads of q. A tie goes to the earlier block. It gives the blocks' numbers in rising order, and then -1.
    """

    q: Tensor  # from RopeCache
    cache: CacheLayer
    block: int
    count: int
    every_row = True

    def width(self) -> int:
        return self.count

    def reference(self, row: Row) -> NDArray[Any]:
        group, layer = self.cache
        keys = row.slots[group][row.paths[group][self.block - 1 :: self.block], layer, 0, 0]
        scores = np.maximum(wide(row[self.q]).reshape(-1, keys.shape[1]) @ keys.T, 0).sum(axis=0)
        best = np.argsort(-np.where(np.isnan(scores), np.inf, scores), kind="stable")[: self.count]
        return np.pad(np.sort(best), (0, self.count - len(best)), constant_values=-1)


@dataclass(frozen=True)
class Attention(Op):
    """Each row attends to the positions of its own path that the mask lets it see.

    With `picks` there is no mask. A row sees those blocks, and what follows the last whole one.
    """

    q: Tensor
    cache: CacheLayer
    scale: float
    mask: Mask = CAUSAL
    sinks: Weight | None = None  # for each head, the score of one more position, whose value is zero
    shared: bool = False  # an earlier layer has written what it reads
    picks: Tensor | None = None  # from an Indexer
    block: int = 1

    @property
    def every_row(self) -> bool:
        return not self.shared

    @property
    def reach(self) -> float:
        """About the most positions that a row sees."""
        if self.picks:
            return self.picks.width * self.block
        return self.mask.window + self.mask.prefix if self.mask.window else math.inf

    def _seen(self, row: Row) -> list[int]:
        if not self.picks:
            return self.mask.seen(row.position, row.span)
        end, starts = row.position + 1, [int(x) * self.block for x in row[self.picks] if x >= 0]
        return [*(x + i for x in starts for i in range(self.block)), *range(end - end % self.block, end)]

    def reference(self, row: Row) -> NDArray[Any]:
        group, layer = self.cache
        shape, path = row.cache.paged[group], row.paths[group]
        seen = row.slots[group][[path[i] for i in self._seen(row)], layer]
        q = row[self.q].reshape(shape.kv_heads, -1, shape.head_size)
        met = quantize(hadamard(q)) if shape.keys.quantized else wide(q)
        scores = met @ seen[:, 0].transpose(1, 2, 0) * self.scale
        largest = scores.max(axis=-1, keepdims=True)
        shares = np.exp(scores - largest)
        sunk = np.exp(row[self.sinks].reshape(largest.shape) - largest) if self.sinks else 0
        shares /= shares.sum(axis=-1, keepdims=True) + sunk
        out = np.asarray(shares @ seen[:, 1].transpose(1, 0, 2), np.float32)
        return hadamard(out) if shape.values.quantized else out
