import json
from dataclasses import replace
from queue import SimpleQueue

import jsonschema
import pytest
import tiny
from chat.templates import SOURCES, TAGS, TOOLS, chat_format, checker, said, spell, tokenizer_with

from forerun import LLM, ForerunError, SamplingParams
from forerun.chat import Conversation, Tool
from forerun.engine.request import Extras

each_dialect = pytest.mark.parametrize("dialect", ["hermes", "qwen-xml", "llama3"])
OSLO = ("weather", {"city": "Oslo", "days": 3, "metric": True})
CLOCK = ("clock", {})
ANSWER = {
    "properties": {"sum": {"$ref": "#/$defs/n"}},
    "required": ["sum"],
    "$defs": {"n": {"type": "integer"}},
}
ANSWER |= {"type": "object", "additionalProperties": False}
# Keywords that agents' tools use, and that no grammar can hold.
UNRULY = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "path": {"type": "string", "pattern": "^(?!/etc).*$", "format": "file-path"},
        "lines": {"type": "array", "items": {"type": "integer"}, "uniqueItems": True},
        "env": {"type": "object", "propertyNames": {"pattern": "^[A-Z]+$"}, "not": {"required": ["PATH"]}},
        "mode": {"oneOf": [{"type": "string"}, {"enum": ["r", "w"]}]},
    },
    "required": ["path"],
    "if": {"required": ["env"]},
    "then": {"required": ["mode"]},
}


@each_dialect
@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize(
    ("asked", "allowed"),
    [
        ({}, "text json one other two"),
        ({"parallel_calls": False}, "text json one other"),
        ({"tool_choice": "none"}, "text json"),
        ({"tool_choice": "required"}, "one other two"),
        ({"tool_choice": "required", "parallel_calls": False}, "one other"),
        ({"tool_name": "weather"}, "one"),
    ],
)
def test_tool_choice_allows_just_its_answers(dialect, special, asked, allowed):
    answers = {
        "text": "It is <b>wet</b>.\n",
        "json": '{"name": "Ada"}',
        "one": spell(dialect, OSLO),
        "other": spell(dialect, CLOCK),
        "two": spell(dialect, OSLO, CLOCK),
        "unfinished": spell(dialect, OSLO)[:-1],
        "missing": spell(dialect, ("weather", {"days": 3})),
        "mistyped": spell(dialect, ("weather", {"city": "Oslo", "days": "three"})),
        "out-of-range": spell(dialect, ("weather", {"city": "Oslo", "days": 10})),
        "too-long": spell(dialect, ("weather", {"city": "o" * 61})),
        "invented": spell(dialect, ("clock", {"zone": 1})),
    }
    allows = checker(dialect, special=special, **asked)
    assert [name for name, text in answers.items() if allows(text)] == allowed.split()


@pytest.mark.parametrize("dialect", ["hermes", "qwen-xml"])
@pytest.mark.parametrize("special", [False, True])
def test_a_call_begun_after_text_is_held_to_the_tools_however_its_tag_is_spelled(dialect, special):
    allows = checker(dialect, special=special)
    assert allows(f"Let me see.\n{spell(dialect, OSLO)}")
    unknown = f"Let me see.\n{spell(dialect, ('unknown', {}))}"
    assert not allows(unknown)
    assert not allows(tokenizer_with().encode(unknown))


@each_dialect
def test_a_string_may_hold_closing_tags(dialect):
    assert checker(dialect)(
        spell(dialect, ("write", {"text": '</parameter> "}\n</function>\n</tool_call>\n'}))
    )


def test_llama_may_start_a_call_with_its_tag():
    assert checker("llama3", special=True)("<|python_tag|>" + spell("llama3", OSLO))


@each_dialect
def test_with_a_response_schema_the_answer_is_a_call_or_fits_it(dialect):
    allows = checker(dialect, SamplingParams(json_schema=ANSWER))
    texts = ['{"sum": 3}', spell(dialect, OSLO), '{"sum": "3"}', "Three"]
    assert list(map(allows, texts)) == [True, True, False, False]


def test_a_regex_beside_tools_is_refused_unless_none_may_be_called():
    chat, params = chat_format("hermes"), SamplingParams(regex="a+")
    asked = {"messages": [said("user", "Hi")], "tools": TOOLS}
    assert chat.prepare(Conversation(**asked, tool_choice="none"), params).params == params
    with pytest.raises(ForerunError, match="cannot be used with tools"):
        chat.prepare(Conversation(**asked), params)


@each_dialect
def test_a_schema_that_cannot_be_compiled_keeps_its_shape_unless_it_is_strict(dialect):
    allows = checker(dialect, tools=[Tool("edit", None, UNRULY)])
    assert allows(spell(dialect, ("edit", {"path": "a", "lines": [1], "env": {"A": "b"}, "mode": "r"})))
    assert not allows(spell(dialect, ("edit", {"path": "a", "lines": ["one"]})))
    assert not allows(spell(dialect, ("edit", {"lines": [1]})))
    with pytest.raises(ForerunError, match=r"strict tool edit cannot be enforced: [^\n]+; simplify it"):
        checker(dialect, tools=[Tool("edit", None, UNRULY, strict=True)])


