"""The rules for a schema's values, against jsonschema and Python's own readers."""

import ast
import json
import random
import re
from dataclasses import replace
from itertools import permutations, product

import pytest
from jsonschema import Draft202012Validator
from sampling.schemas.bytewise import CONTROL, Language, check

from forerun.sampling.schemas.reading import Unenforceable, as_arguments
from forerun.sampling.schemas.syntax import JSON, PYTHON, ArgumentTags, Syntax
from forerun.sampling.schemas.values import tagged_rules, value_rules

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
CLOSED = {"additionalProperties": False}
KEYS = ["a", "b", "ab", 'é"']
SCALARS = [None, True, False, 0, 1, 4, -3, 2.5, "", "a", "ab", "ba", 'é"', "a\nb"]


def closed(properties, required=(), **more):
    return {"type": "object", "properties": properties, "required": [*required]} | CLOSED | more


def language(schema, syntax=JSON, **settings):
    return Language(value_rules("it", schema, syntax, check=check, **settings))


def random_value(draw, depth=2):
    kind = draw.random() if depth else 0
    if kind < 0.4:
        return draw.choice(SCALARS)
    if kind < 0.55:
        return [random_value(draw, depth - 1) for _ in range(draw.randrange(4))]
    return {key: random_value(draw, depth - 1) for key in draw.sample(KEYS, draw.randrange(4))}


def random_schema(draw, depth=2, nested=False):
    def inner():
        return draw.choice([True, False]) if draw.random() < 0.2 else random_schema(draw, depth - 1, True)

    def pattern():
        return draw.choice(["^a", "b$", "^(a|b)$", "^(?!b).", '"', r"^\w*$"])

    def beside():
        return [random_schema(draw, depth - 1, nested) for _ in range(2)]

    words = {
        "type": lambda: draw.sample(["object", "array", "string", "integer", "number", "null", "boolean"], 3),
        "enum": lambda: [random_value(draw, 1) for _ in range(6)],
        "pattern": pattern,
        "required": lambda: draw.sample(KEYS, 1),
        "propertyNames": lambda: draw.choice([{"pattern": pattern()}, {"enum": KEYS[:2]}, {"maxLength": 1}]),
        "multipleOf": lambda: 2,
        **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems"], lambda: draw.randrange(3)),
        **dict.fromkeys(["minimum", "exclusiveMaximum", "maxProperties"], lambda: draw.randrange(3)),
    }
    deep = {
        "properties": lambda: {key: inner() for key in draw.sample(KEYS, 3)},
        "patternProperties": lambda: {pattern(): inner() for _ in range(2)},
        "additionalProperties": inner,
        "items": inner,
        "prefixItems": lambda: [inner(), inner()],
        **dict.fromkeys(["anyOf", "allOf", "oneOf"], beside),
    }
    chosen = draw.sample(sorted(words), draw.randrange(3)) + draw.sample(sorted(deep), 2 if depth else 0)
    return {"$ref": "#"} if nested and draw.random() < 0.1 else {x: (words | deep)[x]() for x in chosen}


def compare_with_jsonschema(seed):
    """False if the schema cannot be enforced in full."""
    draw = random.Random(seed)
    schema = random_schema(draw)
    try:
        allowed = language(schema, strict=True)
    except Unenforceable:
        return False
    validator = Draft202012Validator(schema)
    for value in (random_value(draw) for _ in range(80)):
        text = json.dumps(value, ensure_ascii=False, indent=draw.choice([None, 0, 2]))
        assert (text in allowed) == validator.is_valid(value), (schema, text)
    for text in filter(None, (allowed.sample(n, 200) for n in range(3))):
        # A float cannot hold every number that JSON can spell.
        assert re.search(r"\d[eE]|\d{15}", text) or validator.is_valid(json.loads(text)), (schema, text)
    return True


def test_a_value_in_any_order_and_spacing_is_allowed_just_if_it_fits_a_random_schema():
    assert sum(map(compare_with_jsonschema, range(120))) > 30


