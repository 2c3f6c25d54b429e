import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from forerun import SamplingParams
from forerun.server.protocols.responses.routes import ResponsesPrompt

SCHEMA = {
    "type": "object",
    "properties": {"path": {"enum": ["a.py", "b.py"]}},
    "required": ["path"],
    "additionalProperties": False,
}
READ = {"type": "function", "name": "read", "description": "Read a file", "parameters": SCHEMA}
WRITE = {"type": "function", "name": "write", "parameters": {"properties": {"text": {"type": "string"}}}}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: HUNK+"},
}
FILES = {"type": "namespace", "name": "mcp__files__", "description": "Files", "tools": [READ]}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def body(**fields):
    return {"model": "gpt-elsewhere", "input": "Hi"} | fields


def prompt_of(server, **fields):
    """The text that the model would read."""
    return server.service.format.render(ResponsesPrompt.model_validate(body(**fields)).read()[0])


@pytest.fixture(params=["whole", "streamed"])
def ask(request):
    """Either way, the reply is held to the client's own types."""

    def ask(server, **fields):
        if request.param == "whole":
            return Response.model_validate(server.openai.responses.create(**body(**fields)).to_dict())
        with server.openai.responses.stream(**body(**fields)) as stream:
            *_, last = stream
        assert last.type == f"response.{last.response.status}"
        return last.response

    return ask


def test_a_response_has_the_text_that_the_library_gives(server, ask):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    expected = server.llm.chat(messages, SamplingParams(max_tokens=12, temperature=0.9, seed=3))
    settings = {
        "instructions": "Be brief.",
        "max_output_tokens": 12,
        "temperature": 0.9,
        "metadata": {"a": "b"},
    }
    response = ask(server, **settings, store=True, extra_body={"seed": 3})
    assert response.output_text == expected.text
    assert {name: getattr(response, name) for name in settings} == settings
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.output[0].status, response.store) == ("incomplete", False)
    usage, prompt = response.usage, expected.stats.prompt_tokens
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (prompt, 12, prompt + 12)