@each_dialect
@pytest.mark.parametrize(
    "schema",
    [
        {"properties": 3, "required": "a"},
        {"properties": {"a": {"type": "text"}}},
        {"properties": {"a": {"$ref": "#/nowhere"}}},
        {"properties": {"a": {"type": "string", "minLength": "x", "pattern": 3, "format": []}}},
        {"properties": {"a": {"enum": 3, "anyOf": 4}}},
        {"properties": {"a": True, "b>\n": {"type": "string"}, "c": False}},
        {"properties": {"a": {"type": "string", "pattern": "/\nstart: ("}}},
        {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"$ref": "#"},
        {"type": "object"},
        {},
    ],
)
def test_a_tool_with_an_odd_schema_can_still_be_called(dialect, schema):
    allows = checker(dialect, tools=[Tool("f", None, schema)])
    assert allows(spell(dialect, ("f", {"a": "b"}))) or allows(spell(dialect, ("f", {})))


@each_dialect
def test_hundreds_of_tools_can_be_called(dialect):
    wide = {"properties": {f"key{n}": {"type": "string", "enum": ["a", f"b{n}"]} for n in range(24)}}
    allows = checker(dialect, tools=[Tool(f"tool{n}", None, wide) for n in range(300)])
    assert allows(spell(dialect, ("tool299", {"key3": "a"})))


def test_xml_parameters_come_in_any_order_but_once_each():
    allows = checker("qwen-xml")
    assert allows(spell("qwen-xml", ("weather", {"metric": "False", "city": "Oslo"})))
    assert not allows(spell("qwen-xml", ("weather", {"city": "a", "CITY": "b"})).replace("CITY", "city"))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"enum": ["a/b", 'c"\n']}, 'c"\n', "c"),
        ({"anyOf": [{"enum": ["a"]}, {"type": "null"}]}, None, "b"),
        ({"type": "string", "pattern": r"^\d+/\w$"}, "12/a", "12/é"),
        ({"type": "string", "pattern": "b+", "minLength": 3}, "abc", "ab"),
        ({"type": "string", "format": "date"}, "2024-02-09", "2024-13-09"),
        ({"const": True}, True, False),
        ({"anyOf": [{"const": "auto"}, {"type": "integer"}]}, 3, '"auto"'),
        ({"enum": ["auto", 3]}, "auto", 4),
        ({"type": "array", "items": {"$ref": "#/$defs/n"}}, [1, 2], [1.5]),
        ({"type": ["integer", "null"]}, 4, 4.5),
    ],
)
def test_a_strict_xml_value_follows_its_schema(schema, good, bad):
    tool = Tool("f", None, {"properties": {"x": schema}, "$defs": {"n": {"type": "integer"}}}, strict=True)
    allows = checker("qwen-xml", tools=[tool])
    assert [allows(spell("qwen-xml", ("f", {"x": value}))) for value in (good, bad)] == [True, False]


def answer(llm, conversation, params, budget=None):
    turn = llm._chat.format.prepare(conversation, params)
    thinking = turn.thinking and replace(turn.thinking, budget=budget)
    results = SimpleQueue()
    job = llm._engine.prepare(
        turn.tokens, turn.params, Extras(keep_special=turn.keep_special, thinking=thinking)
    )
    job.start(lambda _, event: results.put(event))
    output, reader = results.get(timeout=300), turn.reader()
    reader.feed(output.text)
    reader.close(output.finish_reason == "length")
    return reader.reply()


@pytest.mark.parametrize("dialect", SOURCES)
@pytest.mark.parametrize("special", [False, True])
def test_even_a_model_of_random_weights_makes_valid_calls_when_thinking_ends(dialect, special, tmp_path):
    folder = tiny.write_folder(tmp_path, max_position_embeddings=2048, vocab_size=288)
    backend = tiny.build_tokenizer()
    backend.add_special_tokens([*TAGS, "<think>", "</think>"] * special)
    backend.save(str(folder / "tokenizer.json"))
    llm = LLM(folder, threads=1, draft="lookup", draft_rows=4, chat_template=SOURCES[dialect])
    asked = Conversation(messages=[said("user", "Hi")], tools=TOOLS, tool_name="weather")
    for seed in range(4):
        reply = answer(llm, asked, SamplingParams(seed=seed, temperature=1.5), budget=6)
        [made] = reply.calls
        jsonschema.validate(json.loads(made.arguments), TOOLS[0].parameters)
        assert (made.name, reply.text) == ("weather", "")
        assert reply.reasoning or dialect != "qwen-xml"
    assert answer(llm, asked, SamplingParams(seed=0, max_tokens=20), budget=0).calls == []


def test_the_real_model_calls_a_tool_that_its_template_knows_nothing_of_and_reads_the_result():
    llm, greedy = LLM(tiny.REAL, threads=1, draft="off"), SamplingParams(temperature=0, max_tokens=60)
    tool = Tool(
        "weather", "Tells the weather.", {"properties": {"city": {"type": "string"}}, "required": ["city"]}
    )
    messages = [said("user", "What is the weather in Paris?")]
    [made] = answer(llm, Conversation(messages=messages, tools=[tool], tool_name="weather"), greedy).calls
    assert json.loads(made.arguments) == {"city": "Paris"}
    messages += [
        said("assistant", None, tool_calls=[{"function": vars(made)}]),
        said("tool", "Sunny, 23 degrees."),
    ]
    assert "23" in answer(llm, Conversation(messages=messages, tools=[tool], tool_choice="none"), greedy).text


def test_hundreds_of_tools_stay_within_the_lexers_limits_on_a_real_vocabulary():
    llm = LLM(tiny.REAL, threads=1, draft="off")
    tools = [Tool(f"tool_{n}") for n in range(300)]
    turn = chat_format("llama3").prepare(
        Conversation(messages=[said("user", "Hi")], tools=tools), SamplingParams()
    )
    assert len(llm.generate("Hi", replace(turn.params, max_tokens=3, ignore_eos=True)).token_ids) == 3
