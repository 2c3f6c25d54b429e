"""Each family's way with calls: the prompt, the grammar and the reader must agree on it."""

import json
import random
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
import tiny
from chat import templates
from chat.templates import FAMILIES, TOOLS, call, chat_format, checker, said, spell, tags_of, tokenizer_with
from llguidance import LLMatcher, LLTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from forerun import LLM, SamplingParams
from forerun.chat import ChatFormat, Conversation, Tool, enforce
from forerun.chat.template import ChatTemplate
from forerun.engine.request import Extras

each_family = pytest.mark.parametrize("family", FAMILIES)
HI = [said("user", "Hi")]
SIZE = {"type": "object", "properties": {"beam": {"type": "number"}, "length": {"type": "number"}}}
FIELDS = {
    "berth": {"type": "integer"},
    "overnight": {"type": "boolean"},
    "vessel": {"type": "string"},
    "size": SIZE,
    "crew": {"type": "array", "items": {"type": ["string", "null"]}},
}
BOOK = Tool("book", "Books a berth.", {"properties": FIELDS, "required": ["vessel", "berth"]})
BOTH = [BOOK, Tool("book_all")]
EDITH = ("book", {"vessel": "14", "size": {"length": 9.5, "beam": 3}, "berth": 14, "overnight": True})
OSLO = ("weather", {"city": "Oslo"})


def heard(chat, text, tools=TOOLS, cut=False, **asked):
    """The calls, the text and the reasoning, which must be the same if the answer comes letter by letter."""
    turn, found = chat.prepare(Conversation(messages=HI, tools=tools, **asked), SamplingParams()), []
    for pieces in ([text], text):
        reader = turn.reader()
        for piece in pieces:
            reader.feed(piece)
        reader.close(cut)
        found.append(reader.reply())
    assert found[0] == found[1]
    return [(x.name, json.loads(x.arguments)) for x in found[0].calls], found[0].text, found[0].reasoning


def calls_in(family, text, tools=TOOLS):
    return heard(chat_format(family), text, tools, thinking=False)[:2]


@each_family
@pytest.mark.parametrize("special", [False, True])
def test_arguments_in_any_order_at_any_depth_are_allowed_and_all_arrive(family, special):
    crew = ("book", {"crew": ["Å 'a' \"b\"\n\\", None], "berth": 1, "vessel": "<i>\n"})
    allows = checker(family, special=special, tools=BOTH)
    for calls in ([EDITH], [crew, ("book_all", {})]):
        text = spell(family, *calls)
        assert allows(text)
        assert allows(text + "\n")
        assert calls_in(family, text + "\n", BOTH) == (calls, "")
    assert not allows(spell(family, ("book", {"vessel": "a"})))
    assert not allows(spell(family, ("book", {"vessel": "a", "berth": 1.5})))


