"""What a grammar forces is drafted for free, and what it forbids is not drafted at all."""

import re
from dataclasses import replace

import pytest
from engine.rig import Knowing, Oracle, answer, bits, core_of, text, write_costs

from forerun import LLM, SamplingParams
from forerun.sampling.thinking import Thinking

SEEDED = SamplingParams(max_tokens=200, temperature=1.0, seed=1, logprobs=2)
FORM = replace(SEEDED, regex="(the user [a-c]{2} says 日本[語誤], hello (😀|é)\n){3}")
SCHEMA = {"type": "array", "items": {"enum": ["yes sir", "no madam", 12]}, "minItems": 4, "maxItems": 6}


@pytest.mark.parametrize("verify", ["coupled", "naive", "specinfer"])
@pytest.mark.parametrize("row_price", [1e-10, 1e-4], ids=["cheap", "no-other-guess-pays"])
def test_forced_tokens_are_drafted_at_any_price_and_all_accepted(
    llm, tiny_folder, tmp_path, verify, row_price
):
    costs = write_costs(tmp_path, row_price)
    drafting = LLM(tiny_folder, threads=1, draft="grammar", draft_costs=costs, verify=verify)
    output = drafting.generate(text(9), FORM)
    stats = output.stats
    assert stats.accepted_by == stats.drafted_by == {"grammar": output.guessed_by.count("grammar")}
    assert stats.steps < len(output.token_ids) / 2
    assert bits(output) == bits(llm.generate(text(9), FORM))


def test_the_grammar_drafter_guesses_nothing_without_a_grammar(tiny_folder):
    llm = LLM(tiny_folder, threads=1, draft="grammar", draft_rows=4)
    assert llm.generate(text(9), replace(SEEDED, max_tokens=9)).stats.drafted == 0


@pytest.mark.parametrize("verify", ["coupled", "specinfer"])
@pytest.mark.parametrize("draft", ["lookup", "recycle", "self", "user", "all"])
def test_no_row_goes_to_a_guess_that_the_grammar_forbids_on_its_path(tiny_folder, draft, verify):
    drafts = {"user": Knowing([]), "all": ["auto", "self"]}.get(draft, draft)
    llm = LLM(tiny_folder, threads=1, draft=drafts, draft_rows=8, verify=verify)
    engine, spell, paths = core_of(llm), llm._engine.tokenizer.token_bytes, []
    guess = engine.speculator.draft

    def recorded(work):
        [tree] = trees = guess(work)
        texts = [b"".join(map(spell, work[0].sequence.tokens[9:]))]
        for token, parent in zip(tree.tokens, tree.parents, strict=True):
            texts.append(texts[parent + 1] + spell(token))
        paths.extend(texts[1:])
        return trees

    engine.speculator.draft = recorded
    for seed in range(3):
        output = llm.generate(text(9), replace(SEEDED, regex="([a-z]{2}[0-9]){20}", seed=seed))
        assert re.fullmatch("([a-z]{2}[0-9]){20}", output.text)
    assert bool(paths) == (draft != "user")  # whose one guess is a control token
    assert all(re.fullmatch(b"([a-z]{2}[0-9]){0,20}[a-z]{0,2}", x) and len(x) <= 60 for x in paths)


@pytest.mark.parametrize("draft", ["auto", "self", "auto+self", "oracle"])
@pytest.mark.parametrize(
    "thinking",
    [None, Thinking(inside=True, budget=6), Thinking(budget=3)],
    ids=["none", "inside", "optional"],
)
def test_a_schema_after_thinking_has_the_same_bits_with_any_drafter(llm, tiny_folder, draft, thinking):
    requests = [(text(9, n), replace(SEEDED, json_schema=SCHEMA, temperature=3)) for n in range(6)]
    plain = [answer(llm, *request, thinking=thinking) for request in requests]
    drafting = LLM(tiny_folder, threads=1, draft=draft.replace("oracle", "off").split("+"), draft_rows=12)
    if draft == "oracle":
        Oracle(drafting, [prompt + x.token_ids for (prompt, _), x in zip(requests, plain, strict=True)])
    drafted = [answer(drafting, *request, thinking=thinking) for request in requests]
    assert [bits(x) for x in drafted] == [bits(x) for x in plain]
    assert any("</think>" in x.text for x in plain) == bool(thinking)
    assert all(x.stats.accepted for x in drafted)


def test_wrong_guesses_never_cost_the_grammar_its_later_drafts(tiny_folder):
    llm = LLM(tiny_folder, threads=1, draft=["auto", "self"], draft_rows=24)
    for seed in range(4):
        params = replace(
            SEEDED, regex="(([a-c] ?){1,3};){8}(!|, that is all)", seed=seed, logit_bias={3: -50}
        )
        assert llm.generate(text(9), params).guessed_by[-4:] == ["grammar"] * 4