def test_members_come_in_every_order_at_every_depth_and_none_twice():
    crew = closed({"cook": TEXT, "mate": TEXT, "hands": WHOLE}, ["mate"])
    berth = {"berth": WHOLE, "overnight": {"type": "boolean"}, "vessel": TEXT, "crews": {"items": crew}}
    allowed = language(closed(berth, ["berth", "vessel"]))
    for inner in permutations({"cook": "Al", "mate": "Bo", "hands": 3}.items()):
        value = {"berth": 14, "vessel": "Edith", "overnight": True, "crews": [dict(inner)]}
        assert all(json.dumps(dict(order)) in allowed for order in permutations(value.items()))
    assert '{"vessel": "Edith", "overnight": true}' not in allowed
    assert '{"vessel": "Edith", "berth": 1, "vessel": "Ada"}' not in allowed
    assert '{"vessel": "Edith", "berth": 1' + " " * 81 + "}" not in allowed


@pytest.mark.parametrize(("empty", "full"), [("{}", '{"a": 1}'), ("[]", "[1]")])
def test_no_run_of_spaces_leaves_a_model_only_the_closing_bracket(empty, full):
    allowed = language({})
    for spaces in (" " * n for n in (0, 80, 81)):
        assert (empty[0] + spaces + empty[1] in allowed) == (full[0] + spaces + full[1:] in allowed)


@pytest.mark.parametrize(
    "pattern",
    [
        *[
            "a",
            "^a|b$",
            "(^a$)|(^b.$)",
            r"^[\w-.]+$",
            r"^[^\n\"]{2}$",
            r"^\d\\?$",
            r"^\u0061\/?$",
            "a+?b",
            "^$",
        ],
        *[
            r"^(?!\.)(?!.*\.\.)[a.]+$",
            r"^(?=.*\d)(?=.*a).{2,}$",
            "(?i)^A",
            r"^[a\-b]$",
            r"(?:^|\.)a",
            "^a{,$",
        ],
    ],
)
@pytest.mark.parametrize("quote", "\"'")
def test_a_pattern_allows_just_what_it_would_find(pattern, quote):
    allowed = language(TEXT | {"pattern": pattern}, PYTHON, strict=True)
    for text in ("".join(x) for n in range(4) for x in product('ab1."\\/-\n', repeat=n)):
        found = re.search(pattern.replace(r"\w-", r"\w\-").replace("$", r"\Z"), text)
        assert ((json.dumps(text) if quote == '"' else repr(text)) in allowed) == bool(found), text


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date", ["2024-02-29", "1999-12-31"], ["2024-02-30", "2024-04-31", "2024-13-01"]),
        ("date-time", ["2024-01-02T03:04:05.5+01:00"], ["2024-01-02T24:00:00Z", "2024-01-02"]),
        ("duration", ["P1Y2M3DT4H", "PT5M", "P2W"], ["P", "PT", "P1H"]),
        ("email", ["o'hara+x@mail.example.org"], ["a..b@c.d", "a@", "a b@c"]),
        ("ipv4", ["192.0.2.255"], ["192.0.2.256", "1.2.3"]),
        ("ipv6", ["::", "::1", "2001:db8::8:1", "1::", "1:2:3:4:5:6:7:8"], ["1::2::3", ":1", "1:2"]),
        ("uri", ["https://example.org/a%20b?c=d#e", "urn:x:1"], ["example.org", "http://a b"]),
        ("uuid", ["123E4567-e89b-12d3-a456-426614174000"], ["123e4567"]),
    ],
)
def test_a_format_is_enforced(name, good, bad):
    allowed = language(TEXT | {"format": name}, strict=True)
    assert [x for x in good + bad if json.dumps(x) in allowed] == good


