"""A model whose guesses hit in the layers that a test chooses, and steps to put a mesh through."""

from dataclasses import replace

import numpy as np
import plans

from forerun.backends.cpu import CpuBackend
from forerun.mesh.rewrite import Speculation
from forerun.plan import ops
from forerun.plan.batch import Capacity, Segment
from forerun.plan.record import expose

CAPACITY = Capacity(rows=256, top_k=4)
WIDTH, TOKENS, WINDOW, PROMPT = 32, 40, 16, 200
PAGES, OTHER_PAGES = [5, 1, 3, 0], [2, 7, 4, 6]
# A letter a layer. h: values are nearly alike, so any guess is close; m: they are not; w: a sliding window.
CASES = [
    ("hhhh", 0.1),
    ("mmmm", 0.1),
    ("hmhm", 0.1),
    ("mhhh", 0.1),
    ("hwhw", 0.1),
    ("whmh", 0.1),
    ("mmmm", 0.8),  # rows of one batch part ways
    ("mmmm", 1e9),
    ("hmhm", 0.0),
]


def model(pattern, seed=0, kv="f16"):
    """Its residual, a gate and an exposed tensor are all live across attention."""
    rng, f = np.random.default_rng(seed), plans.recorder(1, WIDTH, len(pattern), kv)

    def matrix(rows=WIDTH, scale=1.0):
        return plans.weight(scale * rng.standard_normal((rows, WIDTH)) / np.sqrt(WIDTH))

    gain, x = plans.weight(np.ones(WIDTH)), f.embed(matrix(TOKENS, np.sqrt(WIDTH)))
    for layer, kind in enumerate(pattern):
        h = f.norm(x, gain, 1e-6)
        q, k, gate = (f.matmul(h, matrix()) for _ in range(3))
        v = f.matmul(h, matrix(scale=0.1), bias=gain) if kind == "h" else f.matmul(h, matrix())
        h = f.attention(q, k, v, layer, 0.3, window=20 if kind == "w" else None)
        x = f.mark(str(layer), f.matmul(f.gated(h, gate, ops.Activation.SIGMOID), matrix(), residual=x))
    return expose(f.finish(f.matmul(f.norm(x, gain, 1e-6), matrix(TOKENS))), ["0", "2"])


def how(tolerance):
    return Speculation(tolerance, WINDOW)


def device(plan, threads=1):
    return CpuBackend(plan, CAPACITY, threads)


def by_hand(plan, tolerance):
    """The emulation that a mesh must equal, written apart from the mesh's own."""
    listed = []
    for op in plan.ops:
        if isinstance(op, ops.Attention) and op.window is None:
            guess = ops.Attention(ops.Tensor(WIDTH), op.q, op.layer, op.scale, WINDOW, sinks=WINDOW)
            exact = ops.Attention(ops.Tensor(WIDTH), op.q, op.layer, op.scale, None)
            listed += [guess, exact, ops.Choose(op.out, guess.out, exact.out, tolerance, op.layer)]
        else:
            listed.append(op)
    return device(replace(plan, ops=tuple(listed)))


def row(token, start, pages=PAGES):
    return Segment([token], start, pages, [], 1, speculative=1)


def play(backend):
    """Prompts, single rows, a tree, and batches with and without an exact row. Gives each step's results."""
    text, found = np.random.default_rng(1).integers(TOKENS, size=2 * PROMPT).tolist(), []

    def step(*batch):
        logits, rows = backend.run(batch), sum(len(x.tokens) for x in batch)
        wanted = [logits.top_ids, logits.top_values, logits.log_sums, logits.whole]
        bits = [x[: sum(x.logits for x in batch)].tobytes() for x in wanted] + [
            logits.hidden[:rows].tobytes()
        ]
        found.append((bits, None if logits.hits is None else logits.hits[:, :rows].tolist()))

    backend.add_pages(4)
    backend.add_pages(4, "0213")
    step(Segment(text[:PROMPT], 0, PAGES, [], 1))
    for i in range(4):
        step(row(text[i], PROMPT + i))
    step(row(7, PROMPT + 4), Segment(text[PROMPT:], 0, OTHER_PAGES, [], 1))
    step(Segment([1, 2, 3, 4], PROMPT + 5, PAGES, [-1, -1, 1], 4, speculative=4))
    last = PAGES[3] * 64 + (PROMPT + 5) % 64
    backend.copy_slots([last + 2, last + 3], [last + 1, last + 2])
    step(row(5, PROMPT + 8), row(6, PROMPT, OTHER_PAGES))
    step(Segment([8, 9], PROMPT + 9, PAGES, [], 0, speculative=2))
    step(row(3, PROMPT + 11))
    return found


def read_cache(backend):
    """Bits that depend on every key and value that `play` left, in every layer."""
    batch = [Segment([1], PROMPT + 12, PAGES, [], 1), Segment([1], PROMPT + 1, OTHER_PAGES, [], 1)]
    return backend.run(batch).whole[:2].tobytes()
