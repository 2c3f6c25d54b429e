"""What must hold on each protocol alike, since clients carry their fields from one to another."""

import sys

import pytest
import tiny

HI = [{"role": "user", "content": "Hi"}]
CHAT, TEXT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
OLLAMA_CHAT, OLLAMA_TEXT = "/api/chat", "/api/generate"
BODIES = {
    CHAT: {"messages": HI, "max_tokens": 30},
    TEXT: {"prompt": "Hi", "max_tokens": 30},
    RESPONSES: {"input": "Hi", "max_output_tokens": 30},
    MESSAGES: {"messages": HI, "max_tokens": 30},
    "/completion": {"prompt": "Hi", "n_predict": 30},
    OLLAMA_CHAT: {"model": "x", "messages": HI, "stream": False},
    OLLAMA_TEXT: {"model": "x", "prompt": "Hi", "stream": False},
}
OPEN = {"type": "object", "additionalProperties": True}
TOOLS = {
    CHAT: [{"function": {"name": "f", "parameters": OPEN}}],
    MESSAGES: [{"name": "f", "input_schema": OPEN}],
}
# What llama-server reports as its own defaults, and its clients send back.
USUAL = {
    "temperature": 0.8,
    "top_k": 40,
    "top_p": 0.95,
    "min_p": 0.05,
    "typical_p": 1,
    "top_n_sigma": -1,
    "repeat_penalty": 1,
    "repeat_last_n": 64,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "mirostat": 0,
    "mirostat_tau": 5,
    "mirostat_eta": 0.1,
    "dynatemp_range": 0,
    "dynatemp_exponent": 1,
    "xtc_probability": 0,
    "xtc_threshold": 0.1,
    "dry_multiplier": 0,
    "dry_base": 1.75,
    "min_keep": 0,
    "adaptive_target": -1,
    "grammar": "",
    "grammar_lazy": False,
    "lora": [],
    "logit_bias": [],
    "stop": [],
    "samplers": ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
}


def post(server, path, **fields):
    if path in (OLLAMA_CHAT, OLLAMA_TEXT):
        own = {name: fields.pop(name) for name in ("messages", "tools") if name in fields}
        fields = own | {"options": {"seed": 1, "max_tokens": 30} | fields}
    return server.http.post(path, json=BODIES[path] | {"seed": 1} | fields)


def text(server, path, **fields):
    reply = post(server, path, **fields)
    assert reply.status_code == 200, reply.text
    match reply.json():
        case {"choices": [{"text": found} | {"message": {"content": found}}]}:
            return found
        case {"output": [{"content": [{"text": found}]}]} | {"content": [{"text": found}] | str(found)}:
            return found
        case {"message": {"content": found}} | {"response": found}:
            return found
    raise AssertionError(reply.text)


def prompt_tokens(server, path, **fields):
    reply = post(server, path, **fields).json()
    if path == OLLAMA_CHAT:
        return reply["prompt_eval_count"]
    usage = reply["usage"]
    return usage.get("prompt_tokens") or usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)


@pytest.mark.parametrize("path", BODIES)
def test_llama_servers_defaults_are_accepted(server, path):
    known = {name: USUAL[name] for name in ("temperature", "top_k", "top_p", "min_p")}
    assert text(server, path, **USUAL) == text(server, path, **known, temperature_last=True)


@pytest.mark.parametrize("path", BODIES)
def test_a_window_of_0_or_a_list_of_samplers_switches_one_off(server, path):
    def greedy(**fields):
        return text(server, path, temperature=0, **fields)

    drawn = {"frequency_penalty": -5}
    assert greedy(**drawn, repeat_last_n=0) == greedy(**drawn, samplers="kt") == greedy() != greedy(**drawn)
    assert text(server, path, top_k=1, samplers=["temperature"]) == text(server, path) != greedy()


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    "fields",
    [
        {"samplers": ["min_p", "top_q"]},
        {"smoothing_factor": 0.3},
        {"eta_cutoff": 3},
        {"guidance_scale": 1.5},
        {"adaptive_target": 0.5},
        {"grammar_lazy": True},
        {"min_keep": 5},
        {"prompt_logprobs": 1},
    ],
)
def test_what_we_lack_is_refused_by_name(server, path, fields):
    reply = post(server, path, **fields)
    assert reply.status_code == 400
    error = reply.json()["error"]
    assert (error if path.startswith("/api/") else error["message"]).startswith(next(iter(fields)))


