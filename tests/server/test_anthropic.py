import json

import anthropic
import pydantic
import pytest
import tiny

from forerun import SamplingParams
from forerun.server.protocols.anthropic.routes import MessagesPrompt

HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"path": {"enum": ["a.py", "b.py"]}}, "required": ["path"]}
READ = {"name": "read", "description": "Read a file", "input_schema": SCHEMA}
WRITE = {"name": "write", "input_schema": {"type": "object", "properties": {"text": {"type": "string"}}}}
ON = {"type": "enabled", "budget_tokens": 1024}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def client(server, key="none"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, timeout=120)


def body(**fields):
    return {"model": "claude-elsewhere", "max_tokens": 300, "messages": HI} | fields


def prompt_of(server, **fields):
    """The text that the model would read."""
    return server.service.format.render(MessagesPrompt.model_validate(body(**fields)).conversation())


@pytest.fixture(params=["whole", "streamed"])
def ask(request):
    def ask(server, **fields):
        with client(server) as api:
            if request.param == "whole":
                return api.messages.create(**body(**fields))
            with api.messages.stream(**body(**fields)) as stream:
                return stream.get_final_message()

    return ask


def test_a_message_has_the_text_that_the_library_gives(server, ask):
    expected = server.llm.chat(HI, SamplingParams(max_tokens=12, temperature=0.9, top_k=30, seed=3))
    message = ask(server, max_tokens=12, extra_body={"temperature": 0.9, "top_k": 30, "seed": 3})
    assert [block.text for block in message.content] == [expected.text]
    assert (message.role, message.model, message.stop_reason) == (
        "assistant",
        "claude-elsewhere",
        "max_tokens",
    )
    usage = message.usage
    assert usage.input_tokens + usage.cache_read_input_tokens == expected.stats.prompt_tokens
    assert usage.output_tokens == 12


def test_events_are_named_and_blocks_are_numbered_without_overlap(thinker):
    thinker.say(f"<think>\nHm\n</think>\n\nOk\n{call('read', path='a.py')}\n{call('read', path='b.py')}")
    events = thinker.events("/v1/messages?beta=true", body(stream=True, tools=[READ], thinking=ON))
    assert all(name == data["type"] for name, data in events)
    steps = [(name, data.get("index")) for name, data in events if name != "ping"]
    blocks = [(f"content_block_{step}", n) for n in range(4) for step in ("start", "delta", "stop")]
    squeezed = [step for step, before in zip(steps, [None, *steps], strict=False) if step != before]
    assert squeezed == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]
    for name, data in events:
        if name != "ping":
            pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent).validate_python(data)


def test_input_tokens_leave_out_the_cached_ones_from_the_first_event(server):
    request = body(max_tokens=1, system="A long and much repeated rule. " * 10, stream=True)
    server.events("/v1/messages", request)
    events = dict(server.events("/v1/messages", request))
    first, last = events["message_start"]["message"]["usage"], events["message_delta"]["usage"]
    total = (
        client(server).messages.count_tokens(model="x", messages=HI, system=request["system"]).input_tokens
    )
    for usage in (first, last):
        assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (1, total - 1)


def test_a_stop_sequence_is_named_and_left_out(scripted, ask):
    scripted.say("one two END three", "done")
    message = ask(scripted, stop_sequences=["never", "END"])
    assert (message.content[0].text, message.stop_reason) == ("one two ", "stop_sequence")
    assert message.stop_sequence == "END"
    message = ask(scripted, stop_sequences=["END"])
    assert (message.stop_reason, message.stop_sequence) == ("end_turn", None)


def test_two_calls_arrive_and_a_closing_tag_in_a_string_is_kept(scripted, ask):
    scripted.say(f"On it.\n{call('read', path='a.py')}\n{call('write', text='é</tool_call>')}")
    message = ask(scripted, tools=[READ, WRITE])
    text, first, second = message.content
    assert (text.text, message.stop_reason) == ("On it.", "tool_use")
    assert (first.name, first.input, second.input) == ("read", {"path": "a.py"}, {"text": "é</tool_call>"})
    assert first.id.startswith("toolu_")
    assert first.id != second.id


def test_a_call_that_is_cut_off_is_not_reported_as_complete(scripted):
    scripted.say(*[call("write", text="x" * 200)] * 2)
    message = client(scripted).messages.create(**body(tools=[WRITE], max_tokens=80))
    assert message.stop_reason == "max_tokens"
    assert "tool_use" not in [block.type for block in message.content]
    events = scripted.events("/v1/messages", body(tools=[WRITE], max_tokens=80, stream=True))
    assert dict(events)["message_delta"]["delta"]["stop_reason"] == "max_tokens"
    with pytest.raises(json.JSONDecodeError, match="Unterminated"):
        json.loads("".join(data.get("delta", {}).get("partial_json", "") for _, data in events))


