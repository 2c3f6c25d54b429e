import json
import math
import re
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import tiny
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from forerun import LLM, SamplingParams

PATH = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {
    "type": "object",
    "properties": {"path": {"enum": ["a.py", "b.py"]}},
    "required": ["path"],
    "additionalProperties": False,
}
TEXT = {"type": "object", "properties": {"text": {"type": "string"}}}
READ = {"type": "function", "function": {"name": "read", "description": "Read a file", "parameters": SCHEMA}}
WRITE = {"type": "function", "function": {"name": "write", "parameters": TEXT}}
SHAPED = {"type": "json_schema", "json_schema": {"name": "file", "schema": SCHEMA}}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def body(**fields):
    return {"model": "gpt-elsewhere", "messages": HI, "seed": 1, "max_tokens": 300} | fields


def calls_of(choice):
    return [(x.function.name, json.loads(x.function.arguments)) for x in choice.message.tool_calls or ()]


def prompt_of(server, **fields):
    return server.http.post("/apply-template", json=body(**fields)).json()["prompt"]


@pytest.fixture(params=["whole", "streamed"])
def ask(request):
    def ask(server, **fields):
        create = server.openai.chat.completions.create
        if request.param == "whole":
            return create(**body(**fields))
        state = ChatCompletionStreamState()
        for chunk in create(**body(**fields), stream=True, stream_options={"include_usage": True}):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    return ask


def test_an_answer_has_the_text_that_the_library_gives(server, ask):
    shared = {"max_tokens": 20, "temperature": 0.9, "top_p": 0.9, "frequency_penalty": 0.5, "seed": 3}
    extra = {"top_k": 30, "min_p": 0.01, "repeat_penalty": 1.2}
    expected = server.llm.chat(HI, SamplingParams(**shared, **extra))
    reply = ask(server, **shared, extra_body=extra)
    [choice], usage, prompt = reply.choices, reply.usage, expected.stats.prompt_tokens
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert (choice.finish_reason, reply.model) == ("length", "tiny")
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (prompt, 20, prompt + 20)


def test_a_reply_fits_the_clients_own_types(thinker):
    thinker.say(f"<think>\nHm\n</think>\n\nOk\n{call('read', path='a.py')}")
    reply = thinker.http.post(PATH, json=body(tools=[READ], logprobs=True, top_logprobs=2))
    assert ChatCompletion.model_validate(reply.json(), strict=True).choices[0].finish_reason == "tool_calls"


def test_a_stream_says_each_thing_once_and_ends_with_usage(scripted):
    scripted.say(f"Ok\n{call('read', path='a.py')}\n{call('read', path='b.py')}")
    request = body(tools=[READ], stream=True, stream_options={"include_usage": True})
    *chunks, usage, done = (data for _, data in scripted.events(PATH, request))
    assert (done, usage["choices"]) == ("[DONE]", [])
    assert len({ChatCompletionChunk.model_validate(x, strict=True).id for x in [*chunks, usage]}) == 1
    assert usage["usage"]["completion_tokens"] > 0
    assert all(chunk["usage"] is None for chunk in chunks)
    choices = [chunk["choices"][0] for chunk in chunks]
    assert [n for n, x in enumerate(choices) if "role" in x["delta"]] == [0]
    assert [x["finish_reason"] for x in choices] == [None] * (len(choices) - 1) + ["tool_calls"]
    pieces = [piece for x in choices for piece in x["delta"].get("tool_calls", ())]
    assert len({x["id"] for x in pieces if "id" in x}) == 2
    for index, path in enumerate(["a.py", "b.py"]):
        first, *rest = own = [x for x in pieces if x["index"] == index]
        assert (first["type"], first["function"]["name"]) == ("function", "read")
        assert rest
        assert not any("id" in x or "name" in x["function"] for x in rest)
        assert json.loads("".join(x["function"]["arguments"] for x in own)) == {"path": path}


def test_four_seeded_answers_differ_and_repeat(server, ask):
    first, second = (ask(server, n=4, max_tokens=12, temperature=1) for _ in range(2))
    texts = [choice.message.content for choice in first.choices]
    assert [choice.index for choice in first.choices] == [0, 1, 2, 3]
    assert len(set(texts)) == 4
    assert texts == [choice.message.content for choice in second.choices]
    alone = ask(server, max_tokens=12, temperature=1)
    assert (alone.choices[0].message.content, alone.usage.prompt_tokens) == (
        texts[0],
        first.usage.prompt_tokens,
    )


