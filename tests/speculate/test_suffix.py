"""The memory of earlier requests."""

import random
from dataclasses import replace

import pytest
from engine.rig import answer, bits, settle, text
from hypothesis import given
from hypothesis import strategies as st

from forerun import LLM, ForerunError, SamplingParams
from forerun._native import SuffixIndex

SEEDED = SamplingParams(max_tokens=80, temperature=1.0, seed=2, logprobs=2, ignore_eos=True)


def test_the_longer_match_and_the_more_frequent_one_come_first():
    index = SuffixIndex(10)
    for earlier in ([9, 1, 2, 3, 40], [8, 2, 3, 50], [7, 2, 3, 50], [6, 2, 3, 60]):
        index.add(earlier)
    assert index.successors([9, 1, 2, 3], 3)[0] == [40]
    tokens, chances = index.successors([5, 2, 3], 2)
    assert (tokens[0], len(tokens)) == (50, 2)
    assert chances[0] == pytest.approx(2 * chances[1])
    assert index.successors([3], 3) == index.successors([3, 60], 3) == index.successors([], 3) == ([], [])


def test_a_conversations_earlier_turns_are_held_once():
    index, first = SuffixIndex(9), text(60, 1)
    index.add(first)
    for length in range(100, 200, 20):  # in all, more than it holds
        index.add(text(length))
    assert index.successors(first[:40], 3)[0] == [first[40]]
    assert [index.successors(text(n), 3)[0] for n in range(20, 180)] == [[x] for x in text(180)[20:]]


def test_the_oldest_text_is_forgotten():
    index = SuffixIndex(8)
    index.add(text(100))
    index.add(latest := text(5000, 1))
    assert index.successors(text(50), 3) == ([], [])
    assert index.successors(latest[:-1], 3)[0] == latest[-1:]


@given(st.integers(0, 1000))
def test_every_offer_followed_the_texts_end_somewhere(seed):
    rng, index, seen = random.Random(seed), SuffixIndex(8), set()
    for _ in range(12):
        index.add(tokens := rng.choices(range(6), k=rng.choice([0, 1, 5, 40, 300])))
        seen.update(zip(tokens, tokens[1:], tokens[2:], strict=False))
        ending = rng.choices(range(6), k=rng.randrange(2, 50))
        offered, chances = index.successors(ending, 8)
        assert {(*ending[-2:], token) for token in offered} <= seen
        assert sum(chances) < 1


def test_an_answer_is_guessed_from_an_earlier_one_and_stays_the_same(llm, tiny_folder):
    drafted = LLM(tiny_folder, threads=1, draft="suffix", draft_rows=16)
    first = drafted.generate(text(30), SEEDED)
    settle()
    again = drafted.generate(text(30), SEEDED)
    assert bits(again) == bits(first) == bits(llm.generate(text(30), SEEDED))
    assert (first.stats.accepted, again.stats.steps) == (0, 6)
    assert set(again.guessed_by) == {None, "suffix"}


@pytest.mark.parametrize("private", [0, 1])
@pytest.mark.parametrize("draft", ["suffix", "recycle"])
def test_a_request_that_shuns_the_cache_neither_reads_the_memory_nor_joins_it(tiny_folder, draft, private):
    drafted = LLM(tiny_folder, threads=1, draft=draft, draft_rows=16)
    params = replace(SEEDED, max_tokens=20)
    outputs = [answer(drafted, text(30), params, use_cache=i != private, choices=2) for i in range(2)]
    assert outputs[0].guessed_by == outputs[1].guessed_by


def test_under_specinfer_it_is_refused(tiny_folder):
    with pytest.raises(ForerunError, match="suffix would let one request change another's text"):
        LLM(tiny_folder, draft="suffix", verify="specinfer")
