"""The samplers in any order, against their definitions written out plainly and against transformers."""

import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sampling.test_sampler import log_softmax, logits_of, ranked, sampler_for

from forerun import _native
from forerun.sampling.order import DEFAULT_ORDER
from forerun.speculate.specinfer import draw_by_trials, sample_trials
from forerun.speculate.tree import Proposal


def kept(sampler, logits):
    """Each surviving token's log-probability."""
    ids, values = sampler.survivors(logits, 0)
    pairs = zip(range(len(values)) if ids is None else ids.tolist(), values.tolist(), strict=True)
    return normalised({token: value * sampler.scale for token, value in pairs if value > -math.inf})


def normalised(values):
    return dict(zip(values, log_softmax(list(values.values())), strict=True))


def until(order, logprobs, mass):
    before = np.cumsum([0, *(math.exp(logprobs[token]) for token in order)])
    return [token for token, so_far in zip(order, before, strict=False) if so_far < mass]


def plainly(name, values, params, text):
    """One sampler, from logits by token to the same."""
    if name == "temperature":
        return {token: value / params.temperature for token, value in values.items()}
    if name == "penalties":
        penalty = params.repeat_penalty
        return {x: (v / penalty if v > 0 else v * penalty) if x in text else v for x, v in values.items()}
    if name == "dry":  # with a base of 1, a repeat's length does not matter
        repeating = {text[n + 1] for n in range(len(text) - 1) if text[n] == text[-1]}
        return {
            token: value - params.dry_multiplier * (token in repeating) for token, value in values.items()
        }
    logprobs = normalised(values)
    order = sorted(values, key=lambda token: (-values[token], token))
    if name == "top_k":
        order = order[: params.top_k]
    elif name == "top_p":
        order = until(order, logprobs, params.top_p)
    elif name == "min_p":
        order = [token for token in order if values[token] >= values[order[0]] + math.log(params.min_p)]
    elif name == "top_n_sigma":
        least = values[order[0]] - params.top_n_sigma * np.std(list(values.values())) - 1e-9
        order = [token for token in order if values[token] >= least]
    elif name == "typ_p":
        entropy = -sum(math.exp(x) * x for x in logprobs.values())
        order = until(sorted(order, key=lambda x: abs(logprobs[x] + entropy)), logprobs, params.typical_p)
    else:
        order = order[max(sum(math.exp(x) >= params.xtc_threshold for x in logprobs.values()) - 1, 0) :]
    return {token: values[token] for token in order}


SETTINGS = st.fixed_dictionaries(
    {
        "samplers": st.lists(st.sampled_from(DEFAULT_ORDER), unique=True),
        "temperature": st.sampled_from([0.4, 2.5]),
        "top_k": st.sampled_from([3, 9, 300]),
        "top_p": st.sampled_from([0.31, 0.93]),
        "min_p": st.sampled_from([0.002, 0.2]),
        "typical_p": st.sampled_from([0.2, 0.95]),
        "top_n_sigma": st.sampled_from([0.7, 6]),
        "xtc_threshold": st.sampled_from([0.002, 0.1]),
        "repeat_penalty": st.sampled_from([1.5, 0.7]),
        "logit_bias": st.dictionaries(st.integers(0, 4), st.sampled_from([-math.inf, -1, 6]), max_size=2),
        "seed": st.integers(0, 2**32),
    }
)
FIXED = {"xtc_probability": 1, "dry_multiplier": 1.5, "dry_base": 1, "dry_allowed_length": 1}


@settings(max_examples=200)
@given(SETTINGS, st.sampled_from([6, 40, 400, 2500]), st.sampled_from([0.5, 3]))
def test_any_order_is_followed_and_the_shortcut_changes_no_bit(chosen, vocabulary, spread):
    rng = np.random.default_rng(chosen["seed"])
    row = np.float32(rng.normal(0, spread, vocabulary))
    logits, text = logits_of(row, 8), rng.choice(ranked(row)[:4], 6).tolist()
    fast, plain = (sampler_for(vocabulary, text, on, **FIXED, **chosen) for on in (True, False))
    biased = {token: value + chosen["logit_bias"].get(token, 0) for token, value in enumerate(row.tolist())}
    values = {token: value for token, value in biased.items() if value > -math.inf}
    for name in chosen["samplers"]:
        values = plainly(name, values, fast.params, text)
    expected = normalised(values)

    assert kept(fast, logits) == kept(plain, logits) == pytest.approx(expected, abs=1e-4)
    assert fast.draw(logits, 0) == max(expected, key=lambda x: expected[x] + _native.gumbel(fast.key, x))


@pytest.mark.parametrize("samplers", ["typ_p", "temperature;typ_p;top_k", "top_k;min_p;top_p;temperature"])
@pytest.mark.parametrize("mass", [0.2, 0.9])
def test_transformers_keeps_the_same_tokens(samplers, mass):
    import torch
    from transformers.generation import logits_process as theirs

    warpers = {
        "typ_p": theirs.TypicalLogitsWarper(mass),
        "temperature": theirs.TemperatureLogitsWarper(1.7),
        "top_k": theirs.TopKLogitsWarper(30),
        "top_p": theirs.TopPLogitsWarper(mass),
        "min_p": theirs.MinPLogitsWarper(0.02),
    }
    chosen = {"typical_p": mass, "top_p": mass, "temperature": 1.7, "top_k": 30, "min_p": 0.02}
    for row in np.float32(np.random.default_rng(0).normal(0, 3, (5, 1000))):
        scores = torch.tensor(row[None], dtype=torch.float64)
        for name in samplers.split(";"):
            scores = warpers[name](None, scores)
        expected = {n: x for n, x in enumerate(scores[0].log_softmax(0).tolist()) if x > -math.inf}
        sampler = sampler_for(1000, samplers=samplers, **chosen)
        assert kept(sampler, logits_of(row, 64)) == pytest.approx(expected, abs=1e-5)


