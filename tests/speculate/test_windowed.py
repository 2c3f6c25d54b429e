"""The target drafts for itself from the two ends of its own cache."""

import json
from dataclasses import replace

import families
import pytest
import tiny
from engine.rig import bits, core_of, text

from forerun import LLM, ForerunError, SamplingParams
from forerun.runtime import budget

GREEDY = SamplingParams(max_tokens=40, temperature=0, logprobs=2, ignore_eos=True)
CHAIN = {"threads": 1, "draft": "window", "draft_rows": 4, "draft_branches": 1}


@pytest.mark.parametrize("family", ["llama", families.HYBRID])
def test_it_is_always_right_while_its_window_covers_the_text_and_not_after(family, tiny_folder, tmp_path):
    folder = tiny_folder if family == "llama" else families.write(family, tmp_path)
    prompts = [text(1), text(60, 1), text(400, 2)]
    *covered, deep = outputs = LLM(folder, attention_window=50, **CHAIN).generate_many(prompts, GREEDY)
    assert all(x.stats.accepted_by["window"] == x.stats.drafted > 25 for x in covered)
    assert 0 < deep.stats.accepted < deep.stats.drafted
    plain = LLM(folder, threads=1, draft="off").generate_many(prompts, GREEDY)
    assert [bits(x) for x in outputs] == [bits(x) for x in plain]


def test_auto_builds_it_only_at_a_depth_where_it_pays(tiny_folder, tmp_path):
    prices = {"seconds_per_byte": 1e-6, "seconds_per_multiply": 1e-10}
    costs = tmp_path / "costs.json"
    costs.write_text(json.dumps({"version": 1, "models": {"target": prices}}), encoding="utf-8")
    llm = LLM(tiny_folder, threads=1, attention_window=8, draft_costs=costs)
    windowed = core_of(llm).speculator.proposers[-1]

    assert "window" not in llm.generate(text(100), GREEDY).stats.drafted_by
    assert "runner" not in vars(windowed)
    assert llm.generate(text(980), replace(GREEDY, temperature=2.0, seed=1)).stats.accepted_by["window"] > 0
    assert windowed.runner.plan.weights == core_of(llm).runner.plan.weights
    assert windowed.runner.cache is core_of(llm).runner.cache


def test_its_activations_count_against_memory_and_auto_does_without_if_short(tiny_folder, monkeypatch):
    needs, divide = [], budget.divide

    def recorded(budget, sizes, *rest):
        needs.append(sizes[0].fixed + 2 * sizes[0].page)
        return divide(budget, sizes, *rest)

    def names(memory):
        llm = LLM(tiny_folder, threads=1, context=128, memory=memory)
        return [proposer.name for proposer in core_of(llm).speculator.proposers]

    monkeypatch.setattr(budget, "divide", recorded)
    for draft in ("off", "window"):
        LLM(tiny_folder, threads=1, draft=draft)
    plain, windowed = needs
    assert windowed - plain > 128 * 4 * tiny.VOCAB_SIZE  # a tree's logits
    assert "window" in names(windowed)
    assert "window" not in names(plain)
    with pytest.raises(ForerunError, match="raise memory"):
        LLM(tiny_folder, context=128, draft="window", memory=windowed - 1)
