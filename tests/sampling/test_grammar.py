"""JSON mode, schemas, regular expressions and grammars, through `LLM`."""

import json
import math
import re
from dataclasses import replace

import jsonschema
import pytest
import tiny
from engine.rig import Listener, answer, bits, core_of, pages_in_use, start_together, text

from forerun import LLM, ForerunError, SamplingParams
from forerun.options import Switches
from forerun.sampling.constraint import Constraint
from forerun.sampling.grammar import MAX_GRAMMAR
from forerun.sampling.thinking import Thinking

SEEDED = SamplingParams(max_tokens=400, temperature=1.0, seed=1, logprobs=2)
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"anyOf": [{"enum": ["cat", "猫", "🐕"]}, {"type": "null"}]}},
}


def token(spelling):
    [found] = tiny.build_tokenizer().encode(spelling).ids
    return found


def answers(llm, count=8, **settings):
    outputs = llm.generate_many([text(5, n) for n in range(count)], replace(SEEDED, **settings))
    assert {x.finish_reason for x in outputs} == {"stop"}
    return [x.text for x in outputs]


@pytest.mark.parametrize(
    "sampling",
    [{}, {"temperature": 0}, {"top_k": 100}, {"top_p": 0.5}, {"min_p": 0.2, "repeat_penalty": 1.3}],
    ids=str,
)
def test_an_answer_fits_its_schema(llm, sampling):
    for found in answers(llm, json_schema=PERSON, **sampling):
        jsonschema.validate(json.loads(found), PERSON)


@pytest.mark.parametrize(
    "thinking", [None, Thinking("<t>", "e", inside=True, budget=9)], ids=["plain", "thinking"]
)
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0}, {"repeat_penalty": 1.3}], ids=str)
def test_a_draw_that_never_makes_the_mask_has_the_bits_of_one_that_does(llm, tiny_folder, sampling, thinking):
    masking = LLM(tiny_folder, threads=1, draft="off", _switches=Switches(prefilter=False))
    for form in {"json_schema": PERSON}, {"regex": "[^e]*"}:
        params = replace(SEEDED, max_tokens=60, **sampling, **form)
        ours, theirs = (answer(x, text(5), params, thinking=thinking) for x in (llm, masking))
        assert bits(ours) == bits(theirs)


@pytest.mark.parametrize("temperature", [0, 1])
def test_no_mask_is_made_while_the_grammar_allows_the_models_own_choice(reciting, monkeypatch, temperature):
    llm = reciting("?abcdefg")
    monkeypatch.delattr(Constraint, "mask")
    assert (
        llm.generate("?", replace(SEEDED, temperature=temperature, regex=".*", max_tokens=7)).text
        == "abcdefg"
    )


def test_json_mode_gives_one_object(llm):
    found = answers(llm, json_mode=True, logit_bias={token('"'): 5, token("}"): 5})
    assert all(isinstance(json.loads(x), dict) for x in found)
    assert any(json.loads(x) for x in found)


def test_a_string_may_escape_any_character(reciting):
    llm = reciting('?"\\u20ac')
    params = replace(SEEDED, temperature=0, json_schema={"type": "string"}, max_tokens=7)
    assert llm.generate("?", params).text == '"\\u20ac'


@pytest.mark.parametrize("blank", [" ", "\n", "\t"])
def test_a_model_that_loves_whitespace_still_ends_its_json(llm, blank):
    [found] = answers(llm, 1, json_schema={"const": [1, 2]}, logit_bias={token(blank): 100, token("\n"): 50})
    assert json.loads(found) == [1, 2]


@pytest.mark.parametrize(
    "regex",
    ["[0-9]{3}-[a-f]{2,5}", "(😀|😁|é|è)x日本[語誤]", "^(yes|no)$", "", r"a/b\.\n", r"<\|im_end\|>[ab]"],
)
def test_a_regex_matches_the_whole_answer(llm, regex):
    assert all(re.fullmatch(regex, found) for found in answers(llm, regex=regex))


def test_forced_text_longer_than_the_lookahead_is_written_whole(tmp_path):
    llm = LLM(tiny.write_folder(tmp_path, max_position_embeddings=2048), threads=1, draft="grammar")
    wanted = "the hello 日本 " * 70
    assert answers(llm, 1, regex=wanted, max_tokens=None) == [wanted]


@pytest.mark.parametrize(
    "grammar", ['root ::= "(" root ")" | [a-c]', 'start: "(" start ")" | /[a-c]/'], ids=["gbnf", "lark"]
)
def test_a_recursive_grammar_is_followed(llm, grammar):
    found = [re.fullmatch(r"(\(*)[a-c](\)*)", x) for x in answers(llm, 16, grammar=grammar, temperature=5)]
    assert all(len(x[1]) == len(x[2]) for x in found)
    assert any(x[1] for x in found)


@pytest.mark.parametrize("ending", [{}, {"stop_token_ids": [0], "ignore_eos": True}], ids=str)
def test_an_end_token_waits_until_the_grammar_may_end(llm, ending):
    end = 0 if ending else tiny.EOS
    output = llm.generate("x", replace(SEEDED, regex="[ab]{3,}", logit_bias={end: 100}, **ending))
    assert (len(output.text), output.token_ids[3:], output.stopped_by) == (3, [end], end)


