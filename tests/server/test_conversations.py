"""Conversations and settings as clients send them, on each protocol."""

import json

import pytest
from anthropic.types import ModelInfo
from anthropic.types.beta import BetaModelInfo
from server.rig import HERMES, host_of

from forerun import LLM
from forerun.server.protocols.spelling import spell
from forerun.server.routes import BY_PATH

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HI = [{"role": "user", "content": "Hi"}]
LEVELS = (
    "{% set level = reasoning_effort or 'medium' %}"
    "{% if level not in ['low', 'medium', 'high'] %}{{ raise_exception('no such level') }}{% endif %}"
    "Effort: {{ level }}.\n"
)
SHAPE = {
    "type": "object",
    "properties": {"n": {"const": 7}},
    "required": ["n"],
    "additionalProperties": False,
}
UNIQUE = {"type": "array", "uniqueItems": True}  # which no grammar can enforce


@pytest.fixture(scope="module")
def host(roomy_folder):
    with LLM(roomy_folder, chat_template=LEVELS + HERMES, threads=1, draft="off") as llm:
        yield host_of(llm)


def prompt(host, path, **body):
    service = host.service()
    job = BY_PATH[path].receive(host, json.loads(json.dumps(body | {"max_tokens": 1}))).then(service).job
    return spell(service.tokenizer, job.prompts[0])


def with_result(path, parts, argument="Leith"):
    arguments = {"port": argument}
    call = {"name": "tide", "arguments": json.dumps(arguments)}
    if path == RESPONSES:
        result = {"type": "function_call_output", "call_id": "a", "output": parts}
        return {"input": [*HI, {"type": "function_call", "call_id": "a", **call}, result]}
    if path == MESSAGES:
        use = {"type": "tool_use", "id": "a", "name": "tide", "input": arguments}
        result = {"type": "tool_result", "tool_use_id": "a", "content": parts}
        return {
            "messages": [*HI, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
        }
    asking = {"role": "assistant", "tool_calls": [{"id": "a", "function": call}]}
    return {"messages": [*HI, asking, {"role": "tool", "tool_call_id": "a", "content": parts}]}


@pytest.mark.parametrize(
    ("path", "kind", "part"),
    [
        (CHAT, "image", {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}),
        (CHAT, "audio", {"type": "input_audio", "input_audio": {"data": "AAAA"}}),
        (RESPONSES, "image", {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}),
        (RESPONSES, "file", {"type": "input_file", "file_data": "AAAA"}),
        (MESSAGES, "image", {"type": "image", "source": {"type": "base64", "data": "AAAA"}}),
        (MESSAGES, "document", {"type": "document", "source": {"type": "base64", "data": "AAAA"}}),
    ],
)
def test_media_in_a_result_become_a_note_and_a_users_own_are_refused(host, server, path, kind, part):
    parts = [{"type": "text", "text": "Loaded."}, part, {"type": "text", "text": "Done."}]
    shown = prompt(host, path, **with_result(path, parts)).replace("\n\n", "\n")
    assert f"Loaded.\n[{kind} left out: this model reads only text]\nDone." in shown
    own = {
        "input" if path == RESPONSES else "messages": [{"role": "user", "content": parts}],
        "max_tokens": 1,
    }
    reply = server.http.post(path, json=own)
    assert (reply.status_code, kind in reply.text, "text" in reply.text) == (400, True, True)


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_half_an_emoji_in_a_result_or_an_argument_is_replaced(host, path):
    shown = prompt(host, path, **with_result(path, "High 🌊 \ud83c", argument="\udf0a low"))
    assert "High 🌊 \ufffd" in shown
    assert '{"port": "\ufffd low"}' in shown


def test_half_an_emoji_is_replaced_anywhere_else_in_a_body(server):
    body = {"prompt": ["a\ud83c"], "echo": True, "max_tokens": 0, "stop": "\ud83c", "\ud83c": {"\udf0a": 1}}
    assert (
        server.http.post("/v1/completions", content=json.dumps(body)).json()["choices"][0]["text"]
        == "a\ufffd"
    )
    schema = json.dumps({"const": "\ud83c"})
    reply = server.http.post("/v1/completions", json={"prompt": "a", "guided_json": schema, "max_tokens": 30})
    assert json.loads(reply.json()["choices"][0]["text"]) == "\ufffd"


@pytest.mark.parametrize(
    ("asked", "shown"),
    [("low", "low"), ("high", "high"), ("none", "low"), ("max", "high"), ("auto", "medium")],
)
def test_an_effort_reaches_the_template_as_its_nearest_level(host, asked, shown):
    for path, body in [
        (CHAT, {"messages": HI, "reasoning_effort": asked}),
        (CHAT, {"messages": HI, "reasoning": {"effort": asked}}),
        (RESPONSES, {"input": HI, "reasoning": {"effort": asked}}),
        (MESSAGES, {"messages": HI, "output_config": {"effort": asked}}),
    ]:
        assert prompt(host, path, **body).startswith(f"Effort: {shown}.")


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"guided_json": json.dumps(SHAPE)}),
        (CHAT, {"guided_json": SHAPE, "response_format": {"type": "json_object"}}),
        (CHAT, {"response_format": {"type": "json_object", "schema": json.dumps(SHAPE)}}),
        (RESPONSES, {"json_schema": SHAPE, "text": {"format": {"type": "json_object"}}}),
    ],
)
def test_a_schema_may_be_text_or_stand_beside_json_object(server, path, fields):
    reply = server.http.post(path, json={"messages": HI, "input": HI, "max_tokens": 200, "seed": 1} | fields)
    reply = reply.json()
    text = (
        reply["choices"][0]["message"]["content"]
        if path == CHAT
        else reply["output"][0]["content"][0]["text"]
    )
    assert json.loads(text) == {"n": 7}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"guided_json": "{'type': 1}"}, "guided_json: the text is not valid JSON"),
        ({"guided_json": "[1]"}, "guided_json should be"),
        ({"guided_json": '{"a": NaN}'}, "finite"),
        (
            {"guided_json": SHAPE, "response_format": {"type": "json_object", "schema": UNIQUE}},
            "not both",
        ),
    ],
)
def test_a_schema_that_is_no_json_object_or_is_one_of_two_is_refused(server, fields, cause):
    reply = server.http.post(CHAT, json={"messages": HI} | fields)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]


@pytest.mark.parametrize(("strict", "status"), [(True, 400), (False, 200), (None, 200)])
def test_only_a_strict_schema_is_refused_for_what_cannot_be_enforced(server, strict, status):
    named = {"name": "x", "schema": UNIQUE, "strict": strict}
    for path, fields in [
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": named}}),
        (RESPONSES, {"text": {"format": {"type": "json_schema", **named}}}),
        (MESSAGES, {"json_schema": UNIQUE, "strict_schema": strict}),
    ]:
        body = {"messages": HI, "input": HI, "max_tokens": 1} | fields
        assert server.http.post(path, json=body).status_code == status


def test_the_list_of_models_is_valid_for_anthropics_client(server):
    [listed] = server.http.get("/v1/models").json()["data"]
    assert listed == server.http.get("/v1/models/any").json()
    for kind in (ModelInfo, BetaModelInfo):
        model = kind.model_validate(listed)
        assert (model.lifecycle, model.max_input_tokens) == ("active", server.service.context)
        assert (model.capabilities.image_input.supported, model.capabilities.effort.supported) == (
            False,
            True,
        )