@each_family
def test_whatever_the_grammar_allows_is_read_as_valid_calls(family):
    short = {"type": "string", "maxLength": 3}
    fields = {
        "s": short,
        "e": {"enum": ["a", 7, None]},
        "l": {"type": "array", "items": short, "maxItems": 2},
    }
    tool = Tool("f", None, {"properties": fields, "required": ["s"]}, strict=True)
    tokenizer, backend = tokenizer_with(tags_of(family)), tiny.build_tokenizer()
    backend.add_special_tokens(tags_of(family))
    chat, asked = chat_format(family, tokenizer), {"tool_name": "f", "thinking": False}
    grammar = chat.prepare(Conversation(messages=HI, tools=[tool], **asked), SamplingParams()).params.grammar
    start = LLMatcher(LLTokenizer(backend.to_str(), eos_token=tiny.EOS), str(grammar), log_level=0)
    for seed in range(5):
        matcher, data, draw = start.deep_copy(), b"", random.Random(seed)
        while not matcher.is_accepting():
            bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            token = int(draw.choice(np.flatnonzero(bits)))
            assert matcher.consume_token(token)
            data += tokenizer.token_bytes(token)
        [(_, arguments)], text, _ = heard(chat, data.decode(), [tool], **asked)
        jsonschema.validate(arguments, tool.parameters)
        assert not text


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", '<tool_call>{"name":"weather","arguments":{"city":"Oslo"}}</tool_call>'),
        (
            "hermes",
            '<tool_call>\n{\n "name" : "weather",\n "arguments": {\n\t"city": "Oslo"\n }\n}\n</tool_call>',
        ),
        ("hermes", '<tool_call>\n{"arguments": {"city": "Oslo"}, "name": "weather"}\n</tool_call>'),
        ("hermes", '{"name": "weather", "arguments": {"city": "Oslo"}}'),
        ("hermes", '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n'),
        ("qwen-xml", "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>"),
        ("qwen-xml", "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"),
        ("qwen-xml", "<tool_call><function=weather><parameter=city>Oslo</parameter></function></tool_call>"),
        ("glm", "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n</tool_call>"),
        ("gemma", '<|tool_call>call:weather{ city: <|"|>Oslo<|"|> }<tool_call|>'),
        ("gemma", 'call:weather{city:<|"|>Oslo<|"|>}<tool_call|>'),
        ("gemma", 'call:weather{city :<|"|>Oslo<|"|>}'),
        ("mistral", 'weather[ARGS]{"city": "Oslo"}'),
        ("lfm2", '[weather(city = "Oslo")]'),
        ("lfm2", "[weather(city='Os\\u006co')]"),
        ("granite", '[{"name": "weather", "arguments": {"city": "Oslo"}}]'),
        ("granite", '{"name": "weather", "arguments": {"city": "Oslo"}}'),
        ("granite", '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'),
        ("granite", '<tool_call>[{"arguments": {"city": "Oslo"}, "name": "weather"}]'),
        (
            "mistral-list",
            '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}, "id": "a1b2c3d4e"}]',
        ),
        ("deepseek", '<|call_begin|>weather<|sep|>{"city": "Oslo"}<|call_end|>'),
        ("channels", ' to=functions.weather<|channel|>commentary json<|message|>{"city": "Oslo"}'),
        ("channels", '<|channel|>analysis to=functions.weather <|constrain|>json<|message|>{"city":"Oslo"}'),
    ],
)
def test_a_call_may_be_written_otherwise_than_the_template_does(family, text):
    for special in (False, True):
        allows = checker(family, special=special)
        assert allows(text)
        assert not allows(text.replace("city", "town"))
    assert calls_in(family, text) == ([OSLO], "")


@pytest.mark.parametrize("family", ["hermes", "qwen-xml", "gemma", "mistral", "lfm2"])
def test_text_may_come_before_and_after_calls_and_a_later_call_is_still_held_to_its_schema(family):
    one, wrong = spell(family, OSLO), spell(family, ("weather", {"days": 3}))
    allows = checker(family, special=True)
    assert allows(f"First.\n{one}\nThen.\n{one}\nDone.")
    assert not allows(f"First.\n{one}\nThen.\n{wrong}")
    assert calls_in(family, f"First.\n{one}\nThen.\n{one}\nDone.") == ([OSLO] * 2, "First.\nThen.\nDone.")


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", 'Write {"name": "clock", "arguments": {}} to ask.'),
        ("hermes", '{"name": "Ada", "arguments": {}}'),
        ("lfm2", "[weather](https://example.org)"),
        ("granite", '[{"name": "Ada"}]'),
        ("hermes", '{"name": "clock"}'),
        ("qwen-xml", "Write <function=name> first."),
        ("gemma", "call: 555 0100"),
        ("mistral", "weather is mild"),
    ],
)
def test_text_that_is_like_a_bare_call_is_allowed_and_stays_text(family, text):
    assert checker(family)(text)
    assert calls_in(family, text) == ([], text)


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("lfm2", "<|tool_call_start|>[weather(city=Oslo)]<|tool_call_end|>"),
        ("lfm2", "<|tool_call_start|>[weather('Oslo')]<|tool_call_end|>"),
        ("lfm2", "<|tool_call_start|>[weather(days=1\n2)]<|tool_call_end|>"),
        ("gemma", '<|tool_call>call:weather{city:<|"|>Oslo}<tool_call|>'),
        ("glm", "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value>"),
        ("mistral", '[TOOL_CALLS]rain[ARGS]{"city": "Oslo"}'),
        ("flagged", "<invoke name=weather>"),
    ],
)
def test_a_call_that_cannot_be_read_stays_text(family, text):
    assert calls_in(family, text) == ([], text)


