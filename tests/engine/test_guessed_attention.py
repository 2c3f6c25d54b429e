"""The engine's side of attention speculation: which rows guess, and that no guess outlives its request."""

from dataclasses import replace

import pytest
from engine.rig import Oracle, bits, core_of, preempt_at, text

from forerun import LLM, SamplingParams

PARAMS = SamplingParams(max_tokens=70, temperature=1.0, seed=3, logprobs=2, ignore_eos=True)
LOSSY = {"threads": 1, "devices": "cpu", "attention_speculation": 0.7, "attention_window": 40}


def summary(output):
    return bits(output), output.stats.attention_rows, output.stats.attention_hit_rates


def test_only_rows_past_the_prompt_and_two_windows_guess(tiny_folder):
    lossy, exact = LLM(tiny_folder, **LOSSY), LLM(tiny_folder, threads=1, draft="off")
    assert core_of(lossy).speculator is None
    assert lossy.score(text(300)) == exact.score(text(300))
    for length, rows in ((5, 0), (60, 49), (300, 69)):
        ours, theirs = (llm.generate(text(length, length), PARAMS) for llm in (lossy, exact))
        assert (ours.stats.attention_rows, theirs.stats.attention_hit_rates) == (rows, [])
        assert bits(ours)[3][: 70 - rows] == bits(theirs)[3][: 70 - rows]
    assert bits(ours) != bits(theirs)
    assert len(ours.stats.attention_hit_rates) == 2
    assert 0 < sum(ours.stats.attention_hit_rates) < 2


def test_slots_that_were_written_from_a_guess_are_not_reused(tiny_folder):
    llm, prompt = LLM(tiny_folder, **LOSSY), text(300)
    longer = prompt + llm.generate(prompt, PARAMS).token_ids
    output = llm.generate(longer, PARAMS)
    assert output.stats.cached_tokens in (299, 300)
    assert summary(output) == summary(LLM(tiny_folder, **LOSSY).generate(longer, PARAMS))


def test_a_preempted_sequence_repeats_though_exact_pages_hold_its_answer(tiny_folder):
    prompt = text(300)
    alone = LLM(tiny_folder, **LOSSY).generate(prompt, PARAMS)
    llm = LLM(tiny_folder, **LOSSY)
    llm.generate(prompt + alone.token_ids[:40], replace(PARAMS, max_tokens=1))
    preempt_at(llm, 60)
    output = llm.generate(prompt, PARAMS)
    assert output.stats.preemptions == 1
    assert summary(output) == summary(alone)


@pytest.mark.parametrize("length", [60, 300])
def test_trees_change_neither_the_text_nor_the_hit_rates(tiny_folder, length):
    alone, drafted = LLM(tiny_folder, **LOSSY).generate(text(length), PARAMS), LLM(tiny_folder, **LOSSY)
    Oracle(drafted, [text(length) + alone.token_ids])
    named = LLM(tiny_folder, **LOSSY, draft=["auto", "self"], draft_rows=4)
    for output in (llm.generate(text(length), PARAMS) for llm in (drafted, named)):
        assert output.stats.accepted
        assert summary(output) == summary(alone)
