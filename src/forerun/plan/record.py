"""Records a model's function, once, as a plan."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Concatenate, ParamSpec, TypeVar

from forerun.plan import ops
from forerun.plan.ops import CAUSAL, LOGITS, Activation, CacheLayer, Mask, Op, Plan, Rope, Tensor
from forerun.plan.passes import narrowed
from forerun.plan.shapes import CacheShape, PagedGroup, StateGroup
from forerun.plan.weights import Weight

_P = ParamSpec("_P")
_Shape = TypeVar("_Shape", PagedGroup, StateGroup)


def _records(op: Callable[_P, Op]) -> Callable[Concatenate["Recorder", _P], Tensor]:
    def method(self: "Recorder", /, *args: _P.args, **keywords: _P.kwargs) -> Tensor:
        return self.append(op(*args, **keywords))

    return method


class Recorder:
    """What a model computes with: each method appends an op and returns its symbolic result.

    Layers that remember alike are gathered into cache groups on the way.
    """

    def __init__(self) -> None:
        self._ops: list[Op] = []
        self._marks: dict[str, Tensor] = {}
        self._paged: dict[PagedGroup, int] = {}  # one layer's shape, and how many have it
        self._state: StateGroup | None = None
        self._convolutions: dict[StateGroup, int] = {}  # as `_paged`

    embed = _records(ops.Embed)
    stand_in = _records(ops.StandIn)
    input = _records(ops.Input)
    ngram_embed = _records(ops.NgramEmbed)
    norm = _records(ops.Norm)
    layer_norm = _records(ops.LayerNorm)
    elementwise = _records(ops.Elementwise)
    slice = _records(ops.Slice)
    hadamard = _records(ops.Hadamard)
    gated_matmul = _records(ops.GatedMatmul)
    route = _records(ops.Route)
    experts = _records(ops.Experts)
    delta_net = _records(ops.DeltaNet)
    mamba2 = _records(ops.Mamba2)
    short_convolution = _records(ops.ShortConvolution)

    def matmul(
        self,
        x: Tensor,
        weight: Weight,
        residual: Tensor | None = None,
        bias: Weight | None = None,
        heads: int = 1,
    ) -> Tensor:
        if residual and bias:
            return self.add(residual, self.matmul(x, weight, None, bias, heads))
        return self.append(ops.Matmul(x, weight, residual, bias, heads))

    def add(self, a: Tensor, b: Tensor, scale: float = 1.0) -> Tensor:
        """a + b * scale"""
        return self.elementwise(b, constant=scale, plus=a)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return self.elementwise(x, constant=factor)

    def clamp(self, x: Tensor, low: float, high: float) -> Tensor:
        for function, bound in ((Activation.AT_LEAST, low), (Activation.AT_MOST, high)):
            x = x if math.isinf(bound) else self.elementwise(x, function, bound)
        return x

    def gated(self, x: Tensor, gate: Tensor, function: Activation) -> Tensor:
        """function(gate) * x"""
        return self.elementwise(gate, function, times=x)

    def concat(self, *parts: Tensor, heads: int = 1) -> Tensor:
        return self.append(ops.Concat(parts, heads))

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        head_size: int,
        scale: float,
        rope: Rope | None,
        mask: Mask = CAUSAL,
        sinks: Weight | None = None,
    ) -> Tensor:
        """Without `v`, the keys are latents, and serve as the values too."""
        window = None if mask.prefix else mask.window
        shape = PagedGroup(1, k.width // head_size, head_size, window, latent=v is None)
        cache = CacheLayer(*_one_more(self._paged, shape))
        turned = self.append(ops.RopeCache(q, k, v, cache, rope))
        return self.append(ops.Attention(turned, cache, scale, mask, sinks))

    def sparse_attention(
        self,
        qkv: tuple[Tensor, Tensor, Tensor],
        index: tuple[Tensor, Tensor],
        head_size: int,
        rope: Rope,
        block: int,
        count: int,
    ) -> Tensor:
        """Attention to the `count` blocks that an Indexer picks with the queries and the key in `index`."""
        shapes = (
            PagedGroup(1, qkv[1].width // head_size, head_size),
            PagedGroup(1, 1, index[1].width, latent=True, index=True),
        )
        cache, keys = (CacheLayer(*_one_more(self._paged, shape)) for shape in shapes)
        turned = self.append(ops.RopeCache(*qkv, cache, rope))
        asking = self.append(ops.RopeCache(*index, None, keys, rope))
        picks = self.append(ops.Indexer(asking, keys, block, count))
        return self.append(ops.Attention(turned, cache, 1 / math.sqrt(head_size), picks=picks, block=block))

    def attention_like(self, earlier: Tensor, q: Tensor) -> Tensor:
        """The attention that gave `earlier`, for other queries. It adds nothing to the cache."""
        write, read = next(pair for pair in pairwise(self._ops) if pair[1].out is earlier)
        assert isinstance(write, ops.RopeCache)
        assert isinstance(read, ops.Attention)
        turned = self.append(ops.RopeCache(q, None, None, write.cache, write.rope))
        return self.append(ops.Attention(turned, read.cache, read.scale, read.mask, shared=True))

    def recurrent_layer(self, state: StateGroup) -> int:
        """The number of one more recurrent layer. All of a plan's have the shape of `state`."""
        layer = self._state.layers if self._state else 0
        self._state = replace(state, layers=layer + 1)
        return layer

    def convolution(self, x: Tensor, taps: Weight) -> Tensor:
        """A ShortConvolution of any shape, in a plan that has recurrent layers of its own."""
        size = math.gcd(x.width, 256)
        shape = StateGroup(1, 1, x.width // size, 0, size, taps.columns // x.width)
        group, layer = _one_more(self._convolutions, shape)
        return self.append(ops.ShortConvolution(layer, x, taps, group=1 + group))

    def mark(self, name: str, x: Tensor) -> Tensor:
        """Names a tensor that `expose` can hand to another plan."""
        self._marks[name] = x
        return x

    def append(self, op: Op) -> Tensor:
        self._ops.append(op)
        return op.out

    def finish(self, logits: Tensor | None = None, **outputs: Tensor) -> Plan:
        paged = tuple(replace(shape, layers=count) for shape, count in self._paged.items())
        outputs |= {LOGITS: logits} if logits else {}
        convolutions = tuple(replace(shape, layers=count) for shape, count in self._convolutions.items())
        cache = CacheShape(paged, self._state, convolutions)
        return narrowed(Plan(tuple(self._ops), outputs, cache, self._marks))


def _one_more(groups: dict[_Shape, int], shape: _Shape) -> tuple[int, int]:
    """Counts a layer of this shape, and gives the numbers of its group and of itself."""
    groups[shape] = groups.get(shape, 0) + 1
    return list(groups).index(shape), groups[shape] - 1
