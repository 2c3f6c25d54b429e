"""A block of thinking: its budget, and the grammar that waits for its end."""

import re
from dataclasses import replace

import pytest
import tiny
from engine.rig import Listener, answer, bits, text

from forerun import LLM, ForerunError, SamplingParams
from forerun.sampling.thinking import Thinking

SEEDED = SamplingParams(max_tokens=60, temperature=1.0, seed=1, logprobs=1)
TAGS = {"open": "<t>", "close": "[/T]"}  # a reciting model cannot say a token twice


def thinks(llm, prompt, params, thinking):
    listener = Listener(llm, prompt, params, thinking=thinking).start()
    return listener.outputs[0], listener.job.thinking_tokens(0)


def ids(words):
    return tiny.build_tokenizer().encode(words).ids


@pytest.mark.parametrize("budget", [0, 1, 7])
@pytest.mark.parametrize("draft", ["off", "grammar"])
def test_a_spent_budget_closes_the_block_and_the_answer_goes_on(tiny_folder, budget, draft):
    llm = LLM(tiny_folder, threads=1, draft=draft, draft_rows=16)
    params = replace(SEEDED, logit_bias=dict.fromkeys(ids("abc"), 50.0))
    output, thought = thinks(llm, text(9), params, Thinking(inside=True, budget=budget))
    assert re.fullmatch(f"[abc]{{{budget}}}</think>[abc]+", output.text)
    assert thought == budget + len(ids("</think>"))
    assert output.stats.accepted == output.stats.drafted
    assert draft == "off" or output.stats.accepted >= len(ids("</think>")) - 1


@pytest.mark.parametrize(
    ("said", "budget", "wanted", "count"),
    [
        ("<t>ab[/T]cd", None, "<t>ab[/T]cd", 9),
        ("<t>ab[/T]cd", 50, "<t>ab[/T]cd", 9),
        ("<t>ab[/T]cd", 1, "<t>a[/T]cd", 8),
        ("<t>ab[/T]cd", 4, "<t>ab[/T]cd", 9),  # it runs out inside the closing tag
        ("\n<t>ab[/T]cd", 0, "\n<t>[/T]cd", 8),
        ("<t>😀b[/T]cd", 1, "<t>😀[/T]cd", 11),  # a character is not cut
        ("<x>ab[/T]cd", 0, "<x>ab[/T]cd", 0),
        ("a<t>b[/T]cd", 0, "a<t>b[/T]cd", 0),  # only the answer's start opens a block
    ],
)
def test_the_budget_counts_from_the_opening_tag(reciting, said, budget, wanted, count):
    llm = reciting([*ids("?" + said), tiny.EOS])
    output, thought = thinks(llm, "?", replace(SEEDED, temperature=0), Thinking(**TAGS, budget=budget))
    assert (output.text, thought) == (wanted, count)


@pytest.mark.parametrize(
    ("said", "inside", "wanted"),
    [
        ("<t>ab[/T]\n{7}xy", False, r"<t>ab\[/T\]\n\{7\}"),
        ("ab[/T]xy", True, r"ab\[/T\]\n{0,2}\{\d\}"),
        ("{7}xy", False, r"\{7\}"),
    ],
)
def test_a_grammar_starts_when_thinking_ends(reciting, said, inside, wanted):
    params = replace(SEEDED, temperature=0, regex=r"\{[0-9]\}")
    output = answer(reciting("?" + said), "?", params, thinking=Thinking(**TAGS, inside=inside))
    assert re.fullmatch(wanted, output.text)
    assert output.finish_reason == "stop"


def test_an_answer_may_begin_as_the_opening_tag_does(llm):
    params, thinking = replace(SEEDED, regex="<b>", temperature=100), Thinking(**TAGS, budget=0)
    outputs = [answer(llm, text(3, n), params, thinking=thinking) for n in range(12)]
    assert all(re.fullmatch(r"(<t>\[/T\]\n{0,2})?<b>", x.text) for x in outputs)
    assert {x.text == "<b>" for x in outputs} == {True, False}


def test_with_a_grammar_the_text_cannot_end_inside_the_block(llm):
    params = replace(SEEDED, json_schema={"const": 7}, logit_bias={tiny.EOS: 100})
    output = answer(llm, text(9), params, thinking=Thinking(inside=True, budget=5))
    assert output.text.partition("</think>")[2].strip() == "7"


def test_no_token_closes_the_block_and_starts_the_answer_out_of_the_grammars_sight(reciting):
    params = replace(SEEDED, temperature=0, regex="[0-9]")
    llm = reciting([*ids("?a"), *ids("hello"), *ids("7")])
    assert answer(llm, "?", replace(SEEDED, temperature=0, max_tokens=3)).text == "ahello7"
    output = answer(llm, "?", params, thinking=Thinking(close="he", inside=True, budget=4))
    assert re.fullmatch(r"\n{0,2}[0-9]", output.text.partition("he")[2])


def test_tags_that_are_control_tokens_stay_in_the_text(reciting):
    llm, thinking = (
        reciting([*ids("?"), 1, *ids("ab"), 0, *ids("7")]),
        Thinking(*tiny.CONTROLS[1::-1], budget=1),
    )
    output = answer(llm, "?", replace(SEEDED, temperature=0, regex="[0-9]"), thinking=thinking)
    assert output.text == "<|im_start|>a<|endoftext|>7"


def test_thinking_with_no_budget_and_no_grammar_changes_no_bit(llm):
    watched, thought = thinks(llm, text(9), SEEDED, Thinking(inside=True))
    assert bits(watched) == bits(llm.generate(text(9), SEEDED))
    assert thought == len(watched.token_ids)


@pytest.mark.parametrize(("settings", "cause"), [({"budget": -1}, "budget"), ({"close": " "}, "two tags")])
def test_bad_settings_are_refused(settings, cause):
    with pytest.raises(ForerunError, match=cause):
        Thinking(**settings)