@pytest.mark.parametrize("choice", [{"type": "tool", "name": "read"}, {"type": "any"}])
def test_tool_choice_makes_a_random_model_call(scripted, choice):
    tool = READ | {"input_schema": SCHEMA | {"additionalProperties": False}}
    request = body(tools=[tool], tool_choice=choice | {"disable_parallel_tool_use": True})
    message = client(scripted).messages.create(**request, extra_body={"seed": 1})
    [block] = message.content
    assert (message.stop_reason, block.name) == ("tool_use", "read")
    assert block.input["path"] in ("a.py", "b.py")


def test_thinking_is_a_block_of_its_own(thinker, ask):
    thinker.say("<think>\nLet me see.\n</think>\n\nFour.")
    message = ask(thinker, thinking=ON)
    thought, text = message.content
    assert (thought.thinking, text.text) == ("Let me see.", "Four.")
    assert thought.signature
    assert 0 < message.usage.output_tokens_details.thinking_tokens < message.usage.output_tokens


def test_thinking_is_off_unless_asked_for(thinker):
    off = prompt_of(thinker, thinking={"type": "disabled"})
    assert prompt_of(thinker) == off != prompt_of(thinker, thinking={"type": "adaptive"})
    assert prompt_of(thinker, chat_template_kwargs={"enable_thinking": True}) != off


def test_omitted_thinking_comes_back_through_its_signature(thinker, ask):
    thinker.say(f"<think>\nA private plan.\n</think>\n\n{call('read', path='a.py')}")
    thought, use = ask(thinker, tools=[READ], thinking={"type": "adaptive", "display": "omitted"}).content
    assert thought.thinking == ""
    assert thought.signature == "forerun.1.QSBwcml2YXRlIHBsYW4u"  # clients store it, so it must stay readable
    history = [
        *HI,
        {"role": "assistant", "content": [thought.to_dict(), use.to_dict()]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": use.id}]},
    ]
    assert "A private plan." in prompt_of(thinker, messages=history, tools=[READ], thinking=ON)


def test_a_budget_ends_thinking_and_the_schema_starts_there(thinker, ask):
    begun = [*HI, {"role": "assistant", "content": "<think>"}]
    endless = {"logit_bias": {str(tiny.build_tokenizer().token_to_id("q")): 50}, "seed": 1}
    form = {"format": {"type": "json_schema", "schema": SCHEMA | {"additionalProperties": False}}}
    brief = ON | {"budget_tokens": 10}
    thought, text = ask(
        thinker, messages=begun, thinking=brief, output_config=form, extra_body=endless
    ).content
    assert thought.thinking == "q" * 10
    assert json.loads(text.text)["path"] in ("a.py", "b.py")


def test_the_client_parses_structured_output(server):
    class Verdict(pydantic.BaseModel):
        good: bool

    message = client(server).messages.parse(**body(), output_format=Verdict)
    assert isinstance(message.parsed_output, Verdict)
    assert message.stop_reason == "end_turn"


def test_a_final_assistant_message_is_continued(scripted, ask):
    messages = [*HI, {"role": "assistant", "content": "The answer is"}]
    assert prompt_of(scripted, messages=messages).endswith("assistant\nThe answer is")
    scripted.say(" four.")
    assert ask(scripted, messages=messages).content[0].text == " four."


def test_no_block_is_dropped_and_the_order_is_kept(scripted):
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    document = {"type": "document", "title": "w3", "source": {"type": "text", "data": "w4"}}
    found = {"type": "search_result", "title": "w9", "source": "w10", "content": [text("w11")]}
    use = {"type": "tool_use", "id": "t", "name": "write", "input": {"text": "w7"}}
    result = {"type": "tool_result", "tool_use_id": "t", "is_error": True, "content": [text("w8"), found]}
    messages = [
        {"role": "user", "content": [text("w2"), document]},
        {"role": "system", "content": [text("w5")]},
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "?"}, text("w6")]},
        {"role": "assistant", "content": [use]},
        {"role": "user", "content": [text("w12"), result]},
    ]
    prompt = prompt_of(scripted, system=[text("w0"), text("w1")], messages=messages, tools=[WRITE])
    places = [prompt.index(f"w{n}") for n in range(13)]
    assert places == sorted(places)
    assert "Error: w8" in prompt