def test_a_complete_grammar_ends_the_answer_with_no_end_token(llm):
    output = llm.generate("x", replace(SEEDED, regex="[ab]{3}", max_tokens=3, ignore_eos=True))
    assert (len(output.token_ids), output.finish_reason, output.stopped_by) == (3, "stop", None)


def test_an_answer_that_is_cut_short_says_so(llm):
    assert llm.generate("x", replace(SEEDED, json_schema=PERSON, max_tokens=5)).finish_reason == "length"


def test_a_grammar_never_draws_padding_or_a_control_token(tmp_path):
    llm = LLM(tiny.write_folder(tmp_path, vocab_size=320), threads=1)
    bias = dict.fromkeys([0, 1, *range(tiny.VOCAB_SIZE, 320)], 100.0)
    output = llm.generate("x", replace(SEEDED, regex=".{9}", logit_bias=bias))
    assert (len(output.text), bias.keys() & output.token_ids) == (9, set())


@pytest.mark.parametrize("sampling", [{}, {"top_k": 40}, {"top_p": 0.999}], ids=str)
def test_log_probabilities_are_the_models_unless_asked_for_after_the_grammar(llm, sampling):
    params = replace(SEEDED, regex="[ab]", logprobs=5, temperature=10, **sampling)
    [raw], [after] = (
        llm.generate(text(5), replace(params, post_sampling_probs=x)).logprobs for x in (False, True)
    )
    assert raw.logprob == llm.score([*text(5), raw.token_id])[-1]
    assert after.top.keys() == {token("a"), token("b")}
    assert sum(map(math.exp, after.top.values())) == pytest.approx(1)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "(?=a)a"}, "look-around"),
        ({"regex": r"a[^\s\S]"}, "allows no token"),
        ({"regex": "\ud800"}, "cannot be read"),
        ({"regex": "a" * (MAX_GRAMMAR + 1)}, f"the limit is {MAX_GRAMMAR}"),
        ({"grammar": ""}, "Empty grammar"),
        ({"grammar": "start: absent"}, "absent"),
        ({"json_schema": {"type": "integer", "minimum": 5, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "not supported.*uniqueItems"),
        ({"json_schema": {"$ref": "other.json"}}, "does not fetch"),
        ({"json_schema": {"const": math.nan}}, "not JSON"),
        ({"json_schema": {"const": {1}}}, "not JSON"),
        ({"json_schema": {"x-guidance": 3}}, "must be an object"),
        ({"json_schema": "{}"}, "must be a mapping"),
        ({"regex": b"a"}, "must be text"),
        ({"json_mode": True, "regex": ""}, "json_mode and regex each fix"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_grammar_is_refused_at_the_call_in_one_line(llm, settings, cause):
    with pytest.raises(ForerunError, match=cause) as refusal:
        llm.stream("x", replace(SEEDED, **settings))
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("verify", ["coupled", "specinfer"])
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"regex": "[ab]{4}c", "logit_bias": {token("c"): -math.inf}}, "allows no token here"),
        ({"regex": "[ab]{4}c", "logit_bias": {token("c"): -math.inf}, "top_k": 5}, "allows no token here"),
        ({"grammar": 'root ::= [ab] [ab] never\nnever ::= never "c"'}, "failed after 2 tokens"),
    ],
    ids=["banned", "banned-top-k", "dead-end"],
)
def test_a_grammar_that_comes_to_allow_nothing_fails_that_request_alone(tiny_folder, verify, settings, cause):
    llm = LLM(tiny_folder, threads=1, draft=["grammar", "self"], draft_rows=4, verify=verify)
    healthy = replace(SEEDED, json_schema=PERSON)
    doomed, beside = start_together(
        llm, [Listener(llm, text(9, 1), replace(SEEDED, **settings)), Listener(llm, text(9), healthy)]
    )
    [error], [output] = doomed.outputs, beside.outputs
    assert isinstance(error, ForerunError)
    assert cause in str(error)
    assert pages_in_use(llm) == 0
    assert core_of(llm).speculator
    assert bits(output) == bits(llm.generate(text(9), healthy))
    assert llm.generate(text(9, 1), replace(SEEDED, max_tokens=1)).stats.cached_tokens == 0


def test_the_real_model_keeps_to_each_form_and_keeps_its_bits_when_drafted():
    plain = LLM(tiny.REAL, threads=1, draft="off")
    prompt = plain._chat.encode(
        [{"role": "user", "content": "Ann is 31 and has a cat. Give her age in JSON."}]
    )
    forms = [
        {"json_schema": PERSON},
        {"json_mode": True},
        {"regex": r"Ann is \d\d years old 🎂\."},
        {"grammar": 'root ::= "[" root "]" | "age = " [0-9]{1,3}'},
    ]
    params = [replace(SEEDED, temperature=0.3, max_tokens=60, **form) for form in forms]
    outputs = plain.generate_many([prompt] * 4, params)
    person, anything, sentence, nested = (x.text for x in outputs)
    jsonschema.validate(json.loads(person), PERSON)
    assert isinstance(json.loads(anything), dict)
    assert re.fullmatch(forms[2]["regex"], sentence)
    assert re.fullmatch(r"\[*age = \d+\]*", nested)

    drafted = LLM(tiny.REAL, threads=1, draft_rows=4).generate_many([prompt] * 4, params)
    assert [bits(x) for x in drafted] == [bits(x) for x in outputs]
    assert drafted[2].stats.accepted_by["grammar"] == drafted[2].stats.drafted_by["grammar"] > 2
