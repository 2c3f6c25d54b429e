import json
from dataclasses import replace
from itertools import pairwise

import pytest
from chat.templates import FAMILIES, TOOLS, dialect_of, spell
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun.chat import CallArguments, CallEnd, CallStart, Reader, Reasoning, Text, Tool, cursor
from forerun.sampling.thinking import Thinking

each_dialect = pytest.mark.parametrize("dialect", FAMILIES)
each_syntax = pytest.mark.parametrize("dialect", ["hermes", "qwen-xml", "llama3", "gemma", "lfm2"])
OSLO = ("weather", {"city": "Oslo", "days": 3, "metric": True})


def read(dialect, pieces, cut=False, tools=TOOLS, thinking=None):
    """The reply, and the deltas with neighbours merged."""
    reader, merged = Reader(dialect_of(dialect), tools, thinking), []
    for delta in [delta for piece in pieces for delta in reader.feed(piece)] + reader.close(cut):
        assert getattr(delta, "text", None) != ""
        if merged and type(delta) is type(merged[-1]) and hasattr(delta, "text"):
            merged[-1] = replace(delta, text=merged[-1].text + delta.text)
        else:
            merged.append(delta)
    return reader.reply(), merged


def calls_of(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.calls]


@each_dialect
def test_two_calls_both_arrive(dialect):
    reply, deltas = read(dialect, spell(dialect, OSLO, ("clock", {})) + "\n")
    assert (calls_of(reply), reply.text) == ([OSLO, ("clock", {})], "")
    assert deltas == [
        CallStart(0, "weather"),
        CallArguments(0, json.dumps(OSLO[1])),
        CallEnd(0, True),
        CallStart(1, "clock"),
        CallArguments(1, "{}"),
        CallEnd(1, True),
    ]


@each_dialect
def test_a_closing_tag_inside_a_string_is_kept(dialect):
    text = '\n a "}}\\" </tool_call>\n</function>\n</parameter>\n<b> <tool_call> </think> é\\\n'
    reply, _ = read(dialect, spell(dialect, ("write", {"text": text})))
    assert (calls_of(reply), reply.text) == ([("write", {"text": text})], "")


@each_dialect
def test_a_call_cut_off_anywhere_is_not_complete_and_loses_no_text(dialect):
    whole = spell(dialect, OSLO)
    for end in range(len(whole)):
        reply, deltas = read(dialect, [whole[:end]], cut=True)
        assert (reply.calls, reply.text) == ([], whole[:end])
        if deltas and isinstance(deltas[0], CallStart):
            assert deltas[2:] == [CallEnd(0, False)]
            with pytest.raises(json.JSONDecodeError):
                json.loads(deltas[1].text)


@each_dialect
def test_a_long_string_streams_before_its_call_ends(dialect):
    whole = spell(dialect, ("write", {"text": "first second"}))
    deltas = Reader(dialect_of(dialect), TOOLS, None).feed(whole[: whole.index("second")])
    assert "".join(delta.text for delta in deltas[1:]) == '{"text": "first '


@pytest.mark.parametrize("dialect", ["hermes", "qwen-xml"])
def test_text_around_calls_is_kept_without_the_blanks_that_set_them_apart(dialect):
    reply, deltas = read(dialect, f" Let me look.\n\n{spell(dialect, OSLO)}\nDone. ")
    assert (reply.text, calls_of(reply)) == (" Let me look.\nDone. ", [OSLO])
    assert deltas[0] == Text(" Let me look.")


@pytest.mark.parametrize("dialect", ["hermes", "qwen-xml"])
def test_a_call_whose_closing_tag_a_stop_string_took_is_complete(dialect):
    reply, _ = read(dialect, spell(dialect, OSLO).removesuffix("</tool_call>"))
    assert (calls_of(reply), reply.text) == ([OSLO], "")


@pytest.mark.parametrize(
    ("dialect", "text"),
    [
        ("hermes", "a <tool_call> is a tag\n"),
        ("hermes", 'So:\n<tool_call>\n{"name": "unknown", "arguments": {}}\n</tool_call>'),
        ("hermes", 'So:\n<tool_call>\n{"name": "write", "arguments": {"text": oops}}\n</tool_call> and'),
        ("hermes", '<tool_call>{"name": "write", "arguments": {"extra": NaN}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "write", "arguments": {"extra": {}</tool_call>'),
        ("hermes", '<tool_call>{"name": "write", "arguments": {"extra": ' + "[" * 5000 + "}}</tool_call>"),
        ("qwen-xml", "<tool_call>\n<function=write>\nstray\n</function>\n</tool_call>"),
        ("qwen-xml", "<tool_call>\n<function=write>\n<parameter=text>\nopen\n</function>\n</tool_call>"),
        ("llama3", ' {"name": "Ada", "parameters": {}}\n'),
        ("llama3", 'Write {"name": "clock", "parameters": {}} to ask.'),
        ("llama3", '{"name": "write", "parameters": {"text": }} sorry'),
    ],
    ids=lambda value: value[:50],
)
def test_what_is_not_a_valid_call_stays_text_in_the_reply_and_the_stream(dialect, text):
    reply, deltas = read(dialect, text)
    assert (reply.calls, reply.text) == ([], text)
    assert "".join(delta.text for delta in deltas if isinstance(delta, Text)) == text
    assert CallEnd(0, True) not in deltas


