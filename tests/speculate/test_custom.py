"""Whatever a user's drafter does, it costs only speed."""

import math
import random
import sys
from dataclasses import replace

import numpy as np
import pytest
import tiny
from engine.rig import Knowing, bits, pages_in_use, settle, text, with_pages
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun import LLM, SamplingParams

PROMPT = text(55)
PARAMS = SamplingParams(max_tokens=20, temperature=1.0, seed=1, logprobs=2, ignore_eos=True)


class Scripted:
    def __init__(self, guess=lambda tokens: {5: 0.5}, learn=lambda tokens, count: None):
        self.guess, self.learn = guess, learn


class Hostile(Knowing):
    """Hides the right token among others, at any chances."""

    def __init__(self, texts, seed):
        super().__init__(texts)
        self._rng = random.Random(seed)

    def guess(self, tokens):
        rng = self._rng
        guesses = [*super().guess(tokens)] * (rng.random() < 0.8)
        guesses += rng.sample(range(tiny.VOCAB_SIZE), rng.choice([0, 1, 2, 12]))
        return {token: rng.choice([0, 1e-300, rng.random(), 1]) for token in guesses}


@settings(max_examples=40)
@given(
    seed=st.integers(0, 2**32),
    lengths=st.lists(st.integers(1, 140), min_size=1, max_size=5),
    pages=st.sampled_from([3, 4, 30]),
    temperature=st.sampled_from([0, 1.0]),
    penalty=st.sampled_from([0, 0.8]),
    verify=st.sampled_from(["coupled", "naive"]),
    rows=st.sampled_from([1, 3, 16, 64]),
    company=st.sampled_from([[], ["auto"], ["self"]]),
)
def test_hostile_guesses_change_no_bit(
    tiny_folder, seed, lengths, pages, temperature, penalty, verify, rows, company
):
    prompts = [text(length, seed + i % 2) for i, length in enumerate(lengths)]
    params = replace(PARAMS, seed=seed, temperature=temperature, frequency_penalty=penalty)
    plain = LLM(tiny_folder, threads=1, draft="off").generate_many(prompts, params)
    drafter = Hostile([prompt + x.token_ids for prompt, x in zip(prompts, plain, strict=True)], seed)
    llm = with_pages(tiny_folder, pages, threads=1, draft=[drafter, *company], verify=verify, draft_rows=rows)
    assert [bits(x) for x in llm.generate_many(prompts, params)] == [bits(x) for x in plain]
    settle()
    assert pages_in_use(llm) == 0


NONSENSE = [None, [1], "ab", {-1: 0.5}, {279: 0.5}, {1.5: 0.5}, {"a": 1}, {1: math.nan}, {1: 2}, {1: None}]


@pytest.mark.parametrize("verify", ["coupled", "specinfer"])
@pytest.mark.parametrize(
    "drafter",
    [
        *(pytest.param(Scripted(lambda _, x=x: x), id=f"returns {x}") for x in NONSENSE),
        pytest.param(Scripted(lambda _: 1 / 0), id="guess raises"),
        pytest.param(Scripted(lambda _: sys.exit()), id="guess exits"),
        pytest.param(Scripted(3), id="guess is no method"),
        pytest.param(Scripted(learn=lambda *_: 1 / 0), id="learn raises"),
        pytest.param(Scripted(learn=lambda *_: sys.exit()), id="learn exits"),
        pytest.param(Scripted(learn=lambda: None), id="learn takes no arguments"),
    ],
)
def test_a_faulty_drafter_costs_one_warning(llm, tiny_folder, caplog, drafter, verify):
    params = replace(PARAMS, temperature=0)
    drafted = LLM(tiny_folder, threads=1, draft=drafter, draft_rows=4, verify=verify)
    outputs = [*drafted.generate_many([PROMPT] * 2, params), drafted.generate(PROMPT, params)]
    assert [bits(x) for x in outputs] == [bits(llm.generate(PROMPT, params))] * 3
    [warning] = [x.getMessage() for x in caplog.records if x.levelname == "WARNING"]
    assert "Scripted" in warning


def test_a_drafter_that_calls_its_own_model_is_dismissed_and_nothing_hangs(llm, tiny_folder, caplog):
    drafter = Scripted(lambda tokens: {drafted.generate(tokens, PARAMS).token_ids[0]: 1})
    drafted = LLM(tiny_folder, threads=1, draft=drafter, draft_rows=2)
    assert bits(drafted.generate(PROMPT, PARAMS)) == bits(llm.generate(PROMPT, PARAMS))
    assert "load a second LLM" in caplog.text


def test_a_drafter_may_alter_its_arguments_and_answer_in_numpy(llm, tiny_folder, caplog):
    drafter = Scripted(lambda x: x.clear() or {np.int64(5): np.float32(0.5)}, lambda x, _: x.reverse())
    output = LLM(tiny_folder, threads=1, draft=drafter, draft_rows=3).generate(PROMPT, PARAMS)
    assert output.stats.drafted > 0
    assert bits(output) == bits(llm.generate(PROMPT, PARAMS))
    assert not [x for x in caplog.records if x.levelname == "WARNING"]


def test_a_drafter_learns_each_token_after_the_first_once(llm, tiny_folder):
    whole, learnt = PROMPT + llm.generate(PROMPT, PARAMS).token_ids, []
    drafter = Scripted(Knowing([whole]).guess, lambda tokens, count: learnt.append(tokens[-count:]))
    LLM(tiny_folder, threads=1, draft=drafter, draft_rows=3).generate(PROMPT, PARAMS)
    settle()
    assert learnt == [whole[start : start + 4] for start in range(len(PROMPT) + 1, len(whole), 4)]


def test_a_guess_that_makes_the_target_overflow_harms_no_other_row(tmp_path):
    def edit(tensors):
        tensors["model.embed_tokens.weight"][1] = np.nan

    folder = tiny.write_folder(tmp_path, edit=edit, tie_word_embeddings=False)
    params = replace(PARAMS, logit_bias={1: -math.inf})
    plain = LLM(folder, threads=1, weights="bf16", draft="off").generate(PROMPT, params)
    knowing = Knowing([PROMPT + plain.token_ids])
    drafter = Scripted(lambda tokens: {1: 1.0} | knowing.guess(tokens))
    llm = LLM(folder, threads=1, weights="bf16", draft=[drafter, "recycle"], draft_rows=8)
    output = llm.generate(PROMPT, params)
    assert output.stats.accepted > 0
    assert bits(output) == bits(plain)