def test_a_stream_has_every_event_in_order_and_numbered(thinker):
    thinker.say(
        f"<think>\nHm, so\n</think>\n\nOk é\n{call('read', path='a.py')}\n{call('patch', input='+x')}"
    )
    events = thinker.events("/v1/responses", body(stream=True, tools=[READ, PATCH]))
    assert [data["sequence_number"] for _, data in events] == list(range(len(events)))
    assert all(name == EVENT.validate_python(data).type for name, data in events)

    def item(kind, in_part=False):
        inner = [f"{kind}.delta", f"{kind}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if in_part else inner
        return ["output_item.added", *inner, "output_item.done"]

    names = [name.removeprefix("response.") for name, _ in events]
    assert names[:2] == ["created", "in_progress"]
    names = [name for name in names if name != "in_progress"]
    assert [name for name, before in zip(names[1:], names, strict=False) if name != before] == [
        *item("reasoning_text", in_part=True),
        *item("output_text", in_part=True),
        *item("function_call_arguments"),
        *item("custom_tool_call_input"),
        "completed",
    ]
    output = events[-1][1]["response"]["output"]
    assert [data["item"] for name, data in events if name == "response.output_item.done"] == output
    streamed = [
        "".join(data.get("delta", "") for _, data in events if data.get("item_id") == each["id"])
        for each in output
    ]
    assert streamed == ["Hm, so", "Ok é", output[2]["arguments"], "+x"]


def test_reasoning_is_an_item_of_its_own_and_goes_back_in(thinker, ask):
    thinker.say(f"<think>\nLet me see.\n</think>\n\n{call('read', path='a.py')}")
    response = ask(thinker, tools=[READ], reasoning={"effort": "low", "summary": "auto"})
    thought, use = response.output
    assert thought.content[0].text == "Let me see."
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
    result = {"type": "function_call_output", "call_id": use.call_id, "output": "ok"}
    history = [{"role": "user", "content": "Hi"}, thought.to_dict(), use.to_dict(), result]
    assert "Let me see." in prompt_of(thinker, input=history, tools=[READ])


@pytest.mark.parametrize("effort", ["none", "minimal"])
def test_the_least_efforts_switch_thinking_off(thinker, effort):
    off = prompt_of(thinker, chat_template_kwargs={"enable_thinking": False})
    assert prompt_of(thinker, reasoning={"effort": effort}) == off != prompt_of(thinker)


def test_truncation_may_be_allowed_and_nothing_is_cut(server):
    fits, long = (
        server.http.post("/responses", json=body(input="x" * size, truncation="auto", max_output_tokens=1))
        for size in (10, 2000)
    )
    assert (fits.json()["truncation"], long.json()["error"]["code"]) == (
        "disabled",
        "context_length_exceeded",
    )


def test_two_calls_arrive_and_a_closing_tag_in_a_string_is_kept(scripted, ask):
    scripted.say(f"{call('read', path='a.py')}\n{call('write', text='</tool_call>')}")
    first, second = ask(scripted, tools=[READ, WRITE]).output
    assert (first.name, first.status, json.loads(first.arguments)) == ("read", "completed", {"path": "a.py"})
    assert json.loads(second.arguments) == {"text": "</tool_call>"}
    assert first.call_id != second.call_id


def test_a_call_that_is_cut_off_is_incomplete_and_cannot_be_run(scripted, ask):
    scripted.say(call("write", text="x" * 200), call("patch", input="x" * 200))
    function, custom = (ask(scripted, tools=[WRITE, PATCH], max_output_tokens=80) for _ in range(2))
    assert {function.status, function.output[0].status, custom.output[0].status} == {"incomplete"}
    with pytest.raises(json.JSONDecodeError):
        json.loads(function.output[0].arguments)
    assert custom.output[0].input == ""


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "read"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "read"}]},
    ],
)
def test_tool_choice_makes_a_random_model_call(scripted, choice):
    request = body(tools=[WRITE, READ], tool_choice=choice, parallel_tool_calls=False, max_output_tokens=400)
    [use] = scripted.openai.responses.create(**request, extra_body={"seed": 1}).output
    assert (use.name, use.status) == ("read", "completed")
    assert json.loads(use.arguments)["path"] in ("a.py", "b.py")


def test_each_kind_of_tool_is_called_in_its_own_shape(scripted, ask):
    tools = [PATCH, FILES, SEARCH]
    calls = [
        call("patch", input='+ "é"\n'),
        call("mcp__files__read", path="a.py"),
        call("tool_search", query="q"),
    ]
    scripted.say("\n".join(calls))
    patch, read, search = output = ask(scripted, tools=tools).output
    assert (patch.type, patch.input) == ("custom_tool_call", '+ "é"\n')
    assert (read.type, read.namespace, read.name) == ("function_call", "mcp__files__", "read")
    assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {"query": "q"})

    found = {
        "type": "tool_search_output",
        "call_id": search.call_id,
        "tools": [WRITE | {"description": "Late"}],
    }
    history = [{"role": "user", "content": "Hi"}, *(item.to_dict() for item in output), found]
    prompt = prompt_of(scripted, input=history, tools=tools)
    assert all(text in prompt for text in ("start: HUNK+", "Late", calls[1], calls[2]))


def test_hosted_tools_that_agents_always_declare_are_left_out_openly(scripted):
    tools = [{"type": "web_search", "external_web_access": False}, READ, {"type": "image_generation"}]
    assert prompt_of(scripted, tools=tools) == prompt_of(scripted, tools=[READ])
    response = scripted.openai.responses.create(**body(tools=tools, max_output_tokens=1))
    assert [tool.type for tool in response.tools] == ["function"]


def test_the_client_parses_structured_output(server):
    class Verdict(pydantic.BaseModel):
        good: bool

    with server.openai.responses.stream(**body(), text_format=Verdict) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Verdict)
    plain = server.openai.responses.create(
        **body(text={"format": {"type": "json_object"}}, max_output_tokens=4)
    )
    assert plain.output_text.startswith("{")


