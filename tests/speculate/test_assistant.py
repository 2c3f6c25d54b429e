"""Gemma 4's assistants, which read the target's cache."""

import json
from dataclasses import replace

import assistants
import families
import numpy as np
import pytest
import torch
from assistants import saved
from engine.rig import bits, core_of, pages_in_use, settle, text, with_pages, write_costs
from speculate.drafting import GREEDY, SEEDED, record_answers, toy, toy_texts
from torch.nn.functional import cross_entropy

from forerun import LLM, ForerunError
from forerun.runtime import budget
from forerun.speculate.drafters.assistant import AssistantProposer

NARROW = replace(SEEDED, max_tokens=24, logit_bias=dict.fromkeys(range(70, 74), 20.0))  # so that guesses hit
CHAIN = {"threads": 1, "draft_rows": 3, "draft_branches": 1}


def fit(model, steps, loss):
    """The global layer stays silent, so that what is learnt on short texts holds at any depth."""
    with torch.no_grad():
        model.model.layers[-1].self_attn.o_proj.weight.zero_().requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters(), 8e-3)
    for step in range(steps):
        optimizer.zero_grad()
        loss(step).backward()
        optimizer.step()
    return model.requires_grad_(False)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A target that writes the toy language, and an assistant that has then learnt three guesses in a row."""
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    target = families.build("gemma4_unified_text", sliding_window=2, final_logit_softcapping=None, **layers)
    tokens = torch.tensor(toy_texts(8))
    fit(target, 60, lambda _: cross_entropy(target(tokens[:, :4]).logits[:, 1:].mT, tokens[:, 2:5]))
    assistant, reading = assistants.build(target, **layers), assistants.read(target, tokens)

    def loss(step):
        logits = assistants.follow(target, assistant, reading, 4, tokens[:, 4:7])
        return cross_entropy(logits.mT, tokens[:, 5:])

    return saved(tmp_path_factory.mktemp("trained"), target, fit(assistant, 100, loss))


@pytest.fixture(scope="module")
def pair():
    """Its window is a whole page, as the published ones are whole pages, and its cache can be quantized."""
    target = families.build("gemma4_text", head_dim=32, global_head_dim=64, sliding_window=64)
    return target, assistants.build(target)


@pytest.fixture(scope="module")
def untrained(pair, tmp_path_factory):
    return saved(tmp_path_factory.mktemp("untrained"), *pair)


@pytest.fixture
def answers(monkeypatch):
    return record_answers(monkeypatch, AssistantProposer)


@pytest.mark.parametrize("verify", ["coupled", "specinfer"])
def test_a_trained_assistant_is_nearly_always_right_and_changes_no_bit(trained, verify):
    (target, assistant), prompts = trained, [toy(1, 3, 6), toy(0, 1, 70), toy(2, 2, 130)]
    plain = LLM(target, threads=1, draft="off").generate_many(prompts, GREEDY)
    assert plain[0].token_ids == toy(1, 3, 66)[6:]
    llm = LLM(target, draft=assistant, verify=verify, **CHAIN)
    for warm in (False, True):
        outputs = llm.generate_many(prompts, GREEDY)
        assert [bits(x) for x in outputs] == [bits(x) for x in plain]
        assert outputs[-1].stats.cached_tokens == 129 * warm
        for output in outputs:
            assert output.stats.accepted_by["assistant"] >= 0.9 * output.stats.drafted > 35


def test_the_budget_uses_an_assistant_at_its_own_prices(trained, tmp_path):
    (target, assistant), path = trained, write_costs(tmp_path)
    costs = json.loads(path.read_text())
    for like, pays in (("mtp", True), ("dear", False)):
        costs["models"]["assistant"] = costs["models"].get(like) or dict.fromkeys(costs["models"]["mtp"], 0.1)
        path.write_text(json.dumps(costs))
        stats = LLM(target, threads=1, draft=assistant, draft_costs=path).generate(toy(1, 1, 4), GREEDY).stats
        assert stats.steps < 25 if pays else not stats.drafted


def test_an_assistants_logits_are_transformers_wherever_it_is_asked(pair, untrained, answers, monkeypatch):
    """Across chunks, batches, freed pages, accepted branches, and steps in which it was not asked."""
    monkeypatch.setattr(AssistantProposer, "suits", lambda self, context: not 66 < len(context.tokens) < 72)
    options = {"weights": "bf16", "draft_rows": 9, "prefill_chunk": 40}
    monkeypatch.setattr("forerun.speculate.finder.shrunk", lambda checkpoint, weights: checkpoint)
    llm = LLM(untrained[0], threads=1, draft=[untrained[1], "recycle"], **options)
    outputs = llm.generate_many([text(1), text(60, 1), text(129, 2), text(128, 3)], NARROW)
    assert sum(x.stats.accepted for x in outputs) > 5
    assert sum(len(x[1]) > 1 for x in answers) > 10

    edges = [x for x in answers if len(x[0]) in (2, 72, 129) and len(x[1]) < 2]
    gaps = [
        np.abs(assistants.logits_along(*pair, tokens, path)[-1, ids] - values).max()
        for tokens, path, ids, values in [*edges[::3], *answers[:: len(answers) // 30]]
    ]
    assert np.median(gaps) < 0.02
    assert max(gaps) < 0.3  # logits reach 8, and a few places of a random model are touchy


@pytest.mark.parametrize(
    "options", [{"kv": "q8"}, {"kv": "q8-q4", "threads": 2}, {"device": "reference"}], ids=str
)
def test_an_assistant_changes_no_bit(untrained, options, caplog):
    (target, assistant), options = untrained, {"threads": 1} | options
    prompts, params = [text(3), text(62, 1)], replace(NARROW, max_tokens=8)
    plain = LLM(target, draft="off", **options).generate_many(prompts, params)
    outputs = LLM(target, draft=assistant, draft_rows=3, **options).generate_many(prompts, params)
    assert [bits(x) for x in outputs] == [bits(x) for x in plain]
    assert all(x.stats.drafted >= 3 for x in outputs)
    assert "without" not in caplog.text


def test_under_specinfer_its_logits_depend_on_neither_the_cache_nor_the_batch(untrained, answers):
    def run(*others):
        answers.clear()
        output = llm.generate_many([*others, prompt], replace(SEEDED, max_tokens=12))[-1]
        return output.stats.cached_tokens, (bits(output), [x for x in answers if x[0][:100] == prompt])

    llm, prompt = LLM(untrained[0], threads=1, draft=untrained[1], verify="specinfer"), text(100)
    (cold, first), (warm, second) = run(), run(text(9, 1), text(70, 2))
    assert (cold, warm) == (0, 99)
    assert first == second
    assert len(first[1]) > 10


def test_an_assistant_goes_on_after_preemption_and_keeps_nothing(trained):
    llm = with_pages(trained[0], 3, window_pages=6, draft=trained[1], **CHAIN)
    outputs = llm.generate_many([toy(0, 1, 60), toy(1, 3, 60)], GREEDY)
    assert outputs[1].stats.preemptions
    assert outputs[1].token_ids == toy(1, 3, 120)[60:]
    assert outputs[1].stats.accepted >= 0.9 * outputs[1].stats.drafted > 30
    settle()
    assert pages_in_use(llm) == 0
    assert not core_of(llm).runner.cache.pool.observer.of


def test_the_memory_budget_counts_an_assistants_weights_and_no_cache(pair, untrained, tmp_path, monkeypatch):
    def counted(draft):
        """Fixed bytes, and those of each kind of page."""
        LLM(untrained[0], threads=1, draft=draft, draft_weights="q8")
        return [sum(column) for column in zip(*sizes[-1], strict=True)]

    divide, sizes = budget.divide, []
    monkeypatch.setattr(budget, "divide", lambda *given: sizes.append(given[1]) or divide(*given))
    kinds = ["sliding_attention"] * 3 + ["full_attention"]
    deeper = families.save(assistants.build(pair[0], num_hidden_layers=4, layer_types=kinds), tmp_path)
    alone, three, four = counted("off"), counted(untrained[1]), counted(deeper)
    assert four[0] - three[0] > 5 * 32 * 64  # a layer's matrices, at over a byte a weight
    assert four[1:] == three[1:] == alone[1:]


def test_a_window_that_frees_a_page_too_early_is_refused(tmp_path):
    target = families.build("gemma4_text", sliding_window=65)
    target, assistant = saved(tmp_path, target, assistants.build(target))
    with pytest.raises(ForerunError, match="cannot read a sliding window of 65"):
        LLM(target, draft=assistant)
