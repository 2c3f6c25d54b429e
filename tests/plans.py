"""Plans of a few ops on arrays in memory. An embedding table stands for the input: token i is its row i."""

import os
from dataclasses import replace
from unittest import mock

import gguf
import numpy as np

from forerun import _native
from forerun.backends.cpu import CpuBackend
from forerun.backends.reference import ReferenceBackend
from forerun.plan.batch import Capacity, Segment
from forerun.plan.ops import Attention, CacheLayer, Mask, Rope, RopeCache
from forerun.plan.record import Recorder
from forerun.plan.shapes import PAGE, CacheShape
from forerun.plan.weights import QuantType, Weight, decode, split

ISAS = _native.usable_isas()
CAPACITY = Capacity(rows=256, top_k=8)
TOKENS = 50  # of an attention plan
POISON = TOKENS  # its query, key and value are NaN
WRITABLE = [form for form in QuantType if form.writable]
CODED = [form for form in QuantType if form.quantized and form not in (QuantType.Q8, QuantType.Q4)]
_SCALE_AT = {
    QuantType.Q2_K: 80,
    QuantType.Q3_K: 108,
    QuantType.Q6_K: 208,
    QuantType.TQ1_0: 52,
    QuantType.TQ2_0: 64,
    QuantType.PTQ1_0: 26,
}


def weight(values, stored=QuantType.F32, form=None):
    values = np.asarray(values, np.float32)
    kind = gguf.GGMLQuantizationType[stored.name + ("_0" if stored in (QuantType.Q8, QuantType.Q4) else "")]
    raw = np.ascontiguousarray(gguf.quantize(np.atleast_2d(values), kind)).view(np.uint8)
    return Weight("test", values.shape, stored, form or stored, lambda start, stop: raw[start:stop])


def with_scales(blocks, form, scales):
    """Stored blocks [n, bytes] with their scale set, and their minimum, if they have one, set to the same."""
    if form is QuantType.MXFP4:  # the nearest power of two
        exponents = np.broadcast_to(np.rint(np.log2(np.abs(scales))) + 128, len(blocks))
        return np.hstack([exponents[:, None].astype(np.uint8), blocks[:, 1:]])
    numbers = np.empty((len(blocks), 1 + (split(blocks[:0], form).minima is not None)))
    numbers[:] = np.reshape(scales, (-1, 1))
    raw = numbers.astype("<f4" if form.name.startswith("TERNARY") else "<f2").view(np.uint8)
    if form is QuantType.IQ1_M:  # a nibble at the top of each of its last four words
        blocks = blocks.copy()
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | (raw.view("<u2") >> np.arange(0, 16, 4) & 15) << 4
        return blocks
    at = _SCALE_AT.get(form, 0)
    return np.hstack([blocks[:, :at], raw, blocks[:, at + raw.shape[1] :]])


def stored_weight(raw, stored, form=None):
    shape = len(raw), raw.shape[1] // stored.nbytes(stored.block) * stored.block
    return Weight("test", shape, stored, form or stored, lambda start, stop: raw[start:stop])