@pytest.mark.parametrize("family", ["hermes", "granite", "mistral-list"])
def test_a_call_may_leave_out_arguments_that_are_empty(family):
    calls = [("clock", {}), OSLO, ("write", {})]
    text, allows = spell(family, *calls).replace(', "arguments": {}', ""), checker(family)
    assert allows(text)
    assert not allows(text.replace("clock", "weather"))
    assert calls_in(family, text) == (calls, "")


STRING = {"type": "string"}


def taking(**properties):
    return {"properties": properties, "required": list(properties)}


def arrives(family, schema, arguments, text=None):
    tools, text = [Tool("f", None, schema)], text or spell(family, ("f", arguments))
    assert checker(family, tools=tools)(text)
    assert json.dumps(calls_in(family, text, tools)) == json.dumps([[["f", arguments]], ""])


@pytest.mark.parametrize("family", ["qwen-xml", "flagged"])
@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        (taking(a={"type": ["string", "integer"]}, b={"type": ["string", "integer"]}), {"a": "1.50", "b": 7}),
        (taking(a={"enum": ["1", 2]}, b={"enum": ["1", 2]}), {"a": "1", "b": 2}),
        (taking(a={"anyOf": [STRING, {"type": "array", "items": STRING}]}), {"a": "[1]"}),
        (taking(a={"anyOf": [STRING, {"type": "object", "required": ["id"]}]}), {"a": "{}"}),
        ({"allOf": [taking(a=STRING), taking(b=STRING)]}, {"b": "1", "a": "true"}),
        ({"anyOf": [taking(a=STRING), taking(b=STRING)]}, {"b": "1"}),
        ({"patternProperties": {"^x": STRING}}, {"x1": "1"}),
        (
            {"oneOf": [taking(k={"const": "n"}, v={"type": "integer"}), taking(k={"const": "s"}, v=STRING)]},
            {"k": "s", "v": "7"},
        ),
    ],
)
def test_a_value_between_tags_gets_a_type_that_its_whole_schema_allows(family, schema, arguments):
    arrives(family, schema, arguments)


@pytest.mark.parametrize(("family", "tag"), [("qwen-xml", "parameter"), ("glm", "arg_value")])
def test_a_string_between_tags_may_be_xml_with_elements_of_the_same_name(family, tag):
    xml = f'<all>\n<{tag} id="1">a</{tag}>\n<{tag} id="2">b</{tag}>\n</all>'
    arrives(family, taking(a=STRING, b=STRING), {"a": xml, "b": f"<{tag}>c</{tag}>"})
    tools = [Tool("f", None, taking(a=STRING, b=STRING))]
    assert not checker(family, tools=tools)(spell(family, ("f", {"a": xml})))


def test_where_tags_have_lines_of_their_own_a_string_may_hold_two_in_a_row():
    arrives("qwen-xml", taking(a=STRING), {"a": "Ends with </parameter></call> here."})


def test_bare_keys_need_not_be_names():
    arrives(
        "gemma", taking(a={"type": "object"}), {"a": {"first name": 1, "f(x)": [2, 3], "it's": {"a=b": 4}}}
    )
    for family in ("gemma", "lfm2"):
        arrives(family, taking(**{"ids[]": STRING, "-i": STRING}), {"ids[]": "1", "-i": "2"})