@pytest.mark.parametrize(
    ("part", "word", "good", "bad"),
    [
        (TEXT | {"pattern": r"^a(?!b)\w$"}, "pattern", "ac", "ca"),
        (TEXT | {"pattern": r"^(\w)-\1\b$"}, "pattern", "a-a", "aa"),
        (TEXT | {"pattern": "(", "maxLength": 2}, "pattern", "ab", "abc"),
        (TEXT | {"format": "colour", "pattern": "^#"}, "format", "#fff", "red"),
        ({"type": "array", "items": WHOLE, "uniqueItems": True}, "uniqueItems", [1, 2], ["a"]),
        ({"oneOf": [WHOLE, {"type": "number"}]}, "oneOf", 1.5, "a"),
        (WHOLE | {"not": {"const": 3}, "maximum": 5}, "not", 4, 6),
        ({"type": "number", "minimum": 0, "maximum": 1e300}, "maximum", 4, -1),
        (WHOLE | {"minimum": "0", "maximum": 5}, "minimum", 4, 6),
        (WHOLE | {"$ref": "other.json"}, "ref", 4, "a"),
        (WHOLE | {"$ref": "#/properties/part"}, "ref", 4, "a"),
        ({"type": "str", "enum": ["a"]}, "type", "a", "b"),
        (closed({}, patternProperties={r"^x\b": WHOLE}), "pattern", {"x-y": 1}, {"y": 1}),
    ],
)
def test_only_the_keyword_at_fault_is_eased_and_strict_names_it(part, word, good, bad):
    schema = closed({"part": part, "code": TEXT | {"pattern": "^[A-Z]{2}$"}}, ["part"])
    allowed = language(schema)
    assert json.dumps({"code": "GB", "part": good}) in allowed
    assert json.dumps({"code": "GB", "part": bad}) not in allowed
    assert json.dumps({"code": "gb", "part": good}) not in allowed
    with pytest.raises(Unenforceable, match=rf"not supported: \W?{word}"):
        language(schema, strict=True)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"items": {"enum": [1, "a", None]}, "uniqueItems": True}, ["a", None, 1], [1, "a", 1]),
        ({"items": [WHOLE], "additionalItems": TEXT}, [1, "a"], [1, 2]),
        ({"minimum": 1, "exclusiveMinimum": True}, 2, 1),
        ({"anyOf": [{"not": {}}, TEXT]}, "a", 1),
        ({"minProperties": 1, "properties": {"a": WHOLE}}, {"a": 1}, {}),
        ({"$ref": "#n", "$defs": {"x": WHOLE | {"$anchor": "n"}}}, 1, "a"),
        ({"$id": "http://x.test/a", "$ref": "b", "$defs": {"x": WHOLE | {"$id": "b"}}}, 1, "a"),
        ({"$ref": "#/$defs/a~1b%20", "$defs": {"a/b ": WHOLE}}, 1, "a"),
        (closed({"é😀": {"const": "\ud83d"}}, ["é😀"]), {"é😀": "\ud83d"}, {"é😀": ""}),
        (
            {
                "oneOf": [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/dog"}],
                "$defs": {x: closed({"is": {"const": x}, x: WHOLE}, ["is"]) for x in ("cat", "dog")},
            },
            {"dog": 1, "is": "dog"},
            {"dog": 1, "is": "cat"},
        ),
    ],
)
def test_what_libraries_write_is_enforced_in_full(schema, good, bad):
    allowed = language(schema, strict=True)
    assert [json.dumps(x) in allowed for x in (good, bad)] == [True, False]


def test_arguments_that_only_a_condition_lists_are_not_shut_out():
    schema = {"properties": {"a": WHOLE}, "if": {"required": ["a"]}, "then": {"properties": {"b": WHOLE}}}
    assert '{"b": 2, "a": 1}' in language(as_arguments(schema))


def test_references_that_multiply_are_eased_or_refused_and_never_followed_to_the_end():
    choices = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]
    assert json.dumps({f"a{n}": 1 for n in range(40)}) in language({"type": "object", "allOf": choices})
    chain = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)} | {"60": TEXT}
    with pytest.raises(Unenforceable, match="too large"):
        language({"$ref": "#/$defs/0", "$defs": chain})


def test_a_pattern_that_backtracks_is_matched_against_keys_in_linear_time():
    assert json.dumps({"a" * 60: 1}) in language(
        closed({"a" * 60: WHOLE}, patternProperties={"(a*)*b": TEXT})
    )


def test_hundreds_of_optional_properties_work():
    allowed = language(closed({f"p{n}": WHOLE for n in range(501)}), strict=True)
    assert json.dumps({f"p{n}": n for n in reversed(range(501))}) in allowed
    assert '{"p500": "a"}' not in allowed


