"""A model whose guesses hit in the layers that a test chooses, and steps to put a mesh through."""

from dataclasses import replace

import numpy as np
import plans

from forerun.backends.cpu import CpuBackend
from forerun.mesh.rewrite import Speculation
from forerun.plan import ops
from forerun.plan.batch import Capacity, Segment
from forerun.plan.mesh_ops import Choose
from forerun.plan.passes import expose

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
    rng, f = np.random.default_rng(seed), plans.recorder(WIDTH, kv)

    def matrix(rows=WIDTH, scale=1.0):
        return plans.weight(scale * rng.standard_normal((rows, WIDTH)) / np.sqrt(WIDTH))

    gain, x = plans.weight(np.ones(WIDTH)), f.embed(matrix(TOKENS, np.sqrt(WIDTH)))
    for layer, kind in enumerate(pattern):
        h = f.norm(x, gain, 1e-6)
        q, k, gate = (f.matmul(h, matrix()) for _ in range(3))
        v = f.matmul(h, matrix(scale=0.1), bias=gain) if kind == "h" else f.matmul(h, matrix())
        h = f.attend(q, k, v, 0.3, window=20 if kind == "w" else None)
        x = f.mark(str(layer), f.matmul(f.gated(h, gate, ops.Activation.SIGMOID), matrix(), residual=x))
    return expose(f.finish(f.matmul(f.norm(x, gain, 1e-6), matrix(TOKENS))), ["0", "2"])


def how(tolerance):
    return Speculation(tolerance, WINDOW)


def device(plan, threads=1):
    return CpuBackend(plan, CAPACITY, threads)


def offering(made, plan):
    """Makes the backend of a plan with Choose ops take plain batches."""
    guessed, run = [op.mask.window is None for op in plan.ops_of(ops.Attention)], made.run

    def offer(x):
        hits = np.zeros((len(x.tokens), len(guessed)), np.float32)
        hits[len(hits) - x.lossy :] = guessed
        return x._replace(inputs={"hits": hits})

    made.run = lambda batch: run([offer(x) for x in batch])
    return made


def by_hand(plan, tolerance):
    """The emulation that a mesh must equal, written apart from the mesh's own."""
    layers = plan.ops_of(ops.Attention)
    hits = ops.Input("hits", len(layers))
    listed = [hits]
    for op in plan.ops:
        if isinstance(op, ops.Attention) and op.mask.window is None:
            guess = ops.Attention(op.q, op.cache, op.scale, ops.Mask(WINDOW, prefix=WINDOW))
            exact = ops.Attention(op.q, op.cache, op.scale)
            listed += [
                guess,
                exact,
                Choose(guess.out, exact.out, tolerance, hits.out, layers.index(op), out=op.out),
            ]
        else:
            listed.append(op)
    return offering(
        device(replace(plan, ops=tuple(listed), outputs={**plan.outputs, "hits": hits.out})), plan
    )


def row(token, start, pages=PAGES):
    return Segment([token], start, pages, [], 1, lossy=1)


def play(backend):
    """Prompts, single rows, a tree, and batches with and without an exact row. Gives each step's results."""
    text, found = np.random.default_rng(1).integers(TOKENS, size=2 * PROMPT).tolist(), []

    def step(*batch):
        logits, rows = backend.run(batch), sum(len(x.tokens) for x in batch)
        wanted = [logits.top_ids, logits.top_values, logits.log_sums, logits.whole]
        bits = [x[: sum(x.logits for x in batch)].tobytes() for x in wanted] + [
            logits.named["hidden"][:rows].tobytes()
        ]
        found.append((bits, logits.named["hits"][:rows].T.tolist() if "hits" in logits.named else None))

    backend.add_pages(4)
    backend.add_pages(4, "0213")
    step(Segment(text[:PROMPT], 0, PAGES, [], 1))
    for i in range(4):
        step(row(text[i], PROMPT + i))
    step(row(7, PROMPT + 4), Segment(text[PROMPT:], 0, OTHER_PAGES, [], 1))
    step(Segment([1, 2, 3, 4], PROMPT + 5, PAGES, [-1, -1, 1], 4, lossy=4))
    last = PAGES[3] * 64 + (PROMPT + 5) % 64
    backend.copy_slots([last + 2, last + 3], [last + 1, last + 2])
    step(row(5, PROMPT + 8), row(6, PROMPT, OTHER_PAGES))
    step(Segment([8, 9], PROMPT + 9, PAGES, [], 0, lossy=2))
    step(row(3, PROMPT + 11))
    return found


def read_cache(backend):
    """Bits that depend on every key and value that `play` left, in every layer."""
    batch = [Segment([1], PROMPT + 12, PAGES, [], 1), Segment([1], PROMPT + 1, OTHER_PAGES, [], 1)]
    return backend.run(batch).whole[:2].tobytes()