@pytest.mark.parametrize(
    ("said", "stop", "text"),
    [("a\nUsed", "\nUser:", "a\nUsed"), ("a\nUser: b", ["x", "\nUser:"], "a"), ("hello", "llo", "he")],
)
def test_no_part_of_a_stop_string_is_sent(scripted, ask, said, stop, text):
    scripted.say(said)
    [choice] = ask(scripted, stop=stop).choices
    assert (choice.message.content, choice.finish_reason) == (text, "stop")


def test_a_split_character_arrives_whole_and_its_tokens_keep_their_bytes(scripted, ask):
    scripted.say(text := "a🦊\u2028語")
    [choice] = ask(scripted, logprobs=True).choices
    assert choice.message.content == text
    assert b"".join(bytes(x.bytes) for x in choice.logprobs.content) == f"{text}<|im_end|>".encode()


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 0.5, "top_k": 2}])
def test_log_probabilities_are_the_whole_rows_unless_asked_for_after_sampling(server, ask, sampling):
    def first(**extra):
        reply = ask(server, max_tokens=1, logprobs=True, top_logprobs=5, extra_body=extra)
        return [x.logprob for x in reply.choices[0].logprobs.content[0].top_logprobs]

    whole = server.llm.chat(HI, SamplingParams(max_tokens=1, temperature=1, logprobs=5)).logprobs[0].top
    assert first(**sampling) == list(whole.values())
    assert sum(map(math.exp, first(**sampling, post_sampling_probs=True))) == pytest.approx(1)


def test_a_bias_forces_a_token_or_bans_it(server, ask):
    token = str(tiny.TOKENS.index("hello"))
    assert ask(server, max_tokens=3, logit_bias={token: 100}).choices[0].message.content == "hello" * 3
    best = server.llm.chat(HI, SamplingParams(max_tokens=1, temperature=0, logprobs=2)).logprobs[0].top
    reply = ask(server, max_tokens=1, temperature=0, logprobs=True, logit_bias={str(next(iter(best))): -100})
    assert reply.choices[0].logprobs.content[0].logprob == list(best.values())[1]


def test_a_prediction_is_counted_and_does_not_change_the_text(scripted, ask):
    text = "quick brown foxes jump over 12 lazy dogs, daily"
    scripted.say(text, text)
    parts = [
        {"type": "text", "text": "quick brown foxes jump "},
        {"type": "text", "text": "past 12 lazy dogs"},
    ]
    plain, helped = ask(scripted), ask(scripted, prediction={"type": "content", "content": parts})
    assert plain.choices[0].message.content == helped.choices[0].message.content == text
    plain, helped = (reply.usage.completion_tokens_details for reply in (plain, helped))
    assert (plain.accepted_prediction_tokens, plain.rejected_prediction_tokens) == (0, 0)
    assert helped.accepted_prediction_tokens >= 10
    assert helped.rejected_prediction_tokens > 0


def test_the_client_parses_structured_output(server):
    class Verdict(pydantic.BaseModel):
        good: bool
        colour: Literal["red", "green"]

    reply = server.openai.chat.completions.parse(**body(response_format=Verdict, n=3))
    assert [type(choice.message.parsed) for choice in reply.choices] == [Verdict] * 3


def test_json_mode_a_regex_and_a_grammar_hold_a_random_model(server, ask):
    def text(**fields):
        return ask(server, **fields).choices[0].message.content

    closing = {str(tiny.TOKENS.index(token)): 8 for token in '"}'}
    assert isinstance(json.loads(text(response_format={"type": "json_object"}, logit_bias=closing)), dict)
    assert re.fullmatch(r"[a-f]{3}-\d\d", text(extra_body={"regex": r"[a-f]{3}-[0-9]{2}"}))
    assert text(extra_body={"grammar": 'root ::= ("yes" | "no") "!"'}) in ("yes!", "no!")


def test_json_mode_with_an_empty_schema_still_gives_an_object(server, ask):
    form, digit = {"type": "json_object", "schema": {}}, {str(tiny.TOKENS.index("7")): 100}
    reply = ask(server, response_format=form, logit_bias=digit, max_tokens=1)
    assert reply.choices[0].message.content.startswith("{")


