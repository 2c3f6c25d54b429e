import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from plans import (
    ISAS,
    WRITABLE,
    assert_same_bits,
    backend,
    on_every_isa,
    on_reference,
    outputs,
    random_weight,
    recorder,
    stored_weight,
    text,
    weight,
)

from forerun.plan.weights import QuantType, Weight

quick = settings(max_examples=25, deadline=None, derandomize=True)
seeds = st.integers(0, 2**32 - 1)


def activations(rng, rows, width):
    return rng.standard_t(3, (rows, width)) * 10 ** rng.uniform(-2, 2, (rows, 1))


def assert_close(got, expected, tolerance=3e-6):
    scale = np.abs(expected).max(axis=1, keepdims=True) + 1e-30
    np.testing.assert_allclose(got / scale, expected / scale, atol=tolerance, rtol=0)


@pytest.mark.parametrize("form", WRITABLE)
@quick
@given(seed=seeds, rows=st.integers(1, 40), width=st.integers(8, 100), groups=st.integers(1, 9))
def test_matmul_matches_the_reference(form, seed, rows, width, groups):
    rng, f = np.random.default_rng(seed), recorder()
    x = f.embed(weight(activations(rng, rows, 32 * groups)))
    plan = f.finish(f.matmul(x, weight(rng.standard_normal((width, 32 * groups)), form)))
    assert_close(on_every_isa(plan, rows), on_reference(plan, rows))


@pytest.mark.parametrize("stored", [QuantType.Q8, QuantType.BF16])
@pytest.mark.parametrize("rows", [1, 7, 203])
def test_a_matrix_with_headroom_matches_the_reference_and_nearly_the_exact_product(stored, rows):
    rng, f = np.random.default_rng(rows), recorder()
    x, matrix = activations(rng, rows, 96), weight(rng.standard_normal((45, 96)), stored, QuantType.Q8)
    inputs = f.embed(weight(x))
    plan = f.finish(f.concat(f.matmul(inputs, replace(matrix, headroom=True)), f.matmul(inputs, matrix)))
    found, exact = on_every_isa(plan, rows), x @ matrix.floats().T
    assert_close(found, on_reference(plan, rows))
    assert np.linalg.norm(found[:, :45] - exact) < 0.02 * np.linalg.norm(exact)
    assert not np.array_equal(found[:, :45], found[:, 45:])


def test_headroom_is_enough_for_the_extreme_bytes_and_keeps_a_nan():
    """Each row is one quad over and over. The last two have sums that rounding takes to the very limit."""
    quads = [*itertools.product([-1, 0, 1], repeat=4), (31.5, 31.5, 31.5, 31.5), (-61.5, -61.5, -1.5, -1.5)]
    x = np.tile(np.array(quads)[:, [0, 1, 0, 1, 2, 3, 2, 3]], 4)
    x[0, 9] = np.nan
    raw = np.repeat(np.array([[0x7F], [0x80]], np.uint8), 34, axis=1)
    raw[:, :2] = np.ones(1, np.float16).view(np.uint8)
    matrix, f = replace(stored_weight(raw, QuantType.Q8), headroom=True), recorder()
    plan = f.finish(f.matmul(f.embed(weight(x)), matrix))
    found = on_every_isa(plan, len(x))
    np.testing.assert_allclose(found[1:], on_reference(plan, len(x))[1:], rtol=1e-6)
    assert np.isnan(found[0]).all()


