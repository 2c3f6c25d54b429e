"""`specinfer` keeps the target's distribution, and a seed repeats."""

import itertools
import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import tiny
from engine.rig import bits, text, with_pages

from forerun import LLM, SamplingParams
from forerun.plan.batch import Logits
from forerun.runtime import runner
from forerun.sampling.sampler import Sampler
from forerun.speculate import specinfer, speculator
from forerun.speculate.tree import Proposal

LETTERS = [70, 71, 72]
PROMPT = [70, 71, 72, 70, 72, 71, 71, 70]
BANS = {token: -math.inf for token in range(tiny.VOCAB_SIZE) if token not in LETTERS}
PLAIN = SamplingParams(max_tokens=4, temperature=2.5, logit_bias=BANS)
SHAPED = replace(PLAIN, top_k=2, presence_penalty=1.0, frequency_penalty=0.7)
CHAIN, TREE = {"draft_rows": 2, "draft_branches": 1}, {"draft_rows": 8, "draft_depth": 2}
SEEDED = SamplingParams(max_tokens=40, temperature=1.0, seed=3, logprobs=2, ignore_eos=True)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two unrelated models. Both rank the letters first, since a draft offers only its best few."""

    def edit(tensors):
        tensors["model.embed_tokens.weight"][:, 0] = 2
        tensors["model.norm.weight"][0] = 1
        tensors["lm_head.weight"][LETTERS, 0] = 4

    return [
        tiny.write_folder(tmp_path_factory.mktemp("letters"), seed=seed, edit=edit, tie_word_embeddings=False)
        for seed in (1, 2)
    ]


def exact_chances(llm, params, answer=()):
    """Of every way that the answer may go on, worked out from scores and without the sampler."""
    if len(answer) == params.max_tokens:
        return {answer: 1.0}
    counts = np.array([answer.count(x) for x in LETTERS])
    logits = np.array([llm.score([*PROMPT, *answer, x])[-1] for x in LETTERS])
    logits -= params.presence_penalty * (counts > 0) + params.frequency_penalty * counts
    kept = np.argsort(-logits)[: params.top_k]
    odds = np.exp(logits[kept] / params.temperature)
    return {
        whole: chance * rest
        for i, chance in zip(kept, odds / odds.sum(), strict=True)
        for whole, rest in exact_chances(llm, params, (*answer, LETTERS[i])).items()
    }


def deviations(draws, chances):
    """How far chi-square lies above its mean, in standard deviations. Rare outcomes share a cell."""
    counts = Counter(draws)
    assert counts.keys() <= chances.keys()
    rare = [x for x in chances if chances[x] * len(draws) < 5]
    cells = [[x] for x in chances if x not in rare] + [rare] * bool(rare)
    pairs = [(sum(counts[x] for x in cell), len(draws) * sum(chances[x] for x in cell)) for cell in cells]
    freedom = len(cells) - 1
    return (sum((seen - due) ** 2 / due for seen, due in pairs) - freedom) / math.sqrt(2 * freedom)


def misfit(pair, draft, shape, params):
    target, other = pair
    llm = LLM(target, threads=1, draft=other if draft == "model" else draft, verify="specinfer", **shape)
    outputs = llm.generate_many([PROMPT] * 1200, [replace(params, seed=seed) for seed in range(1200)])
    assert 200 < sum(x.stats.accepted for x in outputs) < sum(x.stats.drafted for x in outputs) - 200
    chances = exact_chances(LLM(target, threads=1, draft="off"), params)
    return deviations([tuple(x.token_ids) for x in outputs], chances)


@pytest.mark.parametrize(
    ("draft", "shape", "params"),
    [
        pytest.param("model", CHAIN, PLAIN, id="sampled chain"),
        pytest.param("model", TREE, PLAIN, id="sampled tree"),
        pytest.param("model", TREE, SHAPED, id="sampled tree, penalised and truncated"),
        pytest.param("lookup", CHAIN, SHAPED, id="one-hot chain, penalised and truncated"),
        pytest.param("auto", TREE, PLAIN, id="one-hot tree"),
    ],
)
def test_whole_answers_follow_the_targets_distribution(pair, draft, shape, params):
    assert misfit(pair, draft, shape, params) < 4


@pytest.mark.parametrize(("draft", "shape"), [("model", TREE), ("lookup", CHAIN)])
def test_the_check_fails_without_the_residual_step(pair, monkeypatch, draft, shape):
    monkeypatch.setattr(specinfer, "_residual", lambda target, draft: target)
    assert misfit(pair, draft, shape, PLAIN) > 8


@pytest.mark.parametrize(("merged", "outcome"), [(False, [0.1, 0.5, 0.4]), (True, [0.1, 0.575, 0.325])])
def test_siblings_that_drew_the_same_token_must_each_be_tested(merged, outcome):
    row = np.log(np.float32([[0.1, 0.5, 0.4]]))
    logits = Logits(np.int32([[1, 2, 0]]), row[:, [1, 2, 0]], np.zeros(1), row)
    sampler, draws = Sampler(SamplingParams(temperature=1), [0], 3), []
    for key in range(5000):
        sampler.key = key
        trials = specinfer.sample_trials(Proposal([0, 1, 2], [0.7, 0.25, 0.05]), key, 2)
        if merged:
            trials = list({trial.token: trial for trial in trials}.values())
        draws.append(specinfer.draw_by_trials(sampler, logits, 0, trials))
    assert deviations(draws, dict(enumerate(outcome))) < 4


def test_whether_a_tree_finds_room_does_not_depend_on_its_values(pair):
    """Two slots are left for three samples, which would fit whenever two of them agreed."""
    llm = with_pages(pair[0], 1, threads=1, draft=pair[1], verify="specinfer", draft_rows=3, draft_depth=1)
    outputs = [llm.generate(text(61), replace(PLAIN, seed=seed)) for seed in range(40)]
    assert len({x.stats.drafted > 0 for x in outputs}) == 1


@pytest.mark.parametrize("draft", ["kin", "auto"])
def test_a_seed_repeats_whatever_else_the_engine_does(tiny_folder, kin_folder, monkeypatch, draft):
    def load():
        return LLM(tiny_folder, threads=1, draft=kin_folder if draft == "kin" else draft, verify="specinfer")

    prompt, llm = text(50) * 2, load()
    alone = llm.generate(prompt, SEEDED)
    assert alone.stats.drafted > 0

    warm = llm.generate(prompt, SEEDED)
    others = [prompt[: 60 + i] for i in range(40)]
    llm.generate_many(others[-4:], replace(SEEDED, seed=9))
    later = llm.generate(prompt, SEEDED)
    crowded = load().generate_many([*others, prompt], [replace(SEEDED, max_tokens=6)] * 40 + [SEEDED])[-1]
    slow_clock = itertools.count(step=7.0)
    for module in (runner, speculator):
        monkeypatch.setattr(module, "perf_counter", slow_clock.__next__)
    slow = load().generate(prompt, SEEDED)

    assert warm.stats.cached_tokens > 0
    assert [bits(x) for x in (warm, later, crowded, slow)] == [bits(alone)] * 4


@pytest.mark.parametrize("draft", ["self", "auto"])
def test_greedy_text_is_that_of_plain_decoding(llm, tiny_folder, draft):
    params = replace(SEEDED, max_tokens=100, temperature=0, presence_penalty=0.1)
    output = LLM(tiny_folder, threads=1, draft=draft, verify="specinfer").generate(text(50), params)
    assert output.stats.drafted > 0
    assert bits(output) == bits(llm.generate(text(50), params))


def test_a_draft_whose_every_candidate_is_banned_guesses_nothing_wrong(pair):
    llm = LLM(pair[0], threads=1, draft=pair[1], verify="specinfer")
    bans = {token: -math.inf for token in range(tiny.VOCAB_SIZE) if token != 200}
    assert llm.generate(PROMPT, replace(SEEDED, logit_bias=bans, top_p=0.9)).token_ids == [200] * 40
