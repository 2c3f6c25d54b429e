"""Attention with sinks, over latents, over another layer's keys and values, and with queries that grow."""

import numpy as np
import pytest
from plans import ISAS, assert_same_bits, backend, outputs, path_to, random_tree, text, weight

from forerun.errors import ForerunError
from forerun.plan.batch import Segment
from forerun.plan.ops import Attention, Mask, Rope
from forerun.plan.record import Recorder

TOKENS = 30
SEGMENTS = [(60, 3), (9, 0), (21, 1)]  # rows, and how many of them want logits
FREQUENCIES = 100.0 ** -np.linspace(0, 1, 8)


def plan_of(kind):
    rng, f = np.random.default_rng(0), Recorder()
    size, heads, kv_heads = {"latent": (576, 5, 1), "many latents": (64, 52, 1)}.get(kind, (32, 6, 2))
    q, k, v = (f.embed(weight(rng.standard_normal((TOKENS, n * size)))) for n in (heads, kv_heads, kv_heads))
    rope = Rope(FREQUENCIES, 1.1, *(0.3, 40) * (kind == "growing"))
    sinks = weight(rng.uniform(0, 6, heads)) if kind == "sinks" else None
    out = f.attention(q, k, None if "latent" in kind else v, size, size**-0.5, rope, Mask(), sinks)
    return f.finish(f.attention_like(out, f.add(q, out)) if kind == "shared" else out)


KINDS = ["sinks", "latent", "many latents", "shared", "growing"]


@pytest.mark.parametrize("kind", KINDS)
def test_every_instruction_set_follows_the_reference(kind):
    tokens = np.random.default_rng(1).integers(TOKENS, size=90)
    first, *rest = (outputs(backend(plan_of(kind), isa), text(tokens)) for isa in ISAS)
    for other in rest:
        assert_same_bits(other, first)
    np.testing.assert_allclose(first, outputs(backend(plan_of(kind), "reference"), text(tokens)), atol=2e-3)


@pytest.mark.parametrize("layout", ["tiled", "0213", "3120"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_tree_across_the_end_of_a_span_has_the_bits_of_plain_text(kind, layout):
    rng, plan = np.random.default_rng(2), plan_of(kind)
    trunk, guesses = (rng.integers(TOKENS, size=n).tolist() for n in (509, 9))
    made, plain = backend(plan, ISAS[0], threads=3, pages=0), backend(plan, ISAS[0], threads=1, pages=9)
    made.add_pages(9, layout)
    for each in (made, plain):
        each.run([text(trunk[:255])]), each.run([text(trunk[255:], 255)])
    parents, pages = random_tree(rng, 9), list(range(9))
    for node, found in enumerate(outputs(made, Segment(guesses, 509, pages, parents, 9))):
        path = [guesses[i] for i in path_to(node, parents)]
        assert_same_bits(found, outputs(plain, text(path, 509))[-1])

    made.copy_slots([509 + i for i in path_to(8, parents)], list(range(509, 509 + len(path))))
    assert_same_bits(*(outputs(each, text([1], 509 + len(path))) for each in (made, plain)))


def test_layers_that_fill_no_cache_run_only_the_rows_that_want_logits():
    plan, tokens = plan_of("shared"), np.random.default_rng(3).integers(TOKENS, size=60).tolist()
    assert [op.out.selected for op in plan.ops_of(Attention)] == [False, True]
    whole = outputs(backend(plan, ISAS[0]), text(tokens))
    batch = [Segment(tokens[:count], 0, [page], [], wanted) for page, (count, wanted) in enumerate(SEGMENTS)]
    assert_same_bits(outputs(backend(plan, ISAS[0]), *batch), whole[[57, 58, 59, 20]])


def test_a_latent_is_held_once_and_a_reader_of_another_layer_holds_nothing():
    assert plan_of("latent").cache.page_bytes == 64 * 576 * 2
    assert plan_of("shared").cache == plan_of("sinks").cache
    with pytest.raises(ForerunError, match="kv=q8 cannot hold this model's latent cache"):
        plan_of("latent").cache.stored_as("q8")