def test_a_deferred_tool_is_offered_once_a_result_refers_to_it(scripted):
    tools = [WRITE, READ | {"defer_loading": True}]
    reference = {"type": "tool_reference", "tool_name": "read"}
    loaded = [
        *HI,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "write", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t", "content": [reference]}]},
    ]
    assert "Read a file" not in prompt_of(scripted, tools=tools)
    assert "Read a file" in prompt_of(scripted, tools=tools, messages=loaded)


def test_a_billing_line_goes_and_the_text_after_it_stays(server):
    joined = prompt_of(server, system="x-anthropic-billing-header: cch=1;\nBe brief.")
    assert joined == prompt_of(server, system="Be brief.")


def test_an_agents_turns_prefill_only_what_is_new(scripted):
    api, rules = client(scripted), "Follow the project's conventions. " * 40
    messages = [*HI, {"role": "system", "content": [{"type": "text", "text": "The folder is empty."}]}]
    known = 0
    for turn in range(6):
        scripted.say(f"Step {turn}.\n{call('write', text=f'line {turn}')}")
        prompt = {
            "model": "claude-elsewhere",
            "system": [
                {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1.{turn}; cch={turn}f;"},
                {"type": "text", "text": rules, "cache_control": {"type": "ephemeral"}},
            ],
            "messages": messages,
            "tools": [READ, WRITE],
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        }
        with api.beta.messages.stream(**prompt, max_tokens=128000, metadata={"user_id": "u"}) as stream:
            message = stream.get_final_message()
        usage, use = message.usage, message.content[-1]
        assert (message.stop_reason, use.input) == ("tool_use", {"text": f"line {turn}"})
        assert usage.cache_read_input_tokens >= known
        size = api.beta.messages.count_tokens(**prompt).input_tokens
        assert size == usage.input_tokens + usage.cache_read_input_tokens
        known = size + usage.output_tokens - 1
        result = {"type": "tool_result", "tool_use_id": use.id, "content": "Written."}
        messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]


def test_an_answer_fills_the_context_and_a_longer_prompt_gets_the_overflow_error(server, ask):
    def messages(digits):
        return [{"role": "user", "content": "1" * digits}]

    message = ask(server, messages=messages(1000), max_tokens=5000, extra_body={"ignore_eos": True})
    usage = message.usage
    assert message.stop_reason == "max_tokens"
    assert usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens == 1024
    size = client(server).messages.count_tokens(model="x", messages=messages(2000)).input_tokens
    with pytest.raises(anthropic.BadRequestError) as caught:
        ask(server, messages=messages(2000))
    error = {"type": "invalid_request_error", "message": f"prompt is too long: {size} tokens > 1024 maximum"}
    assert caught.value.body == {"type": "error", "error": error}


def test_the_key_comes_as_x_api_key(serve):
    server = serve(api_key="sesame")
    assert client(server, "sesame").messages.create(**body(max_tokens=1)).usage.output_tokens == 1
    with pytest.raises(anthropic.AuthenticationError) as caught:
        client(server, "wrong").messages.count_tokens(model="x", messages=HI)
    assert caught.value.body["error"]["type"] == "authentication_error"


def said(role, *blocks):
    return {"messages": [{"role": role, "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (said("user", {"type": "image", "source": {}}), "'image' is not supported"),
        (said("user", {"type": "tool_result", "tool_use_id": "t", "content": [{"type": "odd"}]}), "odd"),
        (said("user", {"type": "document", "source": {"type": "url", "url": "a.pdf"}}), "text only"),
        (said("user", {"type": "text"}), "messages.0.content.0"),
        (said("assistant", {"type": "thinking", "thinking": "", "signature": "forerun.1.!"}), "signature"),
        (said("robot"), "messages.0.role"),
        ({"messages": []}, "messages"),
        ({"max_tokens": None}, "max_tokens"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"tools": [{"name": "read"}]}, "input_schema"),
        ({"tools": [READ], "tool_choice": {"type": "tool", "name": "absent"}}, "absent"),
        ({"tools": [READ], "tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"mcp_servers": [{"name": "m"}]}, "mcp_servers"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact_20260112"),
        ({"stop_sequences": [""]}, "stop"),
    ],
)
def test_a_bad_request_names_its_cause_in_anthropics_shape(server, fields, cause):
    reply = server.http.post("/v1/messages", json=body(**fields))
    assert (reply.status_code, reply.json()["type"]) == (400, "error")
    assert reply.json()["error"]["type"] == "invalid_request_error"
    assert cause in reply.json()["error"]["message"]
