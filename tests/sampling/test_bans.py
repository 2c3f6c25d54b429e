import math
from dataclasses import replace
from functools import reduce
from itertools import combinations_with_replacement

import pytest
import tiny
from engine.rig import answer
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun import ForerunError, SamplingParams
from forerun.sampling.bans import BannedStrings, SpellingIndex
from forerun.sampling.thinking import Thinking

SPELLINGS = [
    b"a",
    b"B",
    b"ab",
    b"ba",
    b"Aab",
    b"bab ",
    b" ",
    b"\xc3",
    b"\xa9",
    b"a\xc3\xa9",
    b"\x89",  # of É
    b"\x89b\xc3",
    b"\xc3\x89",
    b"\xe2",  # of the Kelvin sign, whose lower case is k
    b"\x84",
    b"\xaa",
    b"\x84\xaaa",
    b"\x84\xff",
    b"\xff",
    b"",
    b"<a>",
]
SILENT = len(SPELLINGS) - 1
INDEX = SpellingIndex(SPELLINGS)


@settings(max_examples=200)
@given(st.lists(st.text("abA éÉk", min_size=1, max_size=5), min_size=1, max_size=4), st.randoms())
def test_just_the_tokens_that_would_complete_one_are_masked(banned, random):
    bans, tokens = BannedStrings(INDEX, banned, {SILENT}, ()), []

    def clean(tokens):
        text = b"".join(SPELLINGS[x] for x in tokens if x != SILENT).decode(errors="replace").lower()
        return not any(x.lower() in text for x in banned)

    for _ in range(10):
        allowed = [token for token in range(len(SPELLINGS)) if clean([*tokens, token])]
        assert bans.mask(reduce(bans.after, tokens, ())).nonzero()[0].tolist() == allowed
        tokens.append(random.choice(allowed))


@pytest.mark.parametrize(
    ("banned", "text", "matches"),
    [
        ("вдруг", "Вдруг", True),
        ("ÉTÉ", "été", True),
        ("οδός", "ΟΔΌΣ", True),
        ("việt", "VIỆT", True),
        ("𐐨", "𐐀", True),
        ("Maße", "Masse", False),
        ("été", "ete", False),
    ],
)
def test_case_is_ignored_in_every_alphabet_wherever_the_text_is_split(banned, text, matches):
    data = text.encode()
    for first, second in combinations_with_replacement(range(len(data)), 2):
        index = SpellingIndex([data[:first], data[first:second], data[second:]])
        bans = BannedStrings(index, [banned], (), ())
        assert bans.mask(reduce(bans.after, [0, 1], ()))[2] != matches


@pytest.mark.parametrize("chosen", [{}, {"top_k": 3}, {"regex": "[thelo éè]+"}], ids=str)
def test_no_split_gets_a_banned_string_into_a_stream(llm, chosen):
    """The control token adds no text, so the letters around it meet."""
    tokens = ["t", "T", "h", "e", "he", "Ġt", "Ġthe", "l", "ll", "o", "hell", "Ã", "©", "Ã©", "<|im_start|>"]
    bias = {tiny.TOKENS.index(token): 30.0 for token in tokens}
    params = SamplingParams(max_tokens=300, seed=2, temperature=3, logit_bias=bias, ignore_eos=True, **chosen)
    params, banned = replace(params, frequency_penalty=0.2), ["the", "ll", "é"]
    assert all(x in llm.generate("Hi", params).text for x in banned)
    pieces = list(llm.stream("Hi", replace(params, banned_strings=banned)))
    text = "".join(piece.text for piece in pieces)
    assert text == pieces[-1].output.text
    assert len(text) > 200
    assert not any(x in text.lower() for x in banned)


def test_a_string_that_never_comes_up_changes_no_token(llm):
    params = SamplingParams(max_tokens=40, seed=1)
    assert llm.generate("Hi", replace(params, banned_strings="ozone")).text == llm.generate("Hi", params).text


def test_a_grammar_that_leaves_only_banned_text_fails_with_the_cause(llm):
    with pytest.raises(ForerunError, match="banned_strings bans every token"):
        llm.generate("Hi", SamplingParams(regex="abc", banned_strings="bc"))


def test_a_word_inside_an_end_token_or_a_thinking_tag_does_not_ban_that(llm):
    start, end = (tiny.TOKENS.index(x) for x in ("<|im_start|>", "<|im_end|>"))
    params = SamplingParams(max_tokens=1, temperature=0, banned_strings=["end", "start"])
    assert llm.generate("Hi", replace(params, logit_bias={end: 90})).token_ids == [end]

    params, thinking = replace(params, logit_bias={start: 90, end: -math.inf}), Thinking("<|im_start|>", "b")
    assert answer(llm, "Hi", params, thinking=thinking).token_ids == [start]
    whole = replace(params, banned_strings="<|im_start|>")
    assert answer(llm, "Hi", whole, thinking=thinking).token_ids != [start]