def random_weight(rng, rows, columns, stored, form=None, size=1.0):
    """Values of about this size in any form. A coded form gets random bytes under scales of either sign."""
    if stored not in CODED:
        return weight(size * rng.standard_normal((rows, columns)), stored, form)
    blocks = rng.integers(0, 256, (rows * columns // stored.block, stored.nbytes(stored.block)), np.uint8)
    spread = np.sqrt(np.mean(decode(with_scales(blocks[:16], stored, 1), stored) ** 2))
    scales = size / spread * rng.uniform(0.5, 1.5, len(blocks)) * rng.choice([-1, 1], len(blocks))
    return stored_weight(with_scales(blocks, stored, scales).reshape(rows, -1), stored, form)


class Sketch(Recorder):
    """A recorder with one head size, one KV type, and a usual rope."""

    def __init__(self, head_size, kv):
        super().__init__()
        self.head_size, self.kv = head_size, kv
        self.rope = Rope(10000.0 ** -np.linspace(0, 1, head_size // 2, endpoint=False))

    def attend(self, q, k, v, scale, window=None, rope=None, spans=False):
        return self.attention(q, k, v, self.head_size, scale, rope or self.rope, Mask(window, spans=spans))

    def finish(self, logits=None, **outputs):
        plan = super().finish(logits, **outputs)
        return replace(plan, cache=plan.cache.stored_as(self.kv))


def recorder(head_size=16, kv="f16"):
    return Sketch(head_size, kv)


def attention_plan(rng, kv_heads, group, head_size, kv="f16", window=None, spans=False):
    """It uses the second of two layers, so that a layer's place in a page counts."""
    f = recorder(head_size, kv)
    tables = [
        rng.standard_normal((TOKENS + 1, heads * head_size))
        for heads in (kv_heads * group, kv_heads, kv_heads)
    ]
    for table in tables:
        table[POISON] = np.nan
    q, k, v = (f.embed(weight(table)) for table in tables)
    plan = f.finish(f.attend(q, k, v, 2 / np.sqrt(head_size), window, spans=spans))
    ops = (
        replace(x, cache=CacheLayer(0, 1)) if isinstance(x, RopeCache | Attention) else x for x in plan.ops
    )
    return replace(plan, ops=tuple(ops), cache=CacheShape((replace(plan.cache.paged[0], layers=2),)))


def sparse_plan(rng, kv_heads, group, head_size, block, count, kv="f16"):
    """It also gives its picks. The indexer reads small integers, so scores are exact and often tie."""
    f = recorder(head_size, kv)
    widths = (heads * head_size for heads in (kv_heads * group, kv_heads, kv_heads))
    qkv = tuple(f.embed(weight(rng.standard_normal((TOKENS, width)))) for width in widths)
    signs = [rng.integers(-1, 2, (TOKENS, heads, 32)) for heads in (3, 1)]
    signs[0][:, :, 0] = 1  # each head's largest, by which a GPU divides it
    index = tuple(f.embed(weight(x.reshape(TOKENS, -1))) for x in signs)
    out = f.sparse_attention(qkv, index, head_size, Rope(np.zeros(4)), block, count)
    return f.finish(out, picks=f._ops[-2].out)


def picture_plan():
    """A decoder with a deep stack, a second table, a rope on three axes, and spans in a window."""
    rng, f = np.random.default_rng(0), recorder(32)
    tables = [weight(rng.standard_normal((TOKENS, 32))) for _ in range(2)]
    x = f.add(f.stand_in(f.embed(tables[0], 1.5)), f.embed(tables[1], stand_in_token=3), 0.5)
    rope = replace(f.rope, axes=(0, 1, 2, 1) * 4)
    x = f.stand_in(f.add(x, f.attend(x, x, x, 0.05, 9, rope, spans=True)), 1)
    x = f.add(x, f.attend(x, x, x, 0.05, None, rope))
    return f.finish(f.clamp(f.stand_in(x, 1), -2.0, 3.0))


def picture_batch():
    """For `picture_plan`: a prompt with two pictures, and a shifted text that ends in a tree."""
    rng = np.random.default_rng(1)
    rows, positions = (
        rng.standard_normal((15, 64), np.float32),
        rng.integers(20, size=(24, 3), dtype=np.int32),
    )
    prompt = Segment(list(range(24)), 0, [0], [], 20, spans=[(2, 14), (18, 21)], positions=positions)
    prompt = prompt._replace(stand_ins=[(2, rows[:12]), (18, rows[12:])])
    return [prompt, Segment([5, 6, 7, 8], 0, [1], [-1, -1], 4, stand_ins=[(1, rows[:1])], shift=7)]


def random_tree(rng, nodes):
    return [int(rng.integers(-1, node)) if rng.random() < 0.4 else node - 1 for node in range(nodes)]


def path_to(node, parents):
    return [] if node < 0 else [*path_to(parents[node], parents), node]


def backend(plan, isa, *, threads=2, pages=4):
    if isa == "reference":
        made = ReferenceBackend(plan, CAPACITY)
    else:
        with mock.patch.dict(os.environ, FORERUN_ISA=isa):
            made = CpuBackend(plan, CAPACITY, threads)
    if pages:
        made.add_pages(pages)
    return made


def outputs(made, *batch):
    return made.run(batch).whole[: sum(segment.logits for segment in batch)].copy()


def text(tokens, start=0, pages=None):
    tokens = [int(token) for token in tokens]
    pages = list(range((start + len(tokens)) // PAGE + 1)) if pages is None else pages
    return Segment(tokens, start, pages, [], len(tokens))


def assert_same_bits(a, b):
    np.testing.assert_array_equal(a.view(np.uint32), b.view(np.uint32))


def on_every_isa(plan, rows):
    """The plan's output for tokens 0 to rows - 1, which must be the same bits everywhere."""
    results = [
        outputs(backend(plan, isa, threads=1 + i % 3), text(range(rows))) for i, isa in enumerate(ISAS)
    ]
    for result in results[1:]:
        assert_same_bits(result, results[0])
    return results[0]


def on_reference(plan, rows):
    return outputs(backend(plan, "reference"), text(range(rows)))