def test_a_python_string_keeps_all_of_its_escapes():
    text = spell("lfm2", ("f", {"a": "X"})).replace("X", "\\U0001f600\\d\\x1b\n\t")
    arrives("lfm2", taking(a=STRING), {"a": "😀\\d\x1b\n\t"}, text)


def test_a_flag_tells_a_string_from_a_number_where_the_schema_does_not():
    calls = [("write", {"extra": "7"}), ("write", {"extra": 7})]
    assert calls_in("flagged", spell("flagged", *calls)) == (calls, "")


def test_values_may_be_pythons_where_the_template_writes_them_so():
    source = templates.XML.replace("value if value is string else value | tojson", "value")
    text = spell("qwen-xml", ("write", {"extra": "{'a': [True, None]}"}))
    assert calls_in(source, text) == ([("write", {"extra": {"a": [True, None]}})], "")


@pytest.mark.parametrize("family", ["hermes", "qwen-xml"])
def test_a_call_in_reasoning_is_made_only_if_the_model_stops_there(family):
    chat, one = chat_format(family), spell(family, OSLO)
    assert heard(chat, f"<think>\nHm.\n{one}\n{one}\n") == ([OSLO] * 2, "", "Hm.")
    assert heard(chat, f"<think>\nHm.\n{one}\n</think>No.") == ([], "No.", f"Hm.\n{one}")
    assert heard(chat, f"<think>\nHm.\n{one} Or not.") == ([], "", f"Hm.\n{one} Or not.")
    assert heard(chat, f"<think>\nHm.\n{one}", cut=True) == ([], "", f"Hm.\n{one}")
    half = one[: one.index("slo")]
    assert heard(chat, f"<think>{half}</think>No.") == ([], "No.", half)


def test_open_reasoning_may_end_only_after_calls_that_are_valid(tiny_folder):
    llm = LLM(tiny_folder, threads=1, draft="off", chat_template=templates.XML)
    turn = llm._chat.format.prepare(Conversation(messages=HI, tools=TOOLS), SamplingParams())
    request = llm._engine._request([1], turn.params, Extras(thinking=turn.thinking))

    def may_end(text):
        constraint = request.sampler(0).constraint
        assert constraint.open()
        for token in llm._engine.tokenizer.encode_bare(text):
            assert constraint.mask()[token]
            constraint.observe(token)
        return bool(constraint.mask()[tiny.EOS])

    good, bad = spell("qwen-xml", OSLO), spell("qwen-xml", ("weather", {"days": 3}))
    texts = [f"Hm.\n{good}", f"A <tool_call> is due.\n{good}\n", "Hm.", good[:-3], bad, f"{bad}\n{good}"]
    assert list(map(may_end, texts)) == [True, True, False, False, False, False]
    assert may_end(f"See [1]\n{good}")


def test_channels_part_reasoning_from_text_and_calls():
    chat, again = chat_format("channels"), "<|end|><|start|>assistant"
    thought = f"<|channel|>analysis<|message|>Hm.{again}"
    assert heard(chat, f"{thought}<|channel|>final<|message|>Noon.", ()) == ([], "Noon.", "Hm.")
    assert heard(chat, "<|channel|>final<|message|>Noon.<|return|>") == ([], "Noon.", "")
    answer = f"<|channel|>commentary<|message|>I will look.{again}{spell('channels', OSLO)}"
    assert heard(chat, thought + answer) == ([OSLO], "I will look.", "Hm.")
    assert checker("channels", special=True)(answer)
    assert not checker("channels", special=True, tool_choice="none")(answer)
    shaped = checker("channels", SamplingParams(json_schema={"type": "integer"}), special=True, tools=())
    assert [shaped(f"<|channel|>final<|message|>{x}") for x in ("7", "seven")] == [True, False]
    begun = chat.render(Conversation(messages=[*HI, said("assistant", "It is")]))
    assert begun.endswith("Hi<|end|><|start|>assistant<|channel|>final<|message|>It is")


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("gemma", "<|channel>thought\nHm.\n<channel|>Yes"),
        ("{# [THINK] [/THINK] #}", "[THINK]Hm.[/THINK]Yes"),
        ("{# <think></think> <response></response> #}", "<think>Hm.</think><response>Yes</response>"),
        (
            "{{ messages[-1].thinking and '<a:muse>' + messages[-1].thinking + '</a:muse>' }}",
            "<a:muse>Hm.</a:muse>Yes",
        ),
    ],
)
def test_reasoning_is_known_by_the_templates_own_tags(source, text):
    chat = chat_format(source if source in FAMILIES else tiny.TEMPLATE + source)
    assert heard(chat, text, ()) == ([], "Yes", "Hm.")


