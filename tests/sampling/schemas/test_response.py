"""Response schemas, strict and not."""

import json
from dataclasses import replace

import jsonschema
import pytest
from engine.rig import text
from sampling.schemas.bytewise import Language, check

from forerun import ForerunError, SamplingParams
from forerun.sampling.schemas.response import response_rules, response_source

SEEDED = SamplingParams(max_tokens=400, temperature=1.0, seed=1)
CLOSED = {"additionalProperties": False}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


def closed(properties, required=(), **more):
    return {"type": "object", "properties": properties, "required": [*required]} | CLOSED | more


def answers(llm, schema, strict, count=4):
    params = replace(SEEDED, json_schema=schema, strict_schema=strict)
    return [json.loads(x.text) for x in llm.generate_many([text(5, n) for n in range(count)], params)]


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    "schema",
    [
        closed({"a": DIGIT}, patternProperties={"^x": DIGIT}),
        closed({"a": DIGIT}, patternProperties={"^x": False}),
        closed({f"p{n}": DIGIT for n in range(500)}),
        {
            "anyOf": [
                closed({"is": {"const": n}, **dict.fromkeys("abcdefghijklmnop", True)}, ["is"])
                for n in range(300)
            ]
        },
    ],
    ids=["patterns", "a banned pattern", "500 optional", "a tagged union"],
)
def test_a_schema_that_llguidance_follows_is_left_to_it_so_that_a_seed_keeps_its_text(schema, strict):
    kind, source = response_source(schema, strict, check)
    style = {"json_allow_general_unicode_escapes": True, "whitespace_pattern": r" |\n{1,2}[ \t]{0,32}"}
    assert (kind, source) == ("schema", json.dumps(schema | {"x-guidance": style}, separators=(",", ":")))


def test_a_schema_is_eased_only_if_it_is_not_strict_and_the_log_says_how(llm, caplog):
    schema = {"type": "array", "items": DIGIT, "maxItems": 3, "uniqueItems": True}
    with pytest.raises(ForerunError, match=r"not supported: uniqueItems.*turn strict off"):
        answers(llm, schema, strict=True)
    for found in answers(llm, schema, strict=False):
        jsonschema.validate(found, schema | {"uniqueItems": False})
    assert "not enforced in it: uniqueItems" in caplog.text


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": DIGIT},
        {"type": "string", "pattern": "^(?!a)(?=.*c)[abc]{3}$"},
        {"oneOf": [{"$ref": "#/$defs/a"}, {"type": "null"}], "$defs": {"a": DIGIT}},
    ],
    ids=["propertyNames", "look-ahead", "oneOf"],
)
def test_a_strict_schema_that_llguidance_refuses_is_followed_if_it_can_be(llm, schema):
    for found in answers(llm, schema, strict=True):
        jsonschema.validate(found, schema)


@pytest.mark.parametrize(
    "schema",
    [
        closed({"a": DIGIT}, patternProperties={"^a$": DIGIT}),
        closed({}, patternProperties={"^a.?$": DIGIT, "^.?b$": {"enum": [5, "x"]}}),
        closed({}, patternProperties={"^a.?$": DIGIT, "^.?b$": {"type": "null"}}),
        closed({}, patternProperties={"^[ab]$": DIGIT, "^(a|b)$": {"type": "null"}}),
    ],
    ids=["with a name", "agreeing", "conflicting", "leaving nothing"],
)
def test_pattern_properties_that_overlap_lead_to_no_dead_end(schema):
    language = Language(response_rules("it", schema, False, check))
    for seed in range(30):
        jsonschema.validate(json.loads(language.sample(seed)), schema)


def test_501_optional_properties_and_2500_alternatives_work(llm):
    optional = closed({f"p{n}": {"type": "null"} for n in range(501)}, maxProperties=3)
    alternatives = {"anyOf": [closed({"k": {"const": n}}, ["k"]) for n in range(2500)]}
    for schema in (optional, alternatives):
        jsonschema.Draft202012Validator(schema).validate(answers(llm, schema, strict=True, count=1)[0])


@pytest.mark.parametrize("strict", [True, False])
def test_a_schema_that_is_too_wide_is_refused_at_the_call(llm, strict):
    schema = {"anyOf": [{"properties": {f"a{n}": {}, f"b{n}": {}}, "type": "object"} for n in range(2500)]}
    with pytest.raises(ForerunError, match="over 2000 properties and alternatives"):
        llm.stream("x", replace(SEEDED, json_schema=schema, strict_schema=strict))