def test_two_calls_arrive_and_a_closing_tag_in_a_string_is_kept(scripted, ask):
    scripted.say(f"{call('write', text='a </tool_call> b')}\n{call('read', path='b.py')}")
    [choice] = ask(scripted, tools=[READ, WRITE]).choices
    assert calls_of(choice) == [("write", {"text": "a </tool_call> b"}), ("read", {"path": "b.py"})]
    assert choice.finish_reason == "tool_calls"
    assert not choice.message.content


def test_a_call_that_is_cut_off_is_not_reported_as_complete(scripted, ask):
    scripted.say(call("write", text="x" * 100))
    [choice] = ask(scripted, tools=[WRITE], max_tokens=80).choices
    assert choice.finish_reason == "length"
    for cut in choice.message.tool_calls or ():
        with pytest.raises(json.JSONDecodeError):
            json.loads(cut.function.arguments)


@pytest.mark.parametrize(
    "choice",
    [
        {"tools": [READ], "tool_choice": "required"},
        {"tool_choice": {"type": "function", "function": {"name": "read"}}},
        {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [READ]}}},
    ],
)
def test_tool_choice_makes_a_random_model_call(scripted, choice):
    request = body(tools=[WRITE, READ], parallel_tool_calls=False) | choice
    [(name, arguments)] = calls_of(scripted.openai.chat.completions.create(**request).choices[0])
    assert name == "read"
    jsonschema.validate(arguments, SCHEMA)


def test_reasoning_comes_apart_from_the_answer_and_is_counted(thinker, ask):
    thinker.say("<think>\nLet me see\n</think>\n\nFour")
    reply = ask(thinker)
    message, usage = reply.choices[0].message, reply.usage
    assert (message.reasoning_content, message.content) == ("Let me see", "Four")
    assert 0 < usage.completion_tokens_details.reasoning_tokens < usage.completion_tokens


@pytest.mark.parametrize(
    "switch",
    [
        {"reasoning_effort": "none"},
        {"enable_thinking": False, "reasoning_effort": "high"},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"thinking": {"type": "disabled"}},
        {"reasoning": {"enabled": False}},
    ],
)
def test_each_spelling_switches_thinking_off(thinker, switch):
    assert prompt_of(thinker, **switch) == prompt_of(thinker) + "<think>\n\n</think>\n\n"


def test_a_budget_ends_thinking_and_the_schema_starts_there(thinker, ask):
    bias = {str(tiny.TOKENS.index("<")): 30}  # the random model starts the tag, and the grammar ends it
    reply = ask(thinker, response_format=SHAPED, logit_bias=bias, extra_body={"thinking_budget": 5})
    message = reply.choices[0].message
    assert message.reasoning_content == "<" * 4  # the fifth began the closing tag
    jsonschema.validate(json.loads(message.content), SCHEMA)


def test_no_part_of_a_conversation_is_dropped(scripted):
    used = {"id": "1", "type": "function", "function": {"name": "read", "arguments": '{"path": "THIRD"}'}}
    messages = [
        {"role": "developer", "content": "FIRST"},
        {"role": "user", "content": [{"type": "text", "text": "SEC"}, {"type": "text", "text": "OND"}]},
        {"role": "assistant", "content": None, "tool_calls": [used]},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "FOURTH"}]},
        {"role": "system", "content": "FIFTH"},
    ]
    assert re.search(
        "(?s)system\nFIRST.*SEC.*OND.*THIRD.*FOURTH.*FIFTH", prompt_of(scripted, messages=messages)
    )
    assert scripted.http.post(PATH, json=body(messages=messages, max_tokens=1)).status_code == 200


def test_a_refusal_in_the_history_is_what_the_assistant_said(server):
    def prompt(**said):
        return prompt_of(server, messages=[*HI, {"role": "assistant", **said}, *HI])

    part = {"type": "refusal", "refusal": "No."}
    assert prompt(content=[part]) == prompt(content=None, refusal="No.") == prompt(content="No.")


