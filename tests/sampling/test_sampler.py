import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from engine.rig import core_of, text
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun import LLM, SamplingParams, _native
from forerun.options import Switches
from forerun.plan.batch import Logits
from forerun.sampling.bans import BannedStrings, SpellingIndex
from forerun.sampling.params import complete
from forerun.sampling.sampler import Sampler


def log_softmax(values):
    values = np.asarray(values, np.float64)
    return values - np.logaddexp.reduce(values)


def ranked(values):
    return sorted(range(len(values)), key=lambda token: (-values[token], token))


def logits_of(row, k):
    row = np.float32(row)
    ids = np.int32(ranked(row)[:k])
    return Logits(ids[None], row[ids][None], np.logaddexp.reduce(np.float64(row))[None], row[None])


def sampler_for(vocabulary, prompt=(0,), prefilter=True, **chosen):
    params = complete(SamplingParams(**{"temperature": 1, "seed": 0} | chosen), {}, vocabulary)
    return Sampler(params, list(prompt), vocabulary, prefilter)


def naive(row, params, prompt, answer):
    """The log-probability of each token that may be drawn, likeliest first."""
    values = [float(value) + (params.logit_bias or {}).get(token, 0) for token, value in enumerate(row)]
    outside = max(len(prompt) + len(answer) - params.repeat_last_n, 0) if params.repeat_last_n >= 0 else 0
    prompt, answer = prompt[outside:], answer[max(outside - len(prompt), 0) :]
    for token in {*prompt, *answer}:
        values[token] *= 1 / params.repeat_penalty if values[token] > 0 else params.repeat_penalty
    for token, count in Counter(answer).items():
        values[token] -= params.presence_penalty + count * params.frequency_penalty
    kept = [token for token in ranked(values) if values[token] > -math.inf]
    if params.temperature == 0:
        return {kept[0]: 0.0}
    scaled = np.array(values) / params.temperature
    if params.top_k > 0:
        kept = kept[: params.top_k]
    if params.top_p < 1:
        before = np.cumsum([0, *np.exp(log_softmax(scaled[kept]))])
        kept = [token for n, token in enumerate(kept) if n == 0 or before[n] < params.top_p]
    kept = [token for token in kept if math.exp(scaled[token] - scaled[kept[0]]) >= params.min_p]
    return dict(zip(kept, log_softmax(scaled[kept]), strict=True))


# Logits and penalties are short binary fractions, so that ties abound and f32 holds every sum exactly.
SETTINGS = st.fixed_dictionaries(
    {
        "temperature": st.sampled_from([1, 0, 0.3, 2.5]),
        "top_k": st.sampled_from([0, -1, 1, 3, 8, 9, 40, 10**30]),
        "top_p": st.sampled_from([1, 0, 0.31373, 0.90173, 0.99913]),
        "min_p": st.sampled_from([0, 0.001, 0.3, 1]),
        "repeat_penalty": st.sampled_from([1, 2, 0.5]),
        "repeat_last_n": st.sampled_from([-1, 0, 1, 2, 5, 10**30]),
        "presence_penalty": st.sampled_from([0, 0.5, -1.5]),
        "frequency_penalty": st.sampled_from([0, 0.25, -0.75]),
        "logit_bias": st.dictionaries(st.integers(0, 4), st.sampled_from([-math.inf, -1, 6]), max_size=2),
        "logprobs": st.sampled_from([0, 3, 20, 10**30]),
        "post_sampling_probs": st.booleans(),
        "seed": st.integers(-(2**63), 2**64 - 1),
    }
)


@settings(max_examples=1000)
@given(SETTINGS, st.sampled_from([5, 30, 300]), st.sampled_from([0.3, 3]), st.booleans())
def test_every_combination_matches_a_naive_sampler(chosen, vocabulary, spread, prefilter):
    rng = np.random.default_rng(chosen["seed"] % 2**32)
    row = np.round(rng.normal(-1, spread, vocabulary) * 4) / 4
    logits, prompt, answer = logits_of(row, 8), rng.choice(ranked(row)[:12], 4).tolist(), []
    sampler = sampler_for(vocabulary, prompt, prefilter, **chosen)
    for _ in range(4):
        expected = naive(row, sampler.params, prompt, answer)
        token = sampler.draw(logits, 0)
        assert token == max(expected, key=lambda x: expected[x] + _native.gumbel(sampler.key, x))

        if not chosen["post_sampling_probs"]:
            expected = dict(zip(ranked(row), log_softmax(row)[ranked(row)], strict=True))
        reported = sampler.logprob(logits, 0, token)
        assert list(reported.top) == list(expected)[: chosen["logprobs"]]
        assert all(abs(value - expected[x]) < 1e-5 for x, value in reported.top.items())
        assert abs(reported.logprob - expected[token]) < 1e-5
        assert reported.top.get(token, reported.logprob) == reported.logprob
        sampler.observe(token)
        answer.append(token)


