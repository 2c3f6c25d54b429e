"""Each sampler gives the same bits with any draft, in any batch and on any instruction set."""

from dataclasses import replace

import pytest
import tiny
from engine.rig import Listener, Oracle, bits, text, with_pages

from forerun import LLM, SamplingParams, _native
from forerun.options import Switches

# Few tokens are likely, so that the text repeats itself and runs into the bans.
LETTERS = dict.fromkeys(range(67, 73), 6.0)
BASE = SamplingParams(
    max_tokens=30, temperature=1.3, seed=5, logprobs=3, post_sampling_probs=True, ignore_eos=True
)
BASE = replace(BASE, logit_bias=LETTERS)
DRY = {"dry_multiplier": 2, "dry_allowed_length": 1}
XTC = {"xtc_probability": 0.5, "xtc_threshold": 0.05}
BANS = {"banned_strings": ["aa", "bb", "cc", "ab", "dd", "ee", "ff", "fe", "cd"]}
ALL = {**DRY, **XTC, **BANS, "typical_p": 0.9, "top_n_sigma": 2, "top_k": 20, "min_p": 0.01, "top_p": 0.97}
BACKWARDS = "xtc;min_p;top_p;typ_p;top_k;top_n_sigma;temperature;dry;penalties"
CHOSEN = [
    *(DRY, XTC, BANS, {"typical_p": 0.5}, {"top_n_sigma": 0.5}),
    *({"mirostat": n, "mirostat_tau": 1} for n in (1, 2)),
    {**DRY, **BANS, "temperature": 0},
    {**ALL, "logit_bias": None},
    {**ALL, "samplers": BACKWARDS, "repeat_penalty": 1.2},
    {**ALL, "regex": "([a-f]{1,3} the (é|😀) )+"},
]
PROMPTS = [text(50 + n, n) for n in range(len(CHOSEN))]
PARAMS = [replace(BASE, **chosen) for chosen in CHOSEN]


@pytest.fixture(scope="module")
def alone(tiny_folder):
    llm = LLM(tiny_folder, threads=1, draft="off")
    return [llm.generate(*request) for request in zip(PROMPTS, PARAMS, strict=True)]


def check(llm, alone):
    outputs = llm.generate_many(PROMPTS, PARAMS)
    assert [bits(x) for x in outputs] == [bits(x) for x in alone]
    return outputs


def test_each_setting_changes_the_text(llm, alone):
    for plain, output in zip(llm.generate_many(PROMPTS, BASE), alone, strict=True):
        assert plain.token_ids != output.token_ids


@pytest.mark.parametrize("isa", _native.usable_isas())
def test_no_bit_changes_with_the_instruction_set(tiny_folder, alone, monkeypatch, isa):
    monkeypatch.setenv("FORERUN_ISA", isa)
    check(LLM(tiny_folder, threads=1, draft="off"), alone)


def test_no_bit_changes_without_the_shortcut(tiny_folder, alone):
    check(LLM(tiny_folder, threads=1, draft="off", _switches=Switches(prefilter=False)), alone)


def test_no_bit_changes_with_hostile_drafts_and_preemption(tiny_folder, alone):
    llm = with_pages(tiny_folder, 6, threads=1)
    Oracle(llm, [prompt + x.token_ids for prompt, x in zip(PROMPTS, alone, strict=True)])
    outputs = check(llm, alone)
    assert all(x.stats.accepted for x in outputs)
    assert any(x.stats.preemptions for x in outputs)


@pytest.mark.parametrize("verify", ["coupled", "naive"])
def test_no_bit_changes_with_real_drafters(tiny_folder, kin_folder, alone, verify):
    llm = LLM(tiny_folder, threads=1, draft=["auto", kin_folder], draft_rows=4, verify=verify)
    assert all(x.stats.drafted for x in check(llm, alone))


def test_several_answers_share_no_state(llm, alone):
    for prompt, params, output in zip(PROMPTS, PARAMS, alone, strict=True):
        assert bits(Listener(llm, prompt, params, choices=2).start().outputs[0]) == bits(output)


@pytest.fixture(scope="module")
def speller(tmp_path_factory):
    """It ranks the letters far ahead, so that a draft's best few hold all that may be drawn."""

    def edit(tensors):
        tensors["model.embed_tokens.weight"][:, 0] = 2
        tensors["model.norm.weight"][0] = 1
        tensors["lm_head.weight"][list(LETTERS), 0] = 4

    return tiny.write_folder(tmp_path_factory.mktemp("speller"), edit=edit, tie_word_embeddings=False)


@pytest.mark.parametrize("chosen", CHOSEN[:7], ids=lambda chosen: next(iter(chosen)))
def test_a_draft_that_knows_the_logits_is_nearly_always_right(speller, chosen):
    """So a drafter follows these samplers along its own path."""
    same = {"weights": "q8", "draft_weights": "q8"}
    llm = LLM(speller, threads=1, draft=speller, draft_rows=3, draft_branches=1, **same)
    params = replace(BASE, max_tokens=80, logit_bias=None)
    output = llm.generate(text(20), replace(params, **chosen))
    assert output.token_ids != llm.generate(text(20), params).token_ids
    assert output.stats.accepted > 0.8 * output.stats.drafted > 40


def test_specinfer_runs_them_all_and_keeps_the_bans(tiny_folder, speller):
    llm = LLM(tiny_folder, threads=1, draft=speller, verify="specinfer")
    outputs = llm.generate_many(PROMPTS, PARAMS)
    assert sum(x.stats.accepted for x in outputs) > 0
    check(llm, outputs)
    for params, output in zip(PARAMS, outputs, strict=True):
        assert all(
            x.logprob == x.top.get(x.token_id, min(x.logprob, *x.top.values())) for x in output.logprobs
        )
        assert not any(banned in output.text for banned in params.banned_strings or ())
