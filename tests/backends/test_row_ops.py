"""The ops that work on a row by itself, against the reference and on every instruction set."""

import numpy as np
import pytest
import torch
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

from forerun.load.derived import row_range
from forerun.plan.batch import Segment
from forerun.plan.ops import Activation, Rope
from forerun.plan.passes import expose, with_lm_head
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
    check(f.finish(f.concat(f.gated(x, gate, function), fused)))


@pytest.mark.parametrize(
    ("function", "theirs"),
    [
        (Activation.SCALE, lambda x: 30 * x),
        (Activation.SOFTCAP, lambda x: 30 * (x / 30).tanh()),
        (Activation.SILU, torch.nn.functional.silu),
        (Activation.GELU, lambda x: torch.nn.functional.gelu(x, approximate="tanh")),
        (Activation.GELU_ERF, torch.nn.functional.gelu),
        (Activation.RELU2, lambda x: x.relu() ** 2),
        (Activation.SIGMOID, torch.sigmoid),
        (Activation.ROOT_SIGMOID, lambda x: (x.abs().clamp_min(1e-6).sqrt() * x.sign()).sigmoid()),
    ],
)
def test_an_elementwise_function_is_torchs_alone_and_with_a_factor_and_a_term(normal, function, theirs):
    f, tables = recorder(), [normal(ROWS, 32, size=size) for size in (20, 1, 1)]
    x, times, plus = (f.slice(f.embed(table), 0, 27) for table in tables)  # no whole number of vectors
    found = check(
        f.finish(f.concat(f.elementwise(x, function, 30), f.elementwise(x, function, 30, times, plus)))
    )
    x, times, plus = (torch.from_numpy(table.floats()[:, :27]) for table in tables)
    np.testing.assert_allclose(
        found, torch.hstack([theirs(x), theirs(x) * times + plus]), rtol=1e-5, atol=5e-5
    )


@pytest.mark.parametrize(("size", "biased"), [(96, True), (48, True), (32, False)])
def test_layer_norm_is_torchs_over_a_row_or_each_head(normal, size, biased):
    f, table = recorder(), weight(normal(ROWS, 96).floats() + 5)
    gain, bias = normal(size), normal(size) if biased else None
    found = check(f.finish(f.layer_norm(f.embed(table), gain, 1e-5, bias)))
    x, gain, bias = (w and torch.from_numpy(w.floats()) for w in (table, gain, bias))
    expected = torch.nn.functional.layer_norm(x.reshape(ROWS, -1, size), [size], gain, bias, 1e-5)
    np.testing.assert_allclose(found, expected.reshape(ROWS, -1), atol=2e-5)


def test_a_slice_takes_columns_of_the_row_or_of_each_head(normal):
    f, table = recorder(), normal(ROWS, 96)
    x = f.embed(table)
    found = check(f.finish(f.concat(f.slice(x, 5, 96), f.slice(x, 8, 11, heads=3))))
    assert_same_bits(found, table.floats()[:, [*range(5, 96), 8, 9, 10, 40, 41, 42, 72, 73, 74]].copy())


@pytest.mark.parametrize("isa", [ISAS[0], "reference"])
def test_a_plan_may_have_several_inputs_and_outputs_and_neither_cache_nor_logits(isa):
    f = recorder()
    a, b = f.input("a", 3), f.input("b", 3)
    made = backend(f.finish(total=f.add(a, b, scale=2), both=f.concat(b, a)), isa)
    rows = np.arange(12, dtype=np.float32).reshape(2, 2, 3)
    named = made.run([Segment([0, 0], 0, [], [], 0, inputs={"b": rows[1], "a": rows[0]})]).named
    assert named["total"][:2].tolist() == [[12, 15, 18], [21, 24, 27]]
    assert named["both"][1].tolist() == [9, 10, 11, 3, 4, 5]


def test_a_cap_on_the_logits_survives_a_shorter_head(normal):
    f, head = recorder(), normal(40, 32)
    plan = f.finish(f.elementwise(f.matmul(f.embed(normal(ROWS, 32)), head), Activation.SOFTCAP, 2))
    assert_same_bits(check(with_lm_head(plan, weight(head.floats()[:7]))), check(plan)[:, :7].copy())


def test_a_bias_with_and_without_a_residual(normal):
    f = recorder()
    x = f.embed(normal(ROWS, 32))
    odd = f.matmul(x, normal(41, 32), bias=normal(41))
    check(f.finish(f.concat(odd, f.matmul(x, normal(32, 32), residual=x, bias=normal(32)))))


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
    found = check(f.finish(f.concat(turned, f.hadamard(turned, block, signs, inverse=True))))
    np.testing.assert_allclose(found[:, 384:], table.floats(), atol=1e-5)


def test_each_layer_has_its_own_rope_which_may_be_partial_and_scaled(normal):
    f = recorder(32)
    x = f.embed(normal(ROWS, 32))
    partial = f.attend(x, x, x, 0.2, rope=Rope(np.array([1, 0.3, 0.1, 0.02]), 1.2))
    check(f.finish(f.concat(partial, f.attend(x, x, x, 0.2))), 2e-3)


def mixture(normal, scores, active, renormalized, form, function=Activation.SILU):
    f = recorder()
    x, count = f.embed(normal(ROWS, 64)), scores.shape[1]
    picks = f.matmul(f.embed(weight(np.eye(32)[:ROWS])), weight(np.pad(scores.T, [(0, 0), (0, 32 - ROWS)])))
    shapes = [(288, 64), (288, 64), (64, 288)]
    experts = [[normal(*shape, form=form, size=0.1) for shape in shapes] for _ in range(count)]
    return f.finish(
        f.add(x, f.experts(x, f.route(picks, active, renormalized), *zip(*experts, strict=True), function))
    )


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


