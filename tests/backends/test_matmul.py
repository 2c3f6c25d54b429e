import itertools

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
    recorder,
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
