"""Plans of seeded random weights."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from forerun.plan.ops import Activation, DeltaNet, Mamba2, Mask, Plan, Recurrent, Rope
from forerun.plan.record import Recorder
from forerun.plan.shapes import StateGroup
from forerun.plan.weights import QuantType, Weight, decode, encode

_DRAWN_ROWS = 509  # a larger matrix repeats them


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    normed_heads: bool = False
    experts: int = 0
    active: int = 0


EIGHT_BILLION = Shape(32, 4096, 14336, 32, 8, 128, 128256)
TOY = Shape(1, 64, 64, 4, 2, 32, 200)


class Random:
    def __init__(self, form: QuantType = QuantType.F32) -> None:
        self.rng, self._form = np.random.default_rng(0), form
        self._drawn: dict[int, NDArray[np.uint8]] = {}

    def matrix(self, rows: int, columns: int) -> Weight:
        """Its outputs are about as large as its inputs."""
        if columns not in self._drawn:
            self._drawn[columns] = self._draw(columns)
        raw, first = self._drawn[columns], int(self.rng.integers(_DRAWN_ROWS))

        def read(start: int, stop: int) -> NDArray[np.uint8]:
            return raw[np.arange(first + start, first + stop) % _DRAWN_ROWS]

        return Weight("random", (rows, columns), self._form, self._form, read)

    def vector(self, size: int, mean: float = 1.0) -> Weight:
        raw = (mean + 0.2 * self.rng.standard_normal((1, size), np.float32)).astype(np.float32).view(np.uint8)
        return Weight("random", (size,), QuantType.F32, QuantType.F32, lambda start, stop: raw)

    def _draw(self, columns: int) -> NDArray[np.uint8]:
        form = self._form
        if form.writable:
            values = self.rng.standard_normal((_DRAWN_ROWS, columns), np.float32) * np.float32(columns**-0.5)
            return encode(values, form)
        # Any bytes are a block. Those are kept whose scales happen to be moderate.
        blocks = self.rng.integers(0, 256, (8192, form.nbytes(form.block)), np.uint8)
        with np.errstate(all="ignore"):
            sizes = np.abs(decode(blocks, form)).max(axis=1)
        blocks = blocks[(sizes > 0.02) & (sizes < 1)]
        picks = self.rng.integers(len(blocks), size=(_DRAWN_ROWS, columns // form.block))
        return np.asarray(blocks[picks]).reshape(_DRAWN_ROWS, -1)


def _rope(turned: int) -> Rope:
    return Rope(10000.0 ** -np.linspace(0, 1, turned // 2, endpoint=False))


def transformer(shape: Shape, form: QuantType) -> Plan:
    random, size, width = Random(form), shape.head_size, shape.width
    f, rope, heads = Recorder(), _rope(size), (shape.heads, shape.kv_heads, shape.kv_heads)
    x = f.embed(random.matrix(shape.vocabulary, width))
    for layer in range(shape.layers):
        h = f.norm(f.mark(f"layer {layer}", x), random.vector(width), 1e-5)
        q, k, v = (f.matmul(h, random.matrix(n * size, width)) for n in heads)
        if shape.normed_heads:
            q, k = (f.norm(each, random.vector(size), 1e-6) for each in (q, k))
        x = f.matmul(f.attention(q, k, v, size, size**-0.5, rope), random.matrix(width, q.width), x)
        h = f.norm(x, random.vector(width), 1e-5)
        sizes = (shape.inner, width), (shape.inner, width), (width, shape.inner)
        gates, ups, downs = (tuple(random.matrix(*n) for _ in range(shape.experts or 1)) for n in sizes)
        if shape.experts:
            routes = f.route(f.matmul(h, random.matrix(shape.experts, width)), shape.active, True)
            x = f.add(x, f.experts(h, routes, gates, ups, downs, Activation.SILU))
        else:
            x = f.matmul(f.gated_matmul(h, gates[0], ups[0]), downs[0], x)
    final = f.mark("final", f.norm(x, random.vector(width), 1e-5))
    logits = f.matmul(final, random.matrix(shape.vocabulary, width))
    return f.finish(logits)


def attention(shape: Shape, kv: str, window: int | None = None) -> Plan:
    """Attention by itself: token i's query, key and value are row i of three tables, in every layer."""
    random, size = Random(), shape.head_size
    f, rope, heads = Recorder(), _rope(size // 2), (shape.heads, shape.kv_heads, shape.kv_heads)
    q, k, v = (f.embed(random.matrix(shape.vocabulary, n * size), (n * size) ** 0.5) for n in heads)
    results = [f.attention(q, k, v, size, size**-0.5, rope, Mask(window)) for _ in range(shape.layers)]
    plan = f.finish(results[-1])
    return replace(plan, cache=plan.cache.stored_as(kv))


def shared_attention(shape: Shape, kv: str = "f16", *, latent: bool = False) -> Plan:
    """A layer with sinks and queries that grow, and one that reads its cache for the rows with logits."""
    random, size = Random(), shape.head_size
    f, rope, heads = Recorder(), _rope(min(size // 2, 64)), (shape.heads, shape.kv_heads, shape.kv_heads)
    q, k, v = (f.embed(random.matrix(shape.vocabulary, n * size), (n * size) ** 0.5) for n in heads)
    rope, sinks = replace(rope, growth=0.3, period=5), random.vector(shape.heads, 3)
    first = f.attention(q, k, None if latent else v, size, size**-0.5, rope, sinks=sinks)
    plan = f.finish(f.add(first, f.attention_like(first, f.add(q, first))))
    return replace(plan, cache=plan.cache.stored_as(kv))


def product(form: QuantType, columns: int = 256, outputs: int = 70) -> Plan:
    """An embedding and a matmul, both in this form."""
    random, f = Random(form), Recorder()
    x = f.embed(random.matrix(TOY.vocabulary, columns))
    return f.finish(f.matmul(x, random.matrix(outputs, columns)))


def recurrent(state: StateGroup, kind: type[Recurrent] = DeltaNet) -> Plan:
    random, f = Random(), Recorder()
    x, heads = f.embed(random.matrix(TOY.vocabulary, 32), 6.0), state.value_heads
    for _ in range(state.layers):
        mixed, a, b = (f.matmul(x, random.matrix(n, x.width)) for n in (state.channels, heads, heads))
        taps, rates = random.vector(state.channels * state.taps, 0.3), random.vector(heads, -0.7)
        bias, layer = random.vector(heads, -1), f.recurrent_layer(state)
        if kind is DeltaNet:
            x = f.delta_net(layer, mixed, taps, a, b, rates, bias, state.value_size)
        elif kind is Mamba2:
            shift, skips = random.vector(state.channels, 0), random.vector(heads)
            x = f.mamba2(layer, mixed, taps, a, rates, bias, shift, skips, state.value_size)
        else:
            x = f.short_convolution(layer, mixed, taps)
    return f.finish(x)


def other_ops(width: int = 64, experts: int = 6) -> Plan:
    """Every op that the plans above lack, with a mixture among them."""
    random, f = Random(), Recorder()
    x = f.embed(random.matrix(TOY.vocabulary, width), width**0.5)
    y = f.norm(f.hadamard(x, width // 2, random.vector(width, 0)), random.vector(width // 4), 1e-6)
    for function in Activation:
        y = f.elementwise(x, function, 1.5, times=y, plus=x)
    y = f.layer_norm(y, random.vector(width), 1e-5, random.vector(width, 0))
    y = f.norm(f.hadamard(y, width // 2, inverse=True), random.vector(width), 1e-6, groups=2)
    y = f.matmul(y, random.matrix(width, width // 2), bias=random.vector(width), heads=2)
    y = f.gated(y, f.slice(x, 0, 1), Activation.SIGMOID)
    shapes = (32, width), (32, width), (width, 32)
    gates, ups, downs = (tuple(random.matrix(*shape) for _ in range(experts)) for shape in shapes)
    scores = f.matmul(x, random.matrix(experts, width))
    biases = tuple(random.vector(experts * rows, 0) for rows, _ in shapes)
    factors, bias = random.vector(experts), random.vector(experts, 0)
    grouped = f.route(scores, 2, True, factors, sigmoid=True, bias=bias, groups=2)
    mixed = [
        f.experts(
            f.scale(y, 8), f.route(scores, 2, False), gates, ups, downs, Activation.CLAMPED_SWIGLU, biases
        ),
        f.experts(y, grouped, (), ups, downs, Activation.RELU2),
    ]
    return f.finish(f.concat(f.slice(y, 3, 8, heads=4), *mixed, heads=4))
