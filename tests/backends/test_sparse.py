"""The indexer and sparse attention."""

from dataclasses import replace

import numpy as np
import pytest
from plans import ISAS, TOKENS, assert_same_bits, backend, path_to, random_tree, sparse_plan, text

from forerun.plan.ops import Attention


def results(made, *batch):
    out, rows = made.run(batch), sum(len(x.tokens) for x in batch)
    return np.hstack([out.whole[:rows], out.named["picks"][:rows]])


def prefilled(plan, isa, tokens, threads=1, layout="tiled"):
    made = backend(plan, isa, threads=threads, pages=0)
    made.add_pages(24, layout)
    return made, np.vstack([results(made, text(tokens[i : i + 250], i)) for i in range(0, len(tokens), 250)])


@pytest.mark.parametrize(("kv", "block", "count"), [("f16", 4, 5), ("q8-q4", 3, 30), ("f16", 1, 2)])
def test_the_kernels_agree_with_the_reference(kv, block, count):
    rng = np.random.default_rng(0)
    plan, tokens = sparse_plan(rng, 2, 3, 32, block, count, kv), rng.integers(0, TOKENS, 140)
    ours, truth = (prefilled(plan, isa, tokens)[1] for isa in (ISAS[0], "reference"))
    assert np.array_equal(ours[:, -count:], truth[:, -count:])
    np.testing.assert_allclose(ours, truth, atol=2e-3)


@pytest.mark.parametrize("kv", ["f16", "q8"])
def test_a_row_has_the_same_bits_in_a_prompt_alone_and_in_a_tree(kv):
    """The picks fill more than a span, and the text more than one task of the indexer."""
    rng = np.random.default_rng(1)
    plan, tokens = sparse_plan(rng, 1, 2, 32, 4, 140, kv), rng.integers(0, TOKENS, 1100).tolist()
    truth, parents = prefilled(plan, ISAS[0], tokens)[1], [*random_tree(rng, 9), -1, *range(9, 18)]
    path, trunk = path_to(len(parents) - 1, parents), 1082
    guesses = [*rng.integers(0, TOKENS, 9), *tokens[trunk : trunk + len(path)]]
    for i, isa in enumerate(ISAS):
        made, rows = prefilled(plan, isa, tokens[:trunk], 3 - i % 3, "0132" if i % 2 else "tiled")
        assert_same_bits(rows, truth[:trunk])
        assert_same_bits(results(made, text(tokens[trunk : trunk + 1], trunk))[0], truth[trunk])
        beside, tree = text(tokens[:3], pages=[23]), text(guesses, trunk)._replace(parents=parents)
        rows = results(made, beside, tree)
        assert_same_bits(rows[:3], truth[:3])
        assert_same_bits(rows[3:][path], truth[trunk : trunk + len(path)])


def test_attention_is_dense_within_the_budget_and_not_past_it():
    rng = np.random.default_rng(2)
    plan, tokens = sparse_plan(rng, 2, 2, 16, 4, 20), rng.integers(0, TOKENS, 100)
    whole = replace(
        plan, ops=tuple(replace(x, picks=None) if isinstance(x, Attention) else x for x in plan.ops)
    )
    sparse, dense = (prefilled(x, ISAS[0], tokens)[1] for x in (plan, whole))
    assert_same_bits(sparse[:83], dense[:83])
    assert (sparse[83:] != dense[83:]).any(axis=1).all()