@pytest.mark.parametrize(
    "chosen",
    [
        {"temperature": 0},
        {"temperature": 0, "repeat_penalty": 1.3},
        {"top_k": 64},
        {"top_k": 40, "top_p": 0.9, "min_p": 0.05},
        {"top_k": 40, "repeat_penalty": 1.3, "presence_penalty": 1, "frequency_penalty": 1},
        {"top_k": 40, "logit_bias": {5: -math.inf}},
        {"min_p": 0.2},
        {
            "top_k": 40,
            "typical_p": 0.9,
            "xtc_probability": 0.5,
            "dry_multiplier": 0.8,
            "dry_allowed_length": 1,
        },
        {"top_k": 40, "top_n_sigma": 1, "temperature": 2, "samplers": "top_k;top_n_sigma;temperature"},
        {"min_p": 0.2, "repeat_penalty": 0.5, "samplers": "min_p;temperature;penalties", "temperature": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize("post", [False, True])
def test_the_whole_row_is_not_read_when_the_candidates_prove_the_answer(chosen, post):
    logits = logits_of(np.random.default_rng(0).normal(0, 3, 2000), 64)
    fast, plain = (
        sampler_for(2000, prefilter=on, logprobs=20, post_sampling_probs=post, **chosen)
        for on in (True, False)
    )
    candidates = replace(logits, whole=None)
    for _ in range(10):
        token = fast.draw(candidates, 0)
        assert token == plain.draw(logits, 0)
        assert fast.logprob(candidates, 0, token) == plain.logprob(logits, 0, token)
        fast.observe(token)
        plain.observe(token)


@pytest.mark.parametrize(
    "chosen", [{}, {"temperature": 0.6, "top_k": 9}, {"top_p": 0.8}, {"min_p": 0.1}], ids=str
)
def test_draws_follow_the_exact_distribution(chosen):
    row, draws = np.float32(np.random.default_rng(1).normal(0, 1, 24)), 20_000
    logits, sampler, counts = logits_of(row, 8), sampler_for(24, **chosen), Counter()
    for _ in range(draws):
        token = sampler.draw(logits, 0)
        counts[token] += 1
        sampler.observe(token)
    expected = {token: draws * math.exp(x) for token, x in naive(row, sampler.params, [], []).items()}
    assert counts.keys() == expected.keys()
    chi_square, freedom = sum((counts[x] - n) ** 2 / n for x, n in expected.items()), len(expected) - 1
    assert chi_square < freedom + 4 * math.sqrt(2 * freedom)


def test_a_draw_that_a_mask_overrules_reads_its_row_once():
    class Row:
        reads = 0

        def __getitem__(self, row):
            self.reads += 1
            return np.float32([90, 1, 50])

    bans, whole = BannedStrings(SpellingIndex([b"a", b"b", b"c"]), ["a"], (), ()), Row()
    sampler = Sampler(complete(SamplingParams(presence_penalty=1), {}, 3), [0], 3, bans=bans)
    assert (sampler.draw(replace(logits_of([90, 1, 50], 1), whole=whole), 0), whole.reads) == (2, 1)


def test_a_candidate_that_sinks_to_a_tie_loses_to_a_lower_id_outside_the_candidates():
    logits = logits_of([0, 1, 1, 1, 4], k=2)  # ids 4 and 1
    assert sampler_for(5, temperature=0, logit_bias={1: -1, 4: -3}).draw(logits, 0) == 2


def worst_error(llm, params, alter=lambda logits: logits):
    """An answer, and how far its log-probabilities are from a float64 softmax of each whole row."""
    backend, exact = core_of(llm).runner.backend, []
    run = backend.run

    def recorded(batch):
        logits = run(batch)
        exact.append(log_softmax(logits.whole[0]))
        return alter(logits)

    backend.run = recorded
    output = llm.generate(text(20), params)
    errors = [
        abs(value - row[token])
        for entry, row in zip(output.logprobs, exact, strict=True)
        for token, value in [(entry.token_id, entry.logprob), *entry.top.items()]
    ]
    return output, max(errors)


@pytest.mark.parametrize(
    "chosen", [{"temperature": 0}, {"temperature": 2}, {"top_k": 50, "repeat_penalty": 2}], ids=str
)
@pytest.mark.parametrize("count", [5, 64, 65, 279, 10**30])
def test_the_prefilter_changes_nothing_and_logprobs_are_under_the_whole_row(tiny_folder, chosen, count):
    params = SamplingParams(max_tokens=30, seed=3, logprobs=count, ignore_eos=True, **chosen)
    (fast, fast_error), (plain, plain_error) = (
        worst_error(LLM(tiny_folder, threads=1, draft="off", _switches=Switches(prefilter=on)), params)
        for on in (True, False)
    )
    assert fast.token_ids == plain.token_ids
    assert [list(x.top) for x in fast.logprobs] == [list(x.top) for x in plain.logprobs]
    assert {len(x.top) for x in fast.logprobs} == {min(count, 279)}
    assert max(fast_error, plain_error) < 2e-5


def test_that_bound_catches_logprobs_renormalised_over_the_candidates(llm):
    def renormalised(logits):
        return replace(logits, log_sums=np.logaddexp.reduce(np.float64(logits.top_values[:1]), axis=1))

    assert worst_error(llm, SamplingParams(max_tokens=30, seed=3, logprobs=5), renormalised)[1] > 100 * 2e-5