def test_too_many_alternatives_are_refused_if_strict_and_otherwise_any_object():
    wide = {"anyOf": [{"type": "object", "required": [f"k{n}"]} for n in range(2500)]}
    schema = closed({"wide": wide, "n": WHOLE})
    with pytest.raises(Unenforceable, match="over 2000 properties and alternatives"):
        language(schema, strict=True)
    allowed = language(schema)
    assert [x in allowed for x in ('{"wide": {"k7": 1}, "n": 1}', '{"wide": 1}', '{"n": ""}')] == [1, 0, 0]


NOTE = closed(
    {
        "text": TEXT,
        "tag": {"enum": ["it's", None]},
        "code": TEXT | {"minLength": 1, "maxLength": 2},
        "urgent": {"type": "boolean"},
        "at": closed({"x": WHOLE | {"minimum": 0}, "y": {"type": "array", "items": TEXT}}),
    },
    ["text"],
)


def test_a_python_call_takes_either_quote_and_pythons_words():
    outer = replace(PYTHON, brackets=("(", ")"), colon="=", bare_keys=True)
    allowed = language(NOTE, PYTHON, outer=outer)
    assert """(at={'y': ["a", 'b\\''], "x": 1}, urgent=True, tag='it\\'s', text="\\x07")""" in allowed
    assert "(text='', tag=None)" in allowed
    assert not any(x in allowed for x in ["(tag=None)", "('text'='')", "(text='', at={x: 1})"])
    for seed in range(20):
        words = re.sub(r"\b(true|false|null)\b", lambda x: repr(json.loads(x[0])), allowed.sample(seed))
        call = ast.parse(f"f{words}", mode="eval").body
        Draft202012Validator(NOTE).validate({x.arg: ast.literal_eval(x.value) for x in call.keywords})


@pytest.mark.parametrize(("mark", "token"), [('<|"|>', None), ("\0", CONTROL)])
def test_strings_may_stand_unescaped_between_markers(mark, token):
    allowed = language(NOTE, Syntax(marker='<|"|>', marker_token=token, bare_keys=True))
    good = ["{at:{y:[~~,~\"\\\n~],x:0},text:~a,b}~,tag:~it's~}", "{text: ~~, code: ~ab~, tag: null}"]
    bad = ["{text:~a~b~}", '{text:"a"}', "{text:~~,code:~abc~}", "{text:~~,code:~~}", "{text:~~,tag:~its~}"]
    assert [x for x in good + bad if x.replace("~", mark) in allowed] == good


@pytest.mark.parametrize(
    "bounds",
    [
        {"minimum": 0},
        {"exclusiveMinimum": 0, "maximum": 1},
        {"minimum": 1e-5, "exclusiveMaximum": 0.3},
        {"minimum": -2.5, "maximum": -1e-7},
        {"exclusiveMinimum": 1e-5, "maximum": 4e9},
    ],
)
def test_a_bounded_number_may_have_an_exponent(bounds):
    schema = {"type": "number", **bounds}
    allowed, fits = language(schema), Draft202012Validator(schema).is_valid
    powers = ["e-08", "e-7", "E-05", "e-1", "e0", "e+09"]
    for text in (
        sign + digits + power for sign in ("", "-") for digits in ("1", "3.0", "7.25") for power in powers
    ):
        assert (text in allowed) == fits(float(text)), text


@pytest.mark.parametrize(("end", "spelled"), [("</p>", "</p>"), (CONTROL, "\0")])
def test_tagged_arguments_have_bare_strings_and_come_in_any_order(end, spelled):
    tags = ArgumentTags(r'"\n"? "<p="', '">"', end if end == CONTROL else r"<\/p>", padded=True)
    allowed = Language(tagged_rules("it", NOTE, tags, check=check, strict=True))

    def call(*pairs):
        return "\n".join(f"<p={key}>{value}{spelled}" for key, value in pairs)

    pairs = [("at", '\n{"y": [], "x": 2}\n'), ("code", "\nab\n"), ("text", '<b>"\n'), ("urgent", "True")]
    assert all(call(*order) in allowed for order in permutations(pairs))
    good = [("tag", "it's"), ("tag", "\nNone\n"), ("code", "a"), ("at", "{}")]
    bad = [("tag", "its"), ("code", "\n\n"), ("code", "abc"), ("at", '{"x": -1}'), ("text", ""), ("new", "")]
    assert [x for x in good + bad if call(("text", ""), x) in allowed] == good
    assert call(*good[:1]) not in allowed
