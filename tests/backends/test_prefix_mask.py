"""Attention to the first and last positions only, and the test of it as a guess."""

from dataclasses import replace

import numpy as np
import pytest
from plans import (
    CAPACITY,
    ISAS,
    POISON,
    TOKENS,
    assert_same_bits,
    attention_plan,
    backend,
    outputs,
    path_to,
    text,
)

from forerun.options import Switches
from forerun.plan import ops
from forerun.plan.batch import Segment
from forerun.plan.mesh_ops import Choose
from forerun.plan.shapes import PAGE


def windowed(plan, size):
    changed = (
        replace(op, mask=ops.Mask(size, prefix=size)) if isinstance(op, ops.Attention) else op
        for op in plan.ops
    )
    return replace(plan, ops=tuple(changed))


def filled(plan, isa, rng, depth, threads=2):
    """A few pages of text, used over and over to reach the depth; and two free ones after."""
    made = backend(plan, isa, threads=threads, pages=6)
    for page in range(4):
        made.run([text(rng.integers(TOKENS, size=PAGE), pages=[page])])
    return made, [*rng.integers(3, size=depth // PAGE).tolist(), 3, 4, 5]


@pytest.mark.parametrize(
    ("kv_heads", "group", "head_size", "kv", "size", "depth"),
    [
        (8, 1, 64, "f16", 128, 2047),
        (2, 3, 32, "q8", 5, 125),
        (1, 2, 32, "q4", 100, 700),
        (2, 1, 16, "f16", 600, 1720),
        (4, 2, 16, "f16", 64, 120),
    ],
)
def test_a_row_sees_the_same_prefix_and_window_alone_and_in_a_tree(
    kv_heads, group, head_size, kv, size, depth
):
    plan = windowed(attention_plan(np.random.default_rng(0), kv_heads, group, head_size, kv), size)
    tokens, parents = list(range(14)), [-1, 0, 0, 2, 1, 3, 5, 6, 7, 8, 9, 10, -1]
    found = {}
    for i, isa in enumerate(["reference", *ISAS]):
        made, pages = filled(plan, isa, np.random.default_rng(1), depth, threads=1 + i % 3)
        if i:
            made.configure(["0123", "0213"][i % 2], Switches())
        found[isa] = outputs(made, Segment(tokens, depth, pages, parents, len(tokens)))
        if i:
            assert_same_bits(found[isa], found[ISAS[0]])
            for place, node in enumerate([-1, *path_to(11, parents)]):
                assert_same_bits(
                    outputs(made, text([1 + node], depth + place, pages))[0], found[isa][1 + node]
                )
    np.testing.assert_allclose(found[ISAS[0]], found["reference"], atol=2e-3)


def test_the_middle_is_not_read_and_a_short_text_is_exact():
    rng = np.random.default_rng(2)
    plan = attention_plan(rng, 2, 2, 32)
    exact = backend(plan, ISAS[0], pages=6)
    guessing = exact.companion(windowed(plan, 70), CAPACITY, own_cache=False)
    short = text(rng.integers(TOKENS, size=140))
    assert_same_bits(outputs(guessing, short), outputs(exact, short))

    exact.run([text([POISON] * PAGE, pages=[3])])
    deep = text([1], 30 * PAGE, [0, 1, *[3] * 26, 0, 1, 4])
    assert np.isfinite(outputs(guessing, deep)).all()
    assert np.isnan(outputs(exact, deep)).all()


@pytest.mark.parametrize("isa", [*ISAS, "reference"])
def test_only_a_speculative_row_takes_its_guess_and_only_within_the_tolerance(isa):
    plan = attention_plan(np.random.default_rng(3), 1, 1, 32)
    *tables, _, _, select = plan.ops
    q, k = (op.table.floats()[:12] for op in tables[:2])
    errors = np.linalg.norm(q - k, axis=1) / np.linalg.norm(k, axis=1)
    tolerance = float(np.median(errors))
    offered = ops.Input("hits", 2)
    choice = Choose(tables[0].out, tables[1].out, tolerance, offered.out, layer=1, out=select.x)
    outs = {**plan.outputs, "hits": offered.out}
    made = backend(replace(plan, ops=(offered, *tables, choice, select), outputs=outs), isa)
    may = np.outer(np.arange(13) >= 3, [0, 1]).astype(np.float32)
    logits = made.run([text([*range(12), POISON])._replace(inputs={"hits": may})])
    hits = (errors <= tolerance) & (np.arange(12) >= 3)
    assert logits.named["hits"][:13, 1].tolist() == [*hits, False]
    assert_same_bits(logits.whole[:12], np.where(hits[:, None], q, k))
