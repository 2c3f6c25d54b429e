import os

import pytest
from engine.rig import bits, text, with_pages

from forerun import LLM, ForerunError, SamplingParams
from forerun.runtime import budget


def test_a_model_too_large_for_the_budget_is_refused_with_both_sizes(tiny_folder):
    with pytest.raises(ForerunError, match=r"needs [\d.]+ [kM]B.*budget is 50 kB; raise memory"):
        LLM(tiny_folder, memory="50kB")


def test_a_model_too_large_for_the_machine_is_refused(tiny_folder, monkeypatch):
    monkeypatch.setattr(budget, "free_memory", lambda: 10_000)
    with pytest.raises(ForerunError, match="budget is 9 kB; free some memory"):
        LLM(tiny_folder)


def test_a_small_budget_shortens_the_context_and_all_of_it_can_be_used(tiny_folder):
    llm = with_pages(tiny_folder, 2)
    assert llm.context == 128
    assert len(llm.generate(text(100), SamplingParams(ignore_eos=True)).token_ids) == 28
    assert len(llm.score(text(128, 1))) == 127
    with pytest.raises(ForerunError, match=r"129 tokens.*128.*raise memory"):
        llm.generate(text(129))


def test_a_context_that_was_asked_for_is_never_shortened(tiny_folder):
    with pytest.raises(ForerunError, match=r"context of 200.*smaller context"):
        with_pages(tiny_folder, 2, context=200)
    with pytest.raises(ForerunError, match=r"1025.*1024"):
        LLM(tiny_folder, context=1025)


def test_far_more_threads_than_cores_give_the_same_answer(llm, tiny_folder):
    params = SamplingParams(max_tokens=20, seed=1, logprobs=1)
    crowded = LLM(tiny_folder, threads=min(8 * os.cpu_count(), 1024))
    assert bits(crowded.generate(text(200), params)) == bits(llm.generate(text(200), params))


def test_an_unknown_instruction_set_is_refused_by_name(tiny_folder, monkeypatch):
    monkeypatch.setenv("FORERUN_ISA", "mmx")
    with pytest.raises(ForerunError, match=r"'mmx'.*portable"):
        LLM(tiny_folder)
