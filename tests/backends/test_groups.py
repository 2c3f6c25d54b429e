"""Masks, layers without a rope, and cache groups that differ in shape, window and page numbers."""

import numpy as np
import pytest
import torch
from plans import ISAS, TOKENS, assert_same_bits, attention_plan, backend, outputs, recorder, text, weight

from forerun.plan.batch import Segment
from forerun.plan.ops import Mask
from forerun.plan.shapes import PAGE, PagedGroup

EVERY = [*ISAS, "reference"]


@pytest.mark.parametrize("isa", EVERY)
@pytest.mark.parametrize(
    "mask",
    [Mask(), Mask(20), Mask(spans=True), Mask(20, spans=True), Mask(20, spans=True, symmetric=True)],
    ids=lambda x: f"{x.window} {x.spans} {x.symmetric}",
)
def test_a_mask_without_a_rope_is_torchs_attention(isa, mask):
    rng, f = np.random.default_rng(0), recorder()
    tables = rng.standard_normal((3, 150, 32)).astype(np.float16).astype(np.float32)
    plan = f.finish(f.attention(*(f.embed(weight(x)) for x in tables), 32, 0.2, None, mask))
    made, spans = backend(plan, isa), [(30, 100), (100, 103), (149, 150)]
    found = [outputs(made, text(range(10))), outputs(made, text(range(10, 150), 10)._replace(spans=spans))]

    back = np.subtract.outer(np.arange(150), np.arange(150))
    seen = back >= 0
    for first, end in spans if mask.spans else ():
        seen[first:end, first:end] = True
    seen &= (abs(back) if mask.symmetric else back) < (mask.window or 150)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *torch.from_numpy(tables), attn_mask=torch.from_numpy(seen), scale=0.2
    )
    np.testing.assert_allclose(np.concatenate(found), expected, atol=1e-5)


def test_spans_have_the_same_bits_on_every_instruction_set_and_thread_count():
    plan = attention_plan(np.random.default_rng(1), 2, 3, 32, "q8", spans=True)
    tokens, found = np.random.default_rng(2).integers(TOKENS, size=700), []
    for threads, isa in enumerate([*ISAS, *ISAS], 1):
        made = backend(plan, isa, threads=threads, pages=11)
        made.run([text(tokens[:250])]), made.run([text(tokens[250:500], 250)])
        found.append(outputs(made, text(tokens[500:], 500)._replace(spans=[(505, 650)])))
        assert_same_bits(found[-1], found[0])


def mixed():
    rng, f = np.random.default_rng(3), recorder()
    x = f.embed(weight(rng.standard_normal((TOKENS, 64))))
    for head_size, window in [(32, 40), (64, None), (32, 40), (16, None)]:
        x = f.add(x, f.attention(x, x, x, head_size, 0.1, f.rope, Mask(window)))
    return f.finish(x)


def test_layers_that_remember_alike_form_a_group():
    assert mixed().cache.paged == (PagedGroup(2, 2, 32, 40), PagedGroup(1, 1, 64), PagedGroup(1, 4, 16))


@pytest.mark.parametrize("isa", EVERY)
def test_a_windowed_group_needs_only_the_pages_in_sight(isa):
    plan, tokens = mixed(), np.random.default_rng(4).integers(TOKENS, size=4 * PAGE)
    whole, lean = backend(plan, isa), backend(plan, isa, pages=0)
    lean.add_pages(4, groups=[1, 2])
    lean.add_pages(2, "0213", groups=[0])
    expected = outputs(whole, text(tokens))
    for page in range(4):
        own = [-1 if i < page - 1 else i % 2 for i in range(page + 1)]
        rows = slice(page * PAGE, (page + 1) * PAGE)
        segment = text(tokens[rows], page * PAGE, [3, 2, 1, 0])._replace(windows={0: own})
        assert_same_bits(outputs(lean, segment), expected[rows])
    np.testing.assert_allclose(
        expected, outputs(backend(plan, "reference"), text(tokens)), atol=5e-3, rtol=1e-3
    )


def test_a_page_that_the_window_still_reaches_cannot_be_missing():
    made = backend(mixed(), ISAS[0])
    made.run([Segment([1], PAGE + 39, [0, 1], [], 1, windows={0: [-1, 1]})])
    with pytest.raises(ValueError, match="page is out of range"):
        made.run([Segment([1], PAGE + 38, [0, 1], [], 1, windows={0: [-1, 1]})])
    with pytest.raises(ValueError, match="page is out of range"):  # a tree's row sees from its position
        made.run([Segment([1], PAGE + 39, [0, 1], [-1, -1], 1, windows={0: [-1, 1]})])
