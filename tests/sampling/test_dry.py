import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sampling.test_sampler import sampler_for

from forerun import SamplingParams
from forerun.sampling.dry import Dry

SPELLINGS = [b"a", b"b", b"c\n", b"ab", b""]
TEXTS = st.lists(st.sampled_from([0, 0, 0, 1, 1, 2, 3, 4]), min_size=1, max_size=25)


def by_definition(text, params):
    """Tries every earlier place, and every length."""
    breakers = [x.encode() for x in params.dry_sequence_breakers]
    spelled = [b"".join(SPELLINGS[token] for token in text[:n]) for n in range(len(text) + 1)]
    breaks = [
        n
        for n in range(1, len(text) + 1)
        for end in range(len(spelled[n - 1]) + 1, len(spelled[n]) + 1)
        if spelled[n][:end].endswith(tuple(breakers))
    ]
    most = len(text) - max(breaks, default=0)
    seen = text if params.dry_penalty_last_n < 0 else text[-params.dry_penalty_last_n :]
    penalties = {}
    for length in range(params.dry_allowed_length, most + 1):
        for at in range(max(length, 1), len(seen)):
            repeats = seen[at - length : at] == seen[len(seen) - length :]
            if repeats and not any(x in SPELLINGS[seen[at]] for x in breakers):
                penalties[seen[at]] = 0.8 * 1.75 ** (length - params.dry_allowed_length)
    return penalties


@settings(max_examples=200)
@given(
    TEXTS,
    TEXTS,
    TEXTS,
    st.integers(0, 3),
    st.sampled_from([-1, 1, 7, 10**30]),
    st.sampled_from([[], ["\n"], ["bb", "\na"]]),
)
def test_the_penalties_are_those_of_the_definition(prompt, answer, guesses, allowed, window, breakers):
    params = SamplingParams(
        dry_multiplier=0.8,
        dry_allowed_length=allowed,
        dry_penalty_last_n=window,
        dry_sequence_breakers=breakers,
    )
    dry, text = Dry(params, prompt, SPELLINGS.__getitem__), list(prompt)
    for token in answer[:8]:
        for path in (guesses[:3], (), guesses[-2:], guesses[:4]):  # no guess may leave a trace
            assert dry.penalties(tuple(path)) == pytest.approx(by_definition([*text, *path], params))
        dry.observe(token)
        text.append(token)


def test_a_context_that_is_all_one_repeat_takes_linear_work():
    """Comparing each place with the end would take 5 billion steps, for each token."""
    dry = Dry(SamplingParams(dry_multiplier=1, dry_base=1.0001), [0] * 100_000, SPELLINGS.__getitem__)
    for _ in range(10):
        dry.observe(0)
    assert dry.penalties(()) == pytest.approx({0: 1.0001 ** (100_009 - 2)})


def test_no_row_is_spent_on_a_guess_that_dry_all_but_rules_out():
    """After 3 tokens of a repeat the penalty is 1.4, and after 7 it is 13.1."""
    sampler = sampler_for(10, [*range(9), 0], dry_multiplier=0.8)
    assert sampler.plausible((1, 2), [3, 9]) == [True, True]
    assert sampler.plausible((1, 2, 3, 4, 5, 6), [7, 9]) == [False, True]


def test_dry_ends_a_loop(reciting):
    llm, params = reciting("abcd"), {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
    assert llm.generate("abcdxa", SamplingParams(**params)).text.startswith("bcd")
    for breakers, start, repeated in (([], "b", "bc"), (["b"], "bcd", "?")):
        dry = SamplingParams(**params, dry_multiplier=1000, dry_sequence_breakers=breakers)
        text = llm.generate("abcdxa", dry).text
        assert text.startswith(start)
        assert not text.startswith(repeated)