HISTORY = [
    said("system", "Be brief."),
    *HI,
    said("assistant", "", tool_calls=[call("a1b2c3d4e", "weather", city="Oslo")]),
    said("tool", "Wet", tool_call_id="a1b2c3d4e"),
]


@each_family
def test_a_conversation_renders_as_in_transformers_with_only_what_the_template_lacks_added(family):
    made = {"id": "a1b2c3d4e", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    messages = [*HISTORY[:2], said("assistant", "", tool_calls=[made]), HISTORY[3]]
    if family in ("lfm2", "granite", "smollm3"):
        messages[2] = said("assistant", spell(family, OSLO).replace("'", '"'))
    tools = [tool.declaration() for tool in TOOLS]
    [theirs], _ = render_jinja_template([messages], tools, None, FAMILIES[family], add_generation_prompt=True)
    ours = chat_format(family).render(Conversation(messages=HISTORY, tools=TOOLS))
    if family == "deepseek":
        start, end = ours.index("\n\nYou can call"), ours.index("<|im_end|>")
        assert "Tells the weather." in ours[start:end]
        assert spell(family, ("the tool's name", {"an argument": "its value"})) in ours[start:end]
        ours = ours[:start] + ours[end:]
    assert ours == theirs


@each_family
@pytest.mark.parametrize("special", [False, True])
def test_nobodys_text_becomes_a_marker(family, special):
    tags = tags_of(family) if special else [tag for tag in tags_of(family) if tag.startswith("<")]
    tokenizer = tokenizer_with(tags, special)
    markers = {tokenizer.encode_bare(tag)[0] for tag in tags}

    def found(text):
        asking = said("assistant", "", tool_calls=[call("a", "f", key=text)])
        messages = [said("user", text), asking, said("tool", text, tool_call_id="a")]
        ids = chat_format(family, tokenizer).encode(Conversation(messages=messages, tools=[Tool("f", text)]))
        return [token for token in ids if token in markers]

    assert found("".join(tags)) == found("x")
    assert found("x") or family == "llama3" or (not special and family.startswith("mistral"))


def test_a_users_html_keeps_its_tokens():
    tokenizer = tokenizer_with(["<table>", "<think>"], special=False)
    ids = chat_format("hermes", tokenizer).encode(Conversation(messages=[said("user", "<table><think>")]))
    assert [ids.count(*tokenizer.encode_bare(tag)) for tag in ("<table>", "<think>")] == [1, 0]


def test_text_goes_apart_from_calls_that_the_template_would_skip_for_it():
    source = FAMILIES["mistral"].replace("{% if m.tool_calls %}", "{% if m.tool_calls and not m.content %}")
    messages = [*HI, HISTORY[2] | {"content": "Wait."}, HISTORY[3]]
    prompt = chat_format(source).render(Conversation(messages=messages, tools=TOOLS))
    assert f"Wait.<|im_end|>\n<|im_start|>assistant\n{spell('mistral', OSLO)}" in prompt


def test_earlier_calls_get_the_tag_that_the_older_granite_writes():
    source = "<|start_of_role|>tools<|end_of_role|>" + FAMILIES["granite"]
    prompt = chat_format(source).render(Conversation(messages=HISTORY, tools=TOOLS))
    assert 'assistant\n<tool_call>[{"name": "weather", "arguments": {"city": "Oslo"}}]<|im_end|>' in prompt
    assert calls_in(source, spell("granite", OSLO)) == ([OSLO], "")


def test_ids_are_shortened_for_a_template_that_demands_it():
    messages = [*HI, said("assistant", "", tool_calls=[call("call_" + "f" * 24, "clock")])]
    messages.append(said("tool", "Noon", tool_call_id="call_" + "f" * 24))
    source = FAMILIES["mistral-list"].replace("{{ m.content }}", "{{ m.content }}{{ m.tool_call_id }}")
    prompt = chat_format(source).render(Conversation(messages=messages, tools=TOOLS))
    assert f'"id": "{prompt.partition("Noon")[2][:9]}"' in prompt


@pytest.mark.parametrize(("content", "shown"), [("", "Hm."), ("Wait.", "Hm.\n\nWait.")])
def test_earlier_reasoning_reaches_a_template_under_its_own_key(content, shown):
    messages = [*HI, HISTORY[2] | {"content": content, "reasoning_content": "Hm."}, HISTORY[3]]
    prompt = chat_format("channels").render(Conversation(messages=messages, tools=TOOLS))
    assert f"analysis<|message|>{shown}<|end|>" in prompt


def test_without_tools_a_template_that_has_them_still_places_system_messages_its_own_way():
    hoisted = "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
    source = FAMILIES["deepseek"].replace("in messages", "in messages if m.role != 'system'")
    messages = [*HI, said("assistant", "Yes?"), HISTORY[0], *HI]
    assert chat_format(hoisted + source).render(Conversation(messages=messages)).startswith("Be brief.")


def test_a_template_that_fails_without_tools_keeps_its_system_role():
    chat = chat_format(templates.HERMES.replace("tools or []", "tools"))
    for tools in (TOOLS, ()):
        assert "<|im_start|>system\nBe brief." in chat.render(Conversation(messages=HISTORY[:2], tools=tools))


def test_a_template_may_look_for_the_tools_in_the_system_message():
    own = "{% for m in messages %}{{ m.content }}"
    own += "{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}{% endfor %}"
    prompt = chat_format(own).render(Conversation(messages=HI, tools=[Tool("f")]))
    assert prompt == f"<|tool|>{json.dumps([Tool('f').declaration()['function']])}<|/tool|>Hi"


REFUSING = "{% set e = e or 'xhigh' %}"
REFUSING += (
    "{% if e not in ('xhigh', 'medium', 'low') %}{{ raise_exception('no such effort') }}{% endif %}{{ e }}"
)


@pytest.mark.parametrize(
    ("shown", "levels"),
    [
        (REFUSING, "low low medium xhigh xhigh xhigh"),
        ("{{ e }}", "low low medium high high high"),
        ("{{ 'high' if e == 'high' else 'max' }}", "high high high high max max"),
        ("{{ e if e in ('high', 'max') else 'usual' }}", "usual usual usual high max max"),
    ],
)
def test_effort_reaches_the_template_as_the_nearest_level_that_it_knows(shown, levels):
    chat = chat_format("{% set e = reasoning_effort %}" + shown + ";" + tiny.TEMPLATE)

    def level(effort):
        return chat.render(Conversation(messages=HI, effort=effort)).partition(";")[0]

    assert [level(x) for x in ("minimal", "low", "medium", "high", "xhigh", "max")] == levels.split()


def test_a_requests_own_variable_comes_before_its_effort_and_the_servers_after():
    template = ChatTemplate("{{ reasoning_effort }};" + tiny.TEMPLATE, tokenizer_with())
    chat = ChatFormat(template, {"reasoning_effort": "high"})
    asked = [{}, {"effort": "low"}, {"effort": "low", "variables": {"reasoning_effort": "own"}}]
    assert [chat.render(Conversation(messages=HI, **x)).split(";")[0] for x in asked] == [
        "high",
        "low",
        "own",
    ]


def test_thinking_is_switched_by_the_templates_own_variable_and_then_needs_no_empty_block():
    chat = chat_format("{{ 'Use <think>.' if thinking }}" + tiny.TEMPLATE)
    on, off = (chat.render(Conversation(messages=HI, thinking=x)) for x in (True, False))
    assert on == "Use <think>." + off


NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
MEMBER = r"<parameter=(?P<key>[^>\n]+)>\s*(?P<value>.*?)\s*</parameter>\s*"


@pytest.mark.parametrize(
    ("family", "field"),
    [
        ("hermes", {"open_pattern": r"\s*<tool_call>", "close": "</tool_call>", "content": "json"}),
        ("python", {"open": "<|calls|>", "close": ["<|/calls|>"], "content": "python-call-list"}),
        ("granite", {"open": "<|tool_call|>", "content": "json", "transform_each": True}),
        (
            "mistral",
            {"open_pattern": r"\[TOOL_CALLS\](?P<name>\w+)\[ARGS\]", "content": "json", "transform": NAMED},
        ),
        (
            "qwen-xml",
            {
                "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]+)>\s*",
                "close_pattern": r"</function>\s*</tool_call>",
                "content": "xml-inline",
                "content_args": {"tag_pattern": MEMBER},
            },
        ),
        (
            "gemma",
            {
                "open_pattern": r"<\|tool_call>call:(?P<name>\w+)",
                "close": "<tool_call|>",
                "content": "json",
                "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            },
        ),
    ],
)
def test_a_response_template_comes_before_what_the_chat_template_writes(family, field):
    stated = {"fields": {"thinking": {"open": "<mull>", "close": "</mull>"}, "tool_calls": field}}
    chat = ChatFormat(ChatTemplate(FAMILIES["glm"], tokenizer_with()), None, stated)
    text = "<mull>Hm.</mull>" + spell(family, EDITH, ("book_all", {}))
    assert heard(chat, text, BOTH) == ([EDITH, ("book_all", {})], "", "Hm.")


@pytest.mark.parametrize(
    "fields", [3, {"tool_calls": {"open_pattern": "(a|b)+", "content": "json"}, "thinking": []}]
)
def test_a_response_template_that_gives_no_one_spelling_leaves_it_to_the_probes(fields):
    assert (
        ChatFormat(ChatTemplate(templates.XML, tokenizer_with()), None, {"fields": fields}).dialect
        == "qwen-xml"
    )


def test_a_checkpoints_response_template_is_used_unless_its_chat_template_is_replaced(tmp_path):
    folder = tiny.write_folder(tmp_path)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    stated = {"fields": {"tool_calls": {"open": "<|calls|>", "content": "python-call-list"}}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"response_template": stated}))
    names = [
        LLM(folder, threads=1, draft="off", chat_template=x)._chat.format.dialect
        for x in (None, templates.XML)
    ]
    assert names == ["python", "qwen-xml"]


def test_the_same_300_tools_on_each_turn_are_compiled_once(monkeypatch):
    written, checked, write = [], [], enforce.GrammarWriter.arguments
    monkeypatch.setattr(enforce.GrammarWriter, "arguments", lambda *x: written.append(1) or write(*x))
    monkeypatch.setattr(enforce, "lark_fault", lambda lark: checked.append(1) or "")
    chat = chat_format("hermes")
    for messages in (HI, HISTORY):
        tools = [Tool(f"f{n}", None, {"properties": {f"once{n}": {"type": "string"}}}) for n in range(300)]
        asked = Conversation(messages=messages, tools=tools)
        chat.prepare(asked, SamplingParams())
    assert (len(written), len(checked)) == (300, 1)
    chat.prepare(replace(asked, tool_choice="required"), SamplingParams())
    assert len(written) == 300
