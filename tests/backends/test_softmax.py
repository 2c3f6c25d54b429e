import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from plans import CAPACITY, ISAS, backend, recorder, text, weight

from forerun import _native


def softmax(rows, isa):
    f = recorder()
    return backend(f.finish(f.embed(weight(rows))), isa).run([text(range(len(rows)))])


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 2**32),
    groups=st.sampled_from([1, 3, 17, 1537]),
    step=st.sampled_from([1e-9, 0.5, 50]),
)
def test_top_k_and_log_sum_match_the_reference_with_ties(seed, groups, step):
    rows = (np.round(np.random.default_rng(seed).normal(0, 4, (3, 32 * groups)) / step) * step).astype(
        np.float32
    )
    expected = softmax(rows, "reference")
    results = [softmax(rows, isa) for isa in ISAS]
    for result in results:
        np.testing.assert_array_equal(result.top_ids[:3], expected.top_ids)
        np.testing.assert_array_equal(result.top_values[:3], expected.top_values)
        np.testing.assert_allclose(result.log_sums[:3], expected.log_sums, atol=1e-6, rtol=0)
        np.testing.assert_array_equal(result.log_sums[:3], results[0].log_sums[:3])


@pytest.mark.parametrize("isa", ISAS)
def test_a_long_faint_tail_is_not_lost_beside_a_likely_token(isa):
    row = np.full((1, 250_016), -17, np.float32)
    row[0, 0] = 0
    assert softmax(row, isa).log_sums[0] == pytest.approx(
        np.logaddexp.reduce(row[0].astype(np.float64)), abs=1e-6
    )


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("where", [slice(0, 1), slice(700, 701), slice(None)])
def test_a_row_that_is_not_finite_shows_in_its_sum_alone(isa, bad, where):
    rows = np.zeros((2, 1056), np.float32)
    rows[0, where] = bad
    result = softmax(rows, isa)
    assert not np.isfinite(result.log_sums[0])
    assert result.log_sums[1] == pytest.approx(np.log(1056))
    assert result.top_ids[1].tolist() == list(range(CAPACITY.top_k))


@settings(max_examples=100, deadline=None, derandomize=True)
@given(seed=st.integers(0, 2**32), count=st.integers(1, 3000), k=st.integers(0, 200))
def test_top_k_of_any_length_matches_the_reference(seed, count, k):
    row = np.random.default_rng(seed).choice(np.float32([-np.inf, -1, -0.0, 0, 1e-40, 1, 2.5]), count)
    ids, values = _native.top_k(row, k)
    np.testing.assert_array_equal(ids, np.argsort(-row, kind="stable")[:k])
    np.testing.assert_array_equal(values, row[ids])