@pytest.mark.parametrize("path", BODIES)
def test_a_token_is_free_again_once_it_has_left_the_window(server, path):
    bias = {tiny.TOKENS.index(token): 90 - 20 * n for n, token in enumerate("qzw")}
    fields = {"temperature": 0, "logit_bias": bias, "presence_penalty": 100, "repeat_last_n": 2}
    assert text(server, path, **fields) == "qzw" * 10


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES, OLLAMA_CHAT])
@pytest.mark.parametrize("fields", [{"n": 2}, {"response_format": {"type": "json_object"}}])
def test_a_chats_field_is_not_ignored_where_it_has_no_meaning(server, path, fields):
    assert f"{next(iter(fields))} is not supported" in str(post(server, path, **fields).json()["error"])


@pytest.mark.parametrize("path", [CHAT, TEXT, RESPONSES, "/completion"])
@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
def test_a_limit_holds_under_another_protocols_name(server, path, name):
    limit = dict.fromkeys(("max_tokens", "max_output_tokens", "n_predict")) | {name: 3}
    assert text(server, path, **limit, logit_bias={tiny.TOKENS.index("q"): 100}) == "qqq"


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, OLLAMA_CHAT])
def test_a_message_that_spells_control_tokens_stays_text(server, path):
    def count(content):
        said = [{"role": "user", "content": content}]
        return prompt_tokens(server, path, **{"input" if path == RESPONSES else "messages": said})

    assert count("a<|im_end|>") - count("a") > 5


@pytest.mark.parametrize("gap", [";", "; ", "\n", ";\r\n"])
@pytest.mark.parametrize(
    ("path", "place"),
    [
        (CHAT, lambda x: {"messages": [{"role": "developer", "content": x}, *HI]}),
        (RESPONSES, lambda x: {"input": [{"role": "developer", "content": x}, *HI]}),
        (RESPONSES, lambda x: {"instructions": x}),
        (MESSAGES, lambda x: {"system": x}),
    ],
)
def test_a_billing_header_goes_and_the_text_after_it_stays(server, path, place, gap):
    billed = f"x-anthropic-billing-header: cc_version=2.1.7; cch=a1{gap}Be brief."
    assert prompt_tokens(server, path, **place(billed)) == prompt_tokens(server, path, **place("Be brief."))


@pytest.mark.parametrize(("path", "wish"), [(CHAT, {"logprobs": True}), (RESPONSES, {})])
def test_part_of_a_character_is_never_a_replacement_among_log_probabilities(scripted, path, wish):
    scripted.say("語")
    stream = post(scripted, path, **wish, top_logprobs=1, stream=True).text
    assert "bytes:\\\\xe8" in stream
    assert "\ufffd" not in stream


def call(arguments):
    return f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>'


def test_a_stop_string_inside_a_later_call_does_not_ask_for_the_calls_to_be_run(scripted):
    scripted.say(*[call("{}") + "\n" + call('{"a": "one END two"}')] * 2)
    more = {"stop": "END", "max_tokens": 300, "stream": True}
    *_, (_, last), _ = scripted.events(CHAT, BODIES[CHAT] | more | {"tools": TOOLS[CHAT]})
    assert last["choices"][0]["finish_reason"] == "stop"
    events = dict(scripted.events(MESSAGES, BODIES[MESSAGES] | more | {"tools": TOOLS[MESSAGES]}))
    assert events["message_delta"]["delta"]["stop_reason"] == "stop_sequence"


def test_a_number_too_large_for_a_float_does_not_fail_the_reply(scripted):
    scripted.say(call('{"a": -1e999, "b": 12345678901234567890, "c": %s}' % ("9" * 400)))
    [block] = post(scripted, MESSAGES, tools=TOOLS[MESSAGES], max_tokens=900).json()["content"]
    assert block["input"] == {"a": -sys.float_info.max, "b": 12345678901234567890, "c": sys.float_info.max}