def test_an_agents_extras_are_accepted_and_a_final_assistant_message_is_continued(scripted, ask):
    part = {"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}
    messages = [{"role": "user", "content": [part], "name": "me"}, {"role": "assistant", "content": "Well,"}]
    extras = {"metadata": {"a": "b"}, "reasoning_effort": "low", "store": True, "user": "u", "stop": None}
    scripted.say(" yes")
    assert ask(scripted, messages=messages, **extras).choices[0].message.content == " yes"
    assert prompt_of(scripted, messages=messages).endswith("assistant\nWell,")


def test_an_agents_turns_prefill_only_what_is_new(scripted, ask):
    system = {"role": "system", "content": "Read before you write. " * 80}
    messages, before, ids = [system, *HI], 0, set()
    for turn in range(8):
        scripted.say(f"Step {turn}\n{call('write', text=f'x = {turn}')}\n{call('read', path='a.py')}")
        reply = ask(scripted, messages=messages, tools=[READ, WRITE])
        [choice], usage = reply.choices, reply.usage
        assert calls_of(choice) == [("write", {"text": f"x = {turn}"}), ("read", {"path": "a.py"})]
        assert usage.prompt_tokens_details.cached_tokens >= before - 1  # an end token is never run
        before = usage.total_tokens
        messages.append(choice.message.to_dict())
        for used in choice.message.tool_calls:
            messages.append({"role": "tool", "tool_call_id": used.id, "content": f"done {turn}"})
            ids.add(used.id)
    assert len(ids) == 16


def test_a_billing_header_does_not_defeat_the_cache(server):
    def usage(stamp):
        texts = [f"x-anthropic-billing-header: cc_version=2; cch={stamp};", "Be brief. " * 20]
        system = {"role": "system", "content": [{"type": "text", "text": text} for text in texts]}
        return server.openai.chat.completions.create(**body(messages=[system, *HI], max_tokens=1)).usage

    first, second = usage("a1"), usage("b2")
    assert second.prompt_tokens_details.cached_tokens == first.prompt_tokens - 1


def test_an_answer_fills_the_context_and_a_longer_prompt_gets_the_overflow_error(server, ask):
    def messages(length):
        return [{"role": "user", "content": "x" * length}]

    reply = ask(server, messages=messages(990), max_completion_tokens=10**6, extra_body={"ignore_eos": True})
    assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", 1024)
    with pytest.raises(
        openai.BadRequestError, match=r"maximum context length is 1024 tokens.* 20\d\d "
    ) as caught:
        ask(server, messages=messages(2000))
    assert caught.value.code == "context_length_exceeded"


def test_a_model_with_no_template_says_so(serve, tmp_path):
    (tiny.write_folder(tmp_path) / "tokenizer_config.json").write_text("{}")
    with pytest.raises(openai.BadRequestError, match="--chat-template"):
        serve(LLM(tmp_path, threads=1, draft="off")).openai.chat.completions.create(**body())


def test_the_model_is_listed_and_answers_to_any_name(server):
    [model] = server.openai.models.list()
    assert (model.id, model.object, model.max_model_len) == ("tiny", "model", 1024)
    assert server.openai.models.retrieve("some/other").id == "tiny"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": None}, "messages is required"),
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "a"}]}, "messages[0].role is required"),
        ({"messages": [{"role": "user", "text": "a"}]}, "needs content"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, "wizard"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "image"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "warm"}, "temperature"),
        ({"n": 0}, "n should be"),
        ({"seed": 2**70}, "seed"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logit_bias": {"9999": 1}}, "9999"),
        ({"logit_bias": {"cat": 1}}, "cat"),
        ({"response_format": {"type": "json_schema"}}, "schema is required"),
        ({"response_format": SHAPED, "regex": "a"}, "give one"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools[0]"),
        ({"tools": [READ], "tool_choice": {"type": "function", "function": {"name": "gone"}}}, "gone"),
        ({"tool_choice": "required"}, "tool"),
        ({"chat_template": "other.jinja"}, "chat_template is not supported"),
        ({"chat_template_kwargs": {"messages": []}}, "messages"),
        ({"mirostat": 3}, "mirostat must be"),
        ({"top_a": 0.2}, "top_a is not supported"),
        ({"modalities": ["audio"]}, "modalities is not supported"),
        ({"functions": [READ["function"]]}, "functions is not supported"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_names_its_cause(server, fields, cause, stream):
    reply = server.http.post(PATH, json=body(**fields, stream=stream))
    assert reply.status_code == 400
    assert reply.json()["error"].keys() == {"message", "type", "param", "code"}
    assert cause in reply.json()["error"]["message"]


def test_a_parameter_that_we_lack_is_accepted_where_it_changes_nothing(server):
    neutral = {
        "mirostat": 0,
        "typical_p": 1.0,
        "modalities": ["text"],
        "audio": None,
        "tools": [],
        "function_call": "auto",
        "stop": "",
    }
    assert server.http.post(PATH, json=body(max_tokens=1, **neutral)).status_code == 200
