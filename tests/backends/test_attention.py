import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from plans import ISAS, assert_same_bits, backend, outputs, recorder, text, weight

from forerun.plan.batch import Segment
from forerun.plan.ops import PAGE

TOKENS = 50
POISON = TOKENS  # its key and value are NaN
PAGES = 20

depths = st.sampled_from([0, 1, 30, 57, 63, 64, 65, 127, 128, 500, 511, 512, 513, 1020])
shapes = st.tuples(st.integers(1, 2), st.sampled_from([1, 3, 8]), st.sampled_from([16, 64, 80, 128]))


def attention_plan(rng, kv_heads, group, head_size):
    f = recorder(kv_heads, head_size, layers=2)
    tables = [
        rng.standard_normal((TOKENS + 1, heads * head_size))
        for heads in (kv_heads * group, kv_heads, kv_heads)
    ]
    for table in tables:
        table[POISON] = np.nan
    q, k, v = (f.embed(weight(table)) for table in tables)
    return f.finish(f.attention(q, k, v, layer=1, scale=2 / np.sqrt(head_size)))


def whole_groups(shape):
    kv_heads, group, head_size = shape
    return (2 if head_size % 32 else kv_heads), group, head_size


def filled(plan, isa, tokens, pages, **options):
    """A backend whose pages hold NaN, except for `tokens` at the start of `pages`."""
    made = backend(plan, isa, pages=PAGES, **options)
    made.run([text([POISON])._replace(logits=0)])
    made.copy_slots([0] * PAGES * PAGE, list(range(PAGES * PAGE)))
    for start in range(0, len(tokens), 200):
        made.run([text(tokens[start : start + 200], start, pages)._replace(logits=0)])
    return made


def random_tree(rng, nodes):
    return [int(rng.integers(-1, node)) if rng.random() < 0.4 else node - 1 for node in range(nodes)]


def path_to(node, parents):
    return [] if node < 0 else [*path_to(parents[node], parents), node]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 2**32), shape=shapes, depth=depths, chunk=st.integers(0, 40), nodes=st.integers(1, 20)
)
def test_chunks_and_trees_match_the_reference_and_read_no_dead_slot(seed, shape, depth, chunk, nodes):
    rng = np.random.default_rng(seed)
    plan = attention_plan(rng, *whole_groups(shape))
    before, pages = rng.integers(TOKENS, size=depth), rng.permutation(PAGES).tolist()
    batch = (
        text(rng.integers(TOKENS, size=3), 0, [pages.pop()]),
        text(rng.integers(TOKENS, size=chunk + nodes), depth, pages)._replace(
            parents=random_tree(rng, nodes)
        ),
    )
    results = [
        outputs(filled(plan, isa, before, pages, threads=1 + i % 3), *batch) for i, isa in enumerate(ISAS)
    ]
    # A key that lies between two halves may round the other way, and that moves a result by about this much.
    np.testing.assert_allclose(
        results[0], outputs(filled(plan, "reference", before, pages), *batch), atol=2e-3
    )
    assert np.isfinite(results[0]).all()
    for result in results[1:]:
        assert_same_bits(result, results[0])


@pytest.mark.parametrize("isa", ISAS)
@settings(max_examples=12, deadline=None, derandomize=True)
@given(seed=st.integers(0, 2**32), depth=depths, nodes=st.sampled_from([2, 9, 20, 150]))
def test_a_tree_row_has_the_bits_of_its_path_as_plain_text(isa, seed, depth, nodes):
    rng = np.random.default_rng(seed)
    plan, pages = attention_plan(rng, 2, 2, 16), list(range(PAGES))
    made = filled(plan, isa, rng.integers(TOKENS, size=depth), pages)
    tokens, parents = rng.integers(TOKENS, size=nodes).tolist(), random_tree(rng, nodes)
    if nodes == 150:  # a branch that spans whole tiles
        parents = [max(node - 2, -1) for node in range(nodes)]
    at_once = outputs(made, Segment(tokens, depth, pages, parents, nodes))

    cut = int(rng.integers(1, nodes))  # a drafter grows its tree over several passes
    made.run([Segment(tokens[:cut], depth, pages, parents[:cut], 0)])
    assert_same_bits(
        outputs(made, Segment(tokens[cut:], depth + cut, pages, parents, nodes - cut)), at_once[cut:]
    )

    for leaf in set(range(nodes)) - set(parents):
        path = path_to(leaf, parents)
        singly = [outputs(made, text([tokens[node]], depth + i, pages)) for i, node in enumerate(path)]
        assert_same_bits(np.concatenate(singly), at_once[path])


@pytest.mark.parametrize("isa", [*ISAS, "reference"])
def test_a_path_copied_into_place_serves_as_plain_text(isa):
    rng = np.random.default_rng(0)
    plan, pages = attention_plan(rng, 2, 1, 32), list(range(PAGES))
    before = rng.integers(TOKENS, size=62).tolist()
    made = filled(plan, isa, before, pages)
    made.run([Segment([POISON, 5, POISON, 6], 62, pages, [-1, -1, 0, 1], 0)])
    made.copy_slots([63, 65], [62, 63])
    plain = filled(plan, isa, [*before, 5, 6], pages)
    assert_same_bits(outputs(made, text([7], 64)), outputs(plain, text([7], 64)))
