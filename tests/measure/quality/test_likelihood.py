import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from forerun import ForerunError
from forerun.engine import Engine
from forerun.measure.internals import logit_rows, runner_of
from forerun.measure.quality.likelihood import Mean, likelihood
from forerun.measure.quality.scoring import cut_windows
from forerun.options import Options

TOKENS = np.random.default_rng(0).integers(3, 279, 150).tolist()


def rows(*distributions):
    return [np.log(np.float32(each)) + 7 for each in distributions]


def test_the_figures_are_those_worked_out_on_paper():
    found = likelihood([0, 1], rows([0.25, 0.75], [0.2, 0.8]), rows([0.6, 0.4], [0.2, 0.8]))
    kl = 0.6 * math.log(0.6 / 0.25) + 0.4 * math.log(0.4 / 0.75)
    apart = found.divergence
    assert found.perplexity.value == pytest.approx((0.25 * 0.8) ** -0.5, 1e-5)
    assert apart.baseline_perplexity.value == pytest.approx((0.6 * 0.8) ** -0.5, 1e-5)
    assert apart.perplexity_ratio.value == pytest.approx((0.6 / 0.25) ** 0.5, 1e-5)
    assert (apart.kl.value, apart.kl_p99, apart.kl_max) == pytest.approx((kl / 2, 0.99 * kl, kl), 1e-5)
    assert apart.top1_agreement == Mean(0.5, None)


def test_a_padded_head_is_compared_on_the_tokens_that_both_have():
    apart = likelihood([0], rows([0.3, 0.6, 0.1]), rows([1 / 3, 2 / 3])).divergence
    assert apart.kl_max == pytest.approx(0, abs=1e-9)


def test_logits_that_are_not_finite_are_refused():
    with pytest.raises(ForerunError, match="not finite"):
        likelihood([0], [np.float32([0, np.nan])])


def test_a_run_of_tokens_that_err_together_counts_as_one_sample():
    samples = np.random.default_rng(0).normal(size=50)
    usual = samples.std(ddof=1) / math.sqrt(50)
    assert Mean.of(samples, block=1).error == pytest.approx(usual)
    assert Mean.of(np.repeat(samples, 32)).error == pytest.approx(usual)


@given(st.integers(1, 60), st.sampled_from([[], [-1]]), st.integers(2, 20), st.integers(1, 19))
def test_windows_score_every_token_after_the_depth_once(count, start, context, depth):
    assume(depth < min(context, count + len(start)))
    tokens = list(range(count))
    windows = cut_windows(tokens, start, context, depth)
    assert [token for window in windows for token in window.targets] == (start + tokens)[depth:]
    assert all(x.targets and len(x.tokens) <= context and x.tokens[: len(start)] == start for x in windows)


@pytest.mark.parametrize("stepwise", [False, True])
@pytest.mark.parametrize("depth", [1, 32, 33, 149])
def test_perplexity_is_that_of_the_librarys_scores(tiny_folder, depth, stepwise):
    engine = Engine(tiny_folder, Options(threads=1, draft="off", prefill_chunk=32))
    found = likelihood(TOKENS[depth:], logit_rows(engine, TOKENS, depth, stepwise))
    assert runner_of(engine).cache.pool.taken == 0
    assert found.perplexity.value == pytest.approx(
        math.exp(-np.mean(engine.score(TOKENS)[depth - 1 :])), 1e-5
    )


def test_stepwise_scoring_prefills_the_depth_and_then_runs_one_token_a_step(engine, monkeypatch):
    backend, sizes = runner_of(engine).backend, []
    run = backend.run
    monkeypatch.setattr(backend, "run", lambda batch: sizes.append(len(batch[0].tokens)) or run(batch))
    assert len(list(logit_rows(engine, TOKENS, 140, stepwise=True))) == 10
    assert sizes == [128, 12, *[1] * 9]


def test_memory_does_not_hold_a_row_for_each_token():
    def stream():
        return (np.full(20_000, i, np.float32) for i in range(500))

    tracemalloc.start()
    try:
        likelihood([0] * 500, stream(), stream())
        assert tracemalloc.get_traced_memory()[1] < 50 * 80_000
    finally:
        tracemalloc.stop()