def test_llama_may_start_with_its_tag_name_the_type_and_join_calls_with_semicolons():
    one = '{"type": "function", "name": "clock", "parameters": {}}'
    reply, _ = read("llama3", f"<|python_tag|>{one}; {one}")
    assert (calls_of(reply), reply.text) == ([("clock", {})] * 2, "")


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, "\n  indented\n", "\n  indented\n"),
        ({"type": "integer"}, "12345678901234567890", 12345678901234567890),
        ({"type": "integer"}, "soon", "soon"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/zip"}, "123", "123"),
        ({"$ref": "#/$defs/loop"}, "[1]", [1]),
        ({"type": "array"}, '[{"a": "</parameter>"}]', [{"a": "</parameter>"}]),
        ({}, '"quoted"', '"quoted"'),
    ],
)
def test_an_xml_value_takes_the_type_that_its_schema_gives(schema, text, value):
    defined = {"zip": {"type": "string"}, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}] * 2}}
    tools = [Tool("f", None, {"properties": {"x": schema}, "$defs": defined})]
    reply, _ = read("qwen-xml", spell("qwen-xml", ("f", {"x": text})), tools=tools)
    assert calls_of(reply) == [("f", {"x": value})]


@pytest.mark.parametrize(
    ("thinking", "text", "reasoning", "answer"),
    [
        (Thinking(), "\n<think>\nHm.\n\nSo.\n</think>\n\nYes </think>", "Hm.\n\nSo.", "Yes </think>"),
        (Thinking(inside=True), "Hm.\n</think>\n\nYes", "Hm.", "Yes"),
        (Thinking(inside=True), "Hm, <tool_call> </thi", "Hm, <tool_call> </thi", ""),
        (Thinking(), " Write <think> first. ", "", " Write <think> first. "),
        (None, "<think>a</think>b", "", "<think>a</think>b"),
    ],
)
@pytest.mark.parametrize("tools", [TOOLS, []])
def test_reasoning_is_returned_apart(thinking, text, reasoning, answer, tools):
    reply, deltas = read("hermes", text, tools=tools, thinking=thinking)
    assert (reply.reasoning, reply.text) == (reasoning, answer)
    assert deltas == [delta for delta in (Reasoning(reasoning), Text(answer)) if delta.text]


def test_with_no_tool_to_call_each_piece_passes_at_once():
    reader = Reader(dialect_of("hermes"), [], None)
    assert [reader.feed(piece) for piece in (" ", "<tool", "\n")] == [
        [Text(" ")],
        [Text("<tool")],
        [Text("\n")],
    ]


@each_syntax
def test_the_result_does_not_depend_on_how_the_text_is_cut(dialect):
    whole = spell(dialect, ("write", {"text": 'a\\"}</parameter>\n<', "extra": {"b": [1]}}))
    fragments = st.builds(
        lambda a, b: whole[a:b], st.just(0) | st.integers(0, 90), st.integers(0, len(whole))
    )
    words = st.sampled_from([whole, whole, "<think>", "</think>", "</tool_call>", "\n", " ", "<", "x", ";"])

    @settings(max_examples=250)
    @given(st.lists(words | fragments, max_size=6).map("".join), st.booleans(), st.booleans(), st.data())
    def check(text, cut, inside, data):
        edges = [0, *sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8))), len(text)]
        how = {"cut": cut, "thinking": Thinking(inside=inside and "</think>" in text)}
        reply, deltas = read(dialect, [text], **how)
        assert read(dialect, list(text), **how) == (reply, deltas)
        assert read(dialect, [text[a:b] for a, b in pairwise(edges)], **how)[1] == deltas
        for n, delta in enumerate(deltas):
            if isinstance(delta, CallStart):
                assert [type(after) for after in deltas[n + 1 : n + 3]] == [CallArguments, CallEnd]
        if not reply.calls and "think>" not in text:
            assert reply.text == text

    check()


@each_syntax
@pytest.mark.parametrize("filler", ["word ", " ", "\n</parameter", "<tool_call", '\\"'])
def test_no_text_is_scanned_again_as_the_output_grows(dialect, filler, monkeypatch):
    held, extend = [], cursor.Cursor.extend

    def watched(self, text):
        extend(self, text)
        held.append(len(self._text))

    monkeypatch.setattr(cursor.Cursor, "extend", watched)
    long = filler * 200
    text = f"<think>{long}</think>{spell(dialect, ('write', {'text': long, 'extra': long}))}{long}"
    assert len(read(dialect, text, thinking=Thinking())[0].calls) == 1
    assert max(held) < 32
