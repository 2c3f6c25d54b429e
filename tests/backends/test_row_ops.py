"""The ops that work on a row by itself, against the reference and on every instruction set."""

import numpy as np
import pytest
from plans import (
    CAPACITY,
    ISAS,
    assert_same_bits,
    backend,
    on_every_isa,
    on_reference,
    outputs,
    recorder,
    text,
    weight,
)

from forerun.plan.batch import Segment
from forerun.plan.ops import Activation, Rope
from forerun.plan.record import expose
from forerun.plan.weights import QuantType

ROWS = 11


@pytest.fixture
def normal():
    rng = np.random.default_rng(0)
    return lambda *shape, form=QuantType.F32, size=1.0: weight(size * rng.standard_normal(shape), form)


def check(plan, tolerance=2e-5):
    found, expected = on_every_isa(plan, ROWS), on_reference(plan, ROWS)
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance * np.abs(expected).mean())
    return found


@pytest.mark.parametrize("function", Activation)
def test_each_gate_alone_and_after_a_matmul(normal, function):
    f = recorder()
    x, gate = f.embed(normal(ROWS, 64), scale=1.5), f.embed(normal(ROWS, 64, size=30))
    fused = f.gated_matmul(x, normal(64, 64), normal(64, 64), function)
    check(f.finish(f.join(f.gated(x, gate, function), fused)))


def test_a_bias_with_and_without_a_residual(normal):
    f = recorder()
    x = f.embed(normal(ROWS, 32))
    odd = f.matmul(x, normal(41, 32), bias=normal(41))
    check(f.finish(f.join(odd, f.matmul(x, normal(32, 32), residual=x, bias=normal(32)))))


@pytest.mark.parametrize("fused", [False, True])
def test_a_short_gain_norms_each_head(normal, fused):
    f = recorder()
    x = f.norm(f.embed(normal(ROWS, 96)), normal(48), 1e-6)
    check(f.finish(f.matmul(x, normal(8, 96)) if fused else x))


@pytest.mark.parametrize("block", [16, 128])
def test_the_inverse_hadamard_undoes_the_forward_one(normal, block):
    f = recorder()
    table, signs = normal(ROWS, 384), weight(np.sign(normal(384).floats()))
    turned = f.hadamard(f.embed(table), block, signs)
    found = check(f.finish(f.join(turned, f.hadamard(turned, block, signs, inverse=True))))
    np.testing.assert_allclose(found[:, 384:], table.floats(), atol=1e-5)


def test_each_layer_has_its_own_rope_which_may_be_partial_and_scaled(normal):
    f = recorder(head_size=32, layers=2)
    x = f.embed(normal(ROWS, 32))
    partial = f.attention(x, x, x, 0, 0.2, rope=Rope(np.array([1, 0.3, 0.1, 0.02]), 1.2))
    check(f.finish(f.join(partial, f.attention(x, x, x, 1, 0.2))), 2e-3)


def mixture(normal, scores, active, renormalized, form):
    f = recorder()
    x, count = f.embed(normal(ROWS, 64)), scores.shape[1]
    picks = f.matmul(f.embed(weight(np.eye(32)[:ROWS])), weight(np.pad(scores.T, [(0, 0), (0, 32 - ROWS)])))
    shapes = [(288, 64), (288, 64), (64, 288)]
    experts = [[normal(*shape, form=form, size=0.1) for shape in shapes] for _ in range(count)]
    return f.finish(f.experts(x, picks, experts, active, renormalized, residual=x))


@pytest.mark.parametrize(
    ("active", "renormalized", "form"),
    [(1, True, QuantType.F16), (3, False, QuantType.F32), (5, True, QuantType.Q8)],
)
def test_experts_do_not_depend_on_the_rows_beside(normal, active, renormalized, form):
    scores = normal(ROWS, 5).floats().round()  # with ties
    plan = mixture(normal, scores, active, renormalized, form)
    together = check(plan, 2e-3 if form.quantized else 2e-5)
    made = backend(plan, ISAS[0])
    assert_same_bits(np.concatenate([outputs(made, text([row])) for row in range(ROWS)]), together)


def test_a_score_that_is_not_a_number_spoils_the_row_even_if_it_is_not_chosen(normal):
    scores = normal(ROWS, 5).floats()
    scores[:, 4] = np.nan
    assert np.isnan(
        outputs(backend(mixture(normal, scores, 2, True, QuantType.F32), ISAS[0]), text([0]))
    ).all()


@pytest.mark.parametrize("isa", [ISAS[0], "reference"])
def test_marks_come_back_for_every_row_and_feed_a_companion(normal, isa):
    f = recorder(head_size=32)
    table, gain, head = normal(ROWS, 32), normal(32), normal(7, 32)
    x = f.mark("first", f.embed(table))
    plain = f.finish(f.matmul(f.mark("last", f.norm(f.attention(x, x, x, 0, 0.2), gain, 1e-6)), head))
    target = backend(expose(plain, ["last", "first"]), isa)
    logits = target.run([Segment([3, 1, 4], 0, [0], [], 1)])
    expected = outputs(backend(plain, isa), text([3, 1, 4]))
    assert_same_bits(logits.whole[:1], expected[2:])
    assert_same_bits(logits.hidden[:3, 32:], table.floats()[[3, 1, 4]])

    f = recorder(head_size=32)
    reader = target.companion(f.finish(f.matmul(f.hidden(32), head)), CAPACITY, own_cache=False)
    assert_same_bits(
        outputs(reader, text([0, 0, 0])._replace(hidden=logits.hidden[:3, :32].copy())), expected
    )