def test_a_greedy_draw_takes_the_best_of_what_came_before_the_temperature():
    logits, xtc = logits_of(np.log([0.1, 0.4, 0.3, 0.2]), 2), {"xtc_probability": 1, "xtc_threshold": 0.15}
    assert sampler_for(4, temperature=0, **xtc).draw(logits, 0) == 1
    assert sampler_for(4, temperature=0, **xtc, samplers="xtc;top_k;temperature").draw(logits, 0) == 3


@pytest.mark.parametrize("specinfer", [False, True])
def test_xtcs_coin_falls_at_its_rate_and_apart_from_the_draw(specinfer):
    logits, draws = logits_of(np.log([0.5, 0.3, 0.2]), 3), 4000
    sampler, counts = sampler_for(3, xtc_probability=0.3, xtc_threshold=0.25), Counter()
    for _ in range(draws):
        trials = sample_trials(Proposal([0, 1, 2], [0.7, 0.1, 0.2]), sampler.key, 2)
        token = draw_by_trials(sampler, logits, 0, trials) if specinfer else sampler.draw(logits, 0)
        counts[token] += 1
        sampler.observe(token)
    expected = draws * (0.7 * np.array([0.5, 0.3, 0.2]) + 0.3 * np.array([0, 0.6, 0.4]))
    assert sum((counts[token] - due) ** 2 / due for token, due in enumerate(expected)) < 12


def test_a_drafter_sees_the_coin_that_the_target_will_after_its_guesses():
    logits, sampler = logits_of(np.log([0.5, 0.3, 0.2]), 3), sampler_for(3, xtc_probability=0.5)
    path = (0, 1, 2, 2, 1, 0, 0, 1)
    foreseen = [sampler.shortlist(logits.top_ids[0], logits.top_values[0], path[:n])[0] for n in range(8)]
    assert {len(ids) for ids in foreseen} == {1, 3}
    for ids, token in zip(foreseen, path, strict=True):
        assert ids.tolist() == list(kept(sampler, logits))
        sampler.observe(token)


def mirostat_count(version, logprobs, mu):
    """Algorithms 1 and 2 of Basu et al., on log-probabilities from the likeliest down."""
    if version == 2:
        return max(int((-logprobs / math.log(2) <= mu).sum()), 1)
    ranks, falls = np.log(np.arange(2, 101) / np.arange(1, 100)), -np.diff(logprobs[:100])
    s = ranks @ falls / (ranks @ ranks)
    return max(int(((s - 1) * 2**mu / (1 - len(logprobs) ** (1 - s))) ** (1 / s)), 1)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("tau", [3, 8])
def test_mirostat_follows_the_paper_and_reaches_its_surprise(version, tau):
    rng, mu, surprises = np.random.default_rng(version), 2 * tau, []
    sampler = sampler_for(
        3000, mirostat=version, mirostat_tau=tau, mirostat_eta=0.2, temperature=1.1, top_k=2
    )
    row = np.float32(-1.2 * np.log(rng.permutation(3000) + 1) + rng.normal(0, 0.05, 3000))
    logits, order = logits_of(row, 64), ranked(row)
    logprobs = log_softmax(np.float64(row[order]) / 1.1)
    for step in range(200):
        count = mirostat_count(version, logprobs, mu)
        if step % 10 == 0:
            assert kept(sampler, logits).keys() == set(order[:count])
        token = sampler.draw(logits, 0)
        surprises.append(-log_softmax(logprobs[:count])[order.index(token)] / math.log(2))
        mu -= 0.2 * (surprises[-1] - tau)
        sampler.observe(token)
    assert np.mean(surprises) == pytest.approx(tau, abs=0.4)


@pytest.mark.parametrize("row", [[0, 0, 0, 0], [0, -math.inf, -math.inf, -math.inf], [9e4, 0, -9e4, -9e4]])
@pytest.mark.parametrize("temperature", [1e-6, 1000])
@pytest.mark.parametrize(
    "chosen",
    [
        *({"mirostat": n, "mirostat_tau": tau, "mirostat_eta": 1000} for n in (1, 2) for tau in (0, 1000)),
        {"typical_p": 0},
        {"top_n_sigma": 1000},
        {"xtc_probability": 1, "xtc_threshold": 0},
        {"dry_multiplier": 1000, "dry_base": 1000, "dry_allowed_length": 0, "top_n_sigma": 1, "top_p": 0.5},
        {"dry_multiplier": 1000, "dry_base": 1000, "repeat_penalty": 1000, "samplers": "dry;temp;penalties"},
    ],
    ids=str,
)
def test_the_ends_of_the_ranges_still_draw_a_possible_token(row, temperature, chosen):
    sampler = sampler_for(4, [0] * 30, temperature=temperature, post_sampling_probs=True, **chosen)
    for _ in range(4):
        token = sampler.draw(logits_of(row, 2), 0)
        assert row[token] > -math.inf
        assert math.isfinite(sampler.logprob(logits_of(row, 2), 0, token).logprob)
        sampler.observe(token)
