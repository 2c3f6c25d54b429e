"""Generated attention cases: each is checked against the reference, and bit for bit on another schedule."""

import numpy as np
import pytest
from plans import (
    ISAS,
    POISON,
    TOKENS,
    assert_same_bits,
    attention_plan,
    backend,
    outputs,
    path_to,
    random_tree,
    text,
)

from forerun.options import CACHE_LAYOUTS, COMPUTE_LAYOUTS, Switches
from forerun.plan.batch import Segment
from forerun.plan.shapes import PAGE

MODELS, CASES_EACH = 125, 24
SAMPLE = 28  # models that the slow builds run: every head size, KV type and layout is among them
SLABS = (9, 1, 14, 16)
PAGES = sum(SLABS)
EDGES = (0, 16, 64, 128, 192, 448, 512, 576, 1024, 1536)
WINDOWS = (None, None, None, 1, 5, 64, 65, 200, 512, 700)
KV_TYPES = ("f16", "q8", "q4", "q8-q4", "f16", "q8", "q4", "q4-f16", "f16-q8")


def generated_model(number):
    rng = np.random.default_rng(number)
    head_size = (64, 80, 128, 256, 32, 96, 64)[number % 7]
    kv = "f16" if head_size == 80 else KV_TYPES[number % len(KV_TYPES)]
    kv_heads = int(rng.choice({80: [2, 4], 128: [1, 2, 3], 256: [1, 2]}.get(head_size, [1, 2, 3, 5])))
    window = WINDOWS[rng.integers(len(WINDOWS))]
    return (
        rng,
        attention_plan(rng, kv_heads, int(rng.choice([1, 1, 2, 3, 4, 7])), head_size, kv, window),
        window,
    )


def prepared(plan, isa, layouts, threads=1):
    """Page 0 holds a key and a value for each token, NaN for the last."""
    made = backend(plan, isa, threads=threads, pages=0)
    for count, layout in zip(SLABS, layouts, strict=True):
        made.add_pages(count, layout)
    made.run([text(range(POISON + 1))._replace(logits=0)])
    return made


def generated_batch(rng, window):
    """Segments, and a slot of page 0 for each slot of their pages: NaN wherever no row may look."""
    free, batch, sources, targets = (1 + rng.permutation(PAGES - 1)).tolist(), [], [], []
    for _ in range(rng.choice([1, 1, 2, 3])):
        edges = EDGES[: rng.choice([4, 7, 10]) if not batch else 4]
        start = max(int(rng.choice(edges) + rng.choice([-9, -3, -2, -1, -1, 0, 0, 1, 2, 30])), 0)
        rows = int(rng.choice([1, 1, 1, 2, 3, 4, 6, 13] if start > 200 or rng.random() < 0.9 else [50, 70]))
        parents = random_tree(
            rng, min(int(rng.choice([0, 0, rows, rows, rows + 5, rows // 2])), start + rows)
        )
        trunk = start + rows - len(parents)
        pages = [free.pop() for _ in range((start + rows - 1) // PAGE + 1)]
        live = np.zeros(len(pages) * PAGE, bool)
        for slot in range(start, start + rows):
            branch = [trunk + node for node in path_to(slot - trunk, parents)]
            live[[*range(min(slot + 1, trunk)), *branch][-(window or 0) :]] = True
        live[start:] = False
        sources += np.where(live, rng.integers(TOKENS, size=len(live)), POISON).tolist()
        targets += (np.array(pages)[:, None] * PAGE + np.arange(PAGE)).ravel().tolist()
        batch.append(Segment(rng.integers(TOKENS, size=rows).tolist(), start, pages, parents, rows))
    return batch, sources, targets


@pytest.mark.parametrize(
    "number", [n if n < SAMPLE else pytest.param(n, marks=pytest.mark.exhaustive) for n in range(MODELS)]
)
def test_attention_matches_the_reference_and_its_bits_ignore_the_schedule(number):
    rng, plan, window = generated_model(number)
    layouts = [CACHE_LAYOUTS[(number + 7 * i) % len(CACHE_LAYOUTS)] for i in range(len(SLABS))]
    arms = (
        prepared(plan, "reference", layouts),
        prepared(plan, ISAS[0], ["tiled"] * len(SLABS)),
        prepared(plan, ISAS[number // 2 % len(ISAS)], layouts, threads=(2, 3, 5)[number % 3]),
    )
    for _ in range(CASES_EACH):
        batch, sources, targets = generated_batch(rng, window)
        switches = Switches(scan_once=rng.random() < 0.5, alignment=rng.random() < 0.5)
        arms[-1].configure(str(rng.choice(COMPUTE_LAYOUTS)), switches)
        for made in arms:
            made.copy_slots(sources, targets)
        expected, plain, varied = (outputs(made, *batch) for made in arms)
        assert np.isfinite(plain).all()
        # Against quantized values a share keeps 15 bits, counted from the largest of its tile.
        assert np.abs(plain - expected).max() < (1e-3 if plan.cache.paged[0].values.quantized else 2e-5)
        assert_same_bits(varied, plain)