def test_log_probabilities_are_those_of_the_messages_own_bytes(thinker, ask):
    thinker.say("<think>\nHm\n</think>\n\n🦙 hello")
    response = ask(thinker, include=["message.output_text.logprobs"], top_logprobs=2, temperature=0)
    entries = response.output[1].content[0].logprobs
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "🦙 hello"
    assert all(len(entry.top_logprobs) == 2 and entry.top_logprobs[0].logprob < 0 for entry in entries)


def test_no_part_is_dropped_and_a_final_assistant_message_is_continued(scripted):
    def parts(kind, *texts):
        return [{"type": kind, "text": text} for text in texts]

    items = [
        {"type": "message", "role": "developer", "content": parts("input_text", "w1", "w2")},
        {"role": "user", "content": "w3"},
        {"type": "reasoning", "summary": [], "encrypted_content": "another vendor's"},
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        {"role": "assistant", "content": [*parts("output_text", "w4"), {"type": "refusal", "refusal": "w5"}]},
        {"type": "custom_tool_call", "call_id": "c", "name": "patch", "input": "w6"},
        {"type": "custom_tool_call_output", "call_id": "c", "output": parts("input_text", "w7")},
        {"role": "system", "content": "w8"},
        {"role": "assistant", "content": "w9"},
    ]
    prompt = prompt_of(scripted, instructions="w0", input=items, tools=[PATCH])
    places = [prompt.index(f"w{n}") for n in range(10)]
    assert places == sorted(places)
    assert prompt.endswith("w9")


def test_an_agents_turns_prefill_only_what_is_new(scripted):
    api = scripted.openai.responses
    rules = [{"type": "input_text", "text": "Follow the project's conventions. " * 40}]
    items = [{"type": "message", "role": "developer", "content": rules}, {"role": "user", "content": "Go"}]
    tools = [WRITE, PATCH, FILES, {"type": "web_search"}]
    extras = {
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"summary": "auto"},
        "text": {"verbosity": "low"},
        "prompt_cache_key": "thread",
    }
    known = 0
    for turn in range(6):
        use = [
            call("write", text=f"line {turn}"),
            call("patch", input="+x"),
            call("mcp__files__read", path="a.py"),
        ]
        scripted.say(f"Step {turn}.\n{use[turn % 3]}")
        request = body(input=items, tools=tools)
        with api.stream(**request, **extras, extra_body={"client_metadata": {"turn": str(turn)}}) as stream:
            response = stream.get_final_response()
        usage, last = response.usage, response.output[-1]
        assert usage.input_tokens_details.cached_tokens >= known
        assert api.input_tokens.count(**request).input_tokens == usage.input_tokens
        known = usage.total_tokens - 1
        items += [item.to_dict() for item in response.output]
        items.append({"type": f"{last.type}_output", "call_id": last.call_id, "output": "Done."})


def test_an_answer_fills_the_context(server, ask):
    response = ask(server, input="1" * 1000, max_output_tokens=5000, extra_body={"ignore_eos": True})
    assert (response.status, response.usage.total_tokens) == ("incomplete", 1024)


def test_an_overflow_is_an_error_or_a_failed_stream_as_openai_reports_it(server):
    with pytest.raises(openai.BadRequestError) as caught:
        server.openai.responses.create(**body(input="1" * 2000))
    assert caught.value.code == "context_length_exceeded"
    *_, last = server.openai.responses.create(**body(input="1" * 2000), stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "context_length_exceeded")
    assert "1024" in last.response.error.message


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "send the item itself"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "'input_image' is not supported",
        ),
        ({"input": [{"type": "function_call", "name": "read"}]}, "call_id"),
        ({"input": [{"type": "compaction"}]}, "compaction"),
        ({"input": []}, "input"),
        ({"tools": [{"type": "file_search"}]}, "file_search"),
        ({"tools": [{"type": "function", "function": {"name": "read"}}]}, "tools[0]"),
        ({"tools": [FILES, READ | {"name": "mcp__files__read"}]}, "rename"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "schema"),
    ],
)
def test_a_bad_request_names_its_cause(server, fields, cause):
    with pytest.raises(openai.BadRequestError) as caught:
        server.openai.responses.create(**body(**fields))
    assert cause in caught.value.body["message"]