@pytest.mark.parametrize(("renormalized", "shares"), [(True, [0.5, 0.5]), (False, [0.4, 0.4])])
def test_routing_gives_the_best_experts_and_their_shares_with_ties_to_the_lower(renormalized, shares):
    f = recorder()
    scores = f.slice(f.embed(weight(np.log(np.tile([1, 4, 1, 4], (ROWS, 8))))), 0, 4)
    np.testing.assert_allclose(
        check(f.finish(f.route(scores, 2, renormalized)))[0], [1, 3, *shares], rtol=1e-6
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0, 4, 0.9, 0.8]),
        ({"factors": weight([2, 1, 1, 1, 3, 1])}, [0, 4, 1.8, 2.4]),
        ({"bias": weight([-0.5, 0, 0, 0, 0, 0])}, [4, 2, 0.8, 0.7]),  # it picks, and is no part of a share
        ({"groups": 3, "kept": 1}, [2, 3, 0.7, 0.6]),  # the pairs add up to 1.0, 1.3 and 1.1
        ({"groups": 3, "kept": 2}, [4, 2, 0.8, 0.7]),
    ],
)
@pytest.mark.parametrize("renormalized", [False, True])
def test_sigmoid_routing_with_a_bias_groups_and_factors(settings, expected, renormalized):
    f, odds = recorder(), np.resize([0.9, 0.1, 0.7, 0.6, 0.8, 0.3], (ROWS, 96))
    scores = f.slice(f.embed(weight(np.log(odds / (1 - odds)))), 0, 6)
    found = check(f.finish(f.route(scores, 2, renormalized, sigmoid=True, **settings)))[0]
    total = odds[0, expected[:2]].sum() if renormalized else 1
    np.testing.assert_allclose(found * [1, 1, total, total], expected, rtol=1e-6)


@pytest.mark.parametrize(("gated", "function"), [(1, Activation.CLAMPED_SWIGLU), (0, Activation.RELU2)])
def test_experts_may_have_biases_and_may_lack_gates(normal, gated, function):
    f = recorder()
    x, shapes = f.embed(normal(ROWS, 64)), [(96, 64)] * (1 + gated) + [(64, 96)]
    sizes = [1.0] * (1 + gated) + [0.002]  # the first products often pass the clamp
    stacks = [tuple(normal(*shape, size=n) for _ in range(5)) for shape, n in zip(shapes, sizes, strict=True)]
    biases = tuple(normal(5 * rows) for rows, _ in shapes)
    routes = f.route(f.slice(x, 0, 5), 2, True)
    check(f.finish(f.experts(x, routes, *[()] * (1 - gated), *stacks, function, biases)))


@pytest.mark.parametrize("form", [QuantType.F32, QuantType.Q8, QuantType.Q5_0])
def test_a_matmul_by_heads_is_each_head_by_its_own_rows(normal, form):
    f = recorder()
    x, matrix = f.embed(normal(ROWS, 192)), normal(3 * 32, 64, form=form, size=0.1)
    apart = [f.matmul(f.slice(x, 64 * i, 64 * i + 64), row_range(matrix, 32 * i, 32)) for i in range(3)]
    found = check(f.finish(f.concat(f.matmul(x, matrix, heads=3), *apart)))
    assert_same_bits(found[:, :96].copy(), found[:, 96:].copy())


def test_heads_that_were_cut_in_two_join_again(normal):
    f, table = recorder(), normal(ROWS, 96)
    x = f.embed(table)
    assert_same_bits(
        check(f.finish(f.concat(f.slice(x, 0, 5, 3), f.slice(x, 5, 32, 3), heads=3))), table.floats()
    )


@pytest.mark.parametrize("fused", [False, True])
def test_a_norm_in_groups_has_a_gain_for_every_column(normal, fused):
    f, table, gain = recorder(), normal(ROWS, 96), normal(96)
    x = f.norm(f.embed(table), gain, 1e-6, groups=2)
    found = check(f.finish(f.matmul(x, weight(np.eye(96))) if fused else x))
    halves = table.floats().reshape(ROWS, 2, 48)
    expected = (halves / np.sqrt((halves**2).mean(axis=2, keepdims=True))).reshape(ROWS, 96) * gain.floats()
    np.testing.assert_allclose(found, expected, atol=2e-5)


def test_one_number_gates_a_whole_row(normal):
    f, table = recorder(), normal(ROWS, 96)
    x, values = f.embed(table), table.floats()
    found = check(f.finish(f.elementwise(f.slice(x, 3, 4), Activation.SIGMOID, times=x, plus=x)))
    np.testing.assert_allclose(found, values / (1 + np.exp(-values[:, 3:4])) + values, atol=1e-5)


def test_experts_take_any_activation(normal):
    check(mixture(normal, normal(ROWS, 5).floats(), 2, True, QuantType.F32, Activation.GELU))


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
    plain = f.finish(f.matmul(f.mark("last", f.norm(f.attend(x, x, x, 0.2), gain, 1e-6)), head))
    target = backend(expose(plain, ["last", "first"]), isa)
    logits = target.run([Segment([3, 1, 4], 0, [0], [], 1)])
    expected = outputs(backend(plain, isa), text([3, 1, 4]))
    assert_same_bits(logits.whole[:1], expected[2:])
    assert_same_bits(logits.named["hidden"][:3, 32:], table.floats()[[3, 1, 4]])

    f = recorder(head_size=32)
    reader = target.companion(f.finish(f.matmul(f.input("hidden", 32), head)), CAPACITY, own_cache=False)
    assert_same_bits(
        outputs(reader, text([0, 0, 0])._replace(inputs={"hidden": logits.named["hidden"][:3, :32].copy()})),
        expected,
    )