@pytest.mark.parametrize("form", [QuantType.BF16, QuantType.Q8, QuantType.Q4_K, QuantType.IQ2_XS])
def test_rows_that_go_in_blocks_have_the_bits_that_they_have_alone(form):
    rng, f, width = np.random.default_rng(0), recorder(), 2048
    x = f.embed(weight(activations(rng, 50, width)))
    gate, up, by_heads = (random_weight(rng, 64, n, form, size=0.01) for n in (width, width, width // 2))
    both = f.matmul(x, by_heads, f.gated_matmul(x, gate, up), heads=2)
    plan = f.finish(f.matmul(x, gate, both, weight(rng.standard_normal(64))))
    made, tokens = backend(plan, ISAS[0], threads=3), np.arange(243) % 50
    assert_same_bits(outputs(made, text(tokens)), outputs(made, text(range(50)))[tokens])


@pytest.mark.parametrize(("stored", "form"), list(itertools.product(WRITABLE, WRITABLE)))
def test_packing_converts_exactly_as_the_gguf_package_does(stored, form):
    rng, f = np.random.default_rng(0), recorder()
    values = activations(rng, 70, 288)  # past a panel, and past the 256 columns that are converted at once
    values[0] = 0
    values[1] = np.arange(288) % 32 * 0.5  # with a largest of 127, these are ties
    values[1, ::32] = 127
    values[2, :2] = 1000, -1000
    values[2, [47, 48, 94, 95]] = -1000, 1000, -1000, 1000
    values[3] *= 1e-6  # subnormal as f16
    plan = f.finish(f.embed(weight(values, stored, form)))
    np.testing.assert_array_equal(on_every_isa(plan, 70), on_reference(plan, 70))


@pytest.mark.parametrize(
    ("form", "extremes"), [(QuantType.Q8, [0x80, 0x7F]), (QuantType.Q4, [0x00, 0xFF, 0x0F])]
)
def test_the_largest_integers_do_not_saturate(form, extremes):
    one = np.float16(1).tobytes()
    raw = np.array([list(one + bytes([byte]) * (form.nbytes(32) - 2)) for byte in extremes], np.uint8)
    matrix = Weight("extremes", (len(raw), 32), form, form, lambda start, stop: raw[start:stop])
    signs = np.array([[1] * 32, [-1] * 32, [1, -1] * 16, [1, 1, -1, -1] * 8, [-1, -1, 1, 1] * 8])
    f = recorder()
    plan = f.finish(f.matmul(f.embed(weight(127 * signs)), matrix))
    np.testing.assert_array_equal(on_every_isa(plan, len(signs)), 127 * signs @ matrix.floats().T)


@quick
@given(seed=seeds, rows=st.integers(1, 20), gate=st.sampled_from(WRITABLE), up=st.sampled_from(WRITABLE))
def test_gated_matmul_matches_the_reference_for_any_two_forms(seed, rows, gate, up):
    rng, f = np.random.default_rng(seed), recorder()
    x = f.embed(weight(activations(rng, rows, 64)))
    matrices = (weight(rng.standard_normal((50, 64)), form) for form in (gate, up))
    plan = f.finish(f.gated_matmul(x, *matrices))
    assert_close(on_every_isa(plan, rows), on_reference(plan, rows), 2e-5)


@quick
@given(seed=seeds, groups=st.integers(1, 20))
def test_norm_matches_the_reference(seed, groups):
    rng, f = np.random.default_rng(seed), recorder()
    x = f.embed(weight(activations(rng, 5, 32 * groups)))
    plan = f.finish(f.norm(x, weight(rng.standard_normal(32 * groups)), 1e-5))
    assert_close(on_every_isa(plan, 5), on_reference(plan, 5))


@pytest.mark.parametrize("form", [QuantType.BF16, QuantType.Q8])
def test_fused_norms_and_residuals_match_the_reference(form):
    rng, f = np.random.default_rng(1), recorder()

    def matrix():
        return weight(rng.standard_normal((64, 64)) / 8, form)

    x = f.embed(weight(rng.standard_normal((9, 64))))
    h = f.norm(x, weight(rng.standard_normal(64)), 1e-5)
    first = f.matmul(h, matrix(), residual=x)
    plan = f.finish(f.matmul(h, matrix(), residual=first))
    assert_close(on_every_isa(plan, 9), on_reference(plan, 9))


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("form", WRITABLE)
def test_a_row_has_the_same_bits_in_any_tile(isa, form):
    rng, f = np.random.default_rng(2), recorder()
    x = f.embed(weight(activations(rng, 35, 160)))
    made = backend(f.finish(f.matmul(x, weight(rng.standard_normal((40, 160)), form))), isa)
    alone = np.concatenate([outputs(made, text([row])) for row in range(35)])
    for rows in range(2, 36):
        assert_same_bits(outputs(made, text(range(rows))), alone[:rows])


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("form", WRITABLE)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_quantizing_never_hides_a_value_that_is_not_finite(isa, form, bad):
    values = np.ones((2, 64))
    values[0, 37] = bad
    for x, w in ((values, np.ones((2, 64))), (np.ones((2, 64)), values)):
        f = recorder()
        result = outputs(
            backend(f.finish(f.matmul(f.embed(weight(x)), weight(w, QuantType.F32, form))), isa), text([0, 1])
        )
        assert not np.isfinite(result[0, 0])
        assert result[1, 1] == pytest.approx(64, rel=1e-3)
