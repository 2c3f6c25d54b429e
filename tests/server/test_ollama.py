"""Ollama's /api/chat and /api/generate, through its own client and as Open WebUI and Continue call them."""

import json
import logging
from datetime import datetime

import ollama
import pytest
import tiny
import tokenizers
from server.ollama_rig import ANSWER, HI, SEEDED, client, lines, post, prompt, refusal, turn

from forerun import LLM, SamplingParams
from forerun.host.entry import GO_TEMPLATE_ONLY

OPEN = {"type": "object", "additionalProperties": True}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": OPEN}} for name in ("f", "g")]
ONLY_Q = {"logit_bias": {tiny.TOKENS.index("q"): 100}}
GAP = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def size(text):
    return len(tiny.build_tokenizer().encode(text, add_special_tokens=False).ids)


def test_a_chat_has_the_python_apis_text_whole_and_streamed(server):
    expected = server.llm.chat(HI, SamplingParams(seed=1, max_tokens=20, ignore_eos=True))
    options = SEEDED | {"ignore_eos": True}
    whole = client(server).chat("any:name", HI, options=options)
    *pieces, last = client(server).chat("any:name", HI, options=options, stream=True)
    assert whole.message.content == "".join(x.message.content for x in pieces) == expected.text
    assert not any(x.done for x in pieces)
    for end in (whole, last):
        assert (end.model, end.done, end.done_reason, end.message.role) == (
            "any:name",
            True,
            "length",
            "assistant",
        )
        assert (end.prompt_eval_count, end.eval_count) == (size(turn("user", "Hi") + ANSWER), 20)
        assert end.total_duration > end.load_duration + end.prompt_eval_duration + end.eval_duration


def test_it_streams_unasked_with_the_fields_that_ollama_sends(scripted):
    scripted.say("ab", "ab")
    counts = ["total_duration", "load_duration", "prompt_eval_count", "prompt_eval_duration"]
    counts += ["eval_count", "eval_duration"]
    first, _, last = lines(scripted, "chat", messages=HI)
    assert list(first) == ["model", "created_at", "message", "done"]
    assert list(last) == [*first, "done_reason", *counts]
    assert (last["message"], last["done_reason"]) == ({"role": "assistant", "content": ""}, "stop")
    assert datetime.strptime(first["created_at"], "%Y-%m-%dT%H:%M:%S.%f%z").utcoffset().total_seconds() == 0
    first, _, last = lines(scripted, "generate", prompt="Hi")
    assert list(first) == ["model", "created_at", "response", "done"]
    assert list(last) == [*first, "done_reason", "context", *counts]


def test_a_line_separator_in_the_text_does_not_end_a_line(scripted):
    scripted.say("a\u2028b\nc語")
    pieces = client(scripted).generate("tiny", "Hi", stream=True)
    assert "".join(x.response for x in pieces) == "a\u2028b\nc語"


def test_a_silence_is_broken_by_lines_that_the_client_can_read(serve):
    server = serve(heartbeat=0.01)
    with server.llm._engine.paused():
        pieces = client(server).chat("tiny", HI, options=SEEDED, stream=True)
        beats = [next(pieces), next(pieces)]
    assert [(x.message.content, x.done) for x in beats] == [("", False)] * 2
    assert list(pieces)[-1].done


def test_a_failure_in_mid_stream_is_a_last_line_that_the_client_raises(serve):
    server = serve(heartbeat=0.01)
    with server.llm._engine.paused() as core:
        pieces = client(server).generate("tiny", "Hi", stream=True)
        next(pieces)
        core.scheduler.next = None
    with pytest.raises(ollama.ResponseError, match="engine stopped"):
        list(pieces)


def test_calls_arrive_whole_with_objects_for_arguments(scripted):
    scripted.say(*["Sure.\n" + call("f", '{"a": [1, "é"]}') + "\n" + call("g", "{}")] * 2)
    whole = post(scripted, "chat", messages=HI, tools=TOOLS, options={"seed": 1}).json()
    streamed = lines(scripted, "chat", messages=HI, tools=TOOLS, options={"seed": 1})
    calls = whole["message"]["tool_calls"]
    assert [x["function"] for x in calls] == [
        {"index": 0, "name": "f", "arguments": {"a": [1, "é"]}},
        {"index": 1, "name": "g", "arguments": {}},
    ]
    assert calls[0]["id"] != calls[1]["id"]
    assert [x for line in streamed for x in line["message"].get("tool_calls", [])] == calls
    assert "".join(line["message"]["content"] for line in streamed) == whole["message"]["content"] == "Sure."
    assert whole["done_reason"] == streamed[-1]["done_reason"] == "stop"


def test_a_call_that_runs_out_of_tokens_arrives_as_text(scripted):
    said = "Sure.\n" + call("f", '{"a": "one two three"}')
    cut = said[: said.index(" three")]
    scripted.say(said, said)
    asked = {"tools": TOOLS, "options": {"num_predict": size(cut)}}
    whole = client(scripted).chat("tiny", HI, **asked)
    pieces = list(client(scripted).chat("tiny", HI, **asked, stream=True))
    assert whole.message.content == "".join(x.message.content for x in pieces) == cut
    assert not any(x.message.tool_calls for x in (whole, *pieces))
    assert whole.done_reason == "length"


def test_a_python_function_is_a_tool_and_its_result_goes_back(scripted):
    def add(a: int, b: int | str | None = None) -> int:
        """Adds."""

    scripted.say(call("add", '{"a": 1, "b": 2}'))
    asking = client(scripted).chat("tiny", HI, tools=[add]).message
    assert asking.tool_calls[0].function.arguments == {"a": 1, "b": 2}
    messages = [*HI, asking.model_dump(), {"role": "tool", "tool_name": "add", "content": "3"}]
    result = turn("user", "<tool_response>\n3\n</tool_response>")
    assert prompt(scripted, messages=messages).endswith(
        turn("assistant", call("add", '{"a": 1, "b": 2}')) + result + ANSWER
    )


def test_a_tool_may_have_the_empty_values_that_go_writes_for_what_is_unset(scripted):
    tool = {"type": "", "function": {"name": "f", "parameters": {"type": "", "properties": None}}}
    scripted.say(call("f", "{}"))
    [made] = post(scripted, "chat", messages=HI, tools=[tool]).json()["message"]["tool_calls"]
    assert made["function"] == {"index": 0, "name": "f", "arguments": {}}


@pytest.mark.parametrize(
    ("ids", "results", "order"),
    [
        ((None, None), ({}, {}), "xy"),  # Continue
        ((None, None), ({"tool_name": "g"}, {"tool_name": "f"}), "yx"),  # Ollama's own clients
        (("c1", "c2"), ({"tool_call_id": "c2"}, {"tool_call_id": "c1"}), "yx"),  # Open WebUI
        ((None, None), ({"tool_call_id": "c2", "tool_name": "g"}, {}), "yx"),
    ],
)
def test_a_result_is_put_with_its_call(scripted, ids, results, order):
    calls = [
        {"id": x, "function": {"name": name, "arguments": {}}} for x, name in zip(ids, "fg", strict=True)
    ]
    answers = [{"role": "tool", "content": text} | x for text, x in zip("xy", results, strict=True)]
    shown = prompt(scripted, messages=[*HI, {"role": "assistant", "tool_calls": calls}, *answers])
    assert "".join(part[0] for part in shown.split("<tool_response>\n")[1:]) == order


@pytest.mark.parametrize("think", [None, True, "high"])
def test_reasoning_has_a_field_of_its_own(thinker, think):
    thinker.say(*["<think>\nHmm.\n</think>\n\nYes."] * 2)
    message = client(thinker).chat("tiny", HI, think=think).message
    assert (message.thinking, message.content) == ("Hmm.", "Yes.")
    pieces = list(client(thinker).generate("tiny", "Hi", think=think, stream=True))
    assert "".join(x.thinking or "" for x in pieces) == "Hmm."
    assert "".join(x.response for x in pieces) == "Yes."


def test_think_reaches_the_template(thinker, serve, tiny_folder):
    assert prompt(thinker, messages=HI, think=False).endswith(ANSWER + "<think>\n\n</think>\n\n")
    assert prompt(thinker, "generate", prompt="Hi", think=False).endswith("</think>\n\n")
    assert "think should be" in refusal(thinker, "chat", messages=HI, think="very")
    template = "Effort: {{ reasoning_effort or 'medium' }}\n" + tiny.TEMPLATE
    server = serve(LLM(tiny_folder, threads=1, draft="off", chat_template=template))
    assert prompt(server, messages=HI, think="low").startswith("Effort: low")
    assert prompt(server, messages=HI, options={"reasoning_effort": "high"}).startswith("Effort: high")


def test_earlier_reasoning_goes_back_in_either_form(thinker):
    answer = {"role": "assistant", "content": "Yes."}
    own = prompt(thinker, messages=[*HI, answer | {"thinking": "Hmm."}, *HI])
    assert "<think>\nHmm.\n</think>" in own
    assert prompt(thinker, messages=[*HI, {"role": "thinking", "content": "Hmm."}, answer, *HI]) == own


def test_format_holds_the_answer_to_json_or_to_a_schema(server):
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
    schema["additionalProperties"] = False
    options = {"seed": 1, "num_predict": 200}
    assert (
        json.loads(client(server).chat("tiny", HI, format=schema, options=options).message.content)["a"] < 3
    )
    assert client(server).generate("tiny", "Hi", format="json", options=SEEDED).response.lstrip()[0] == "{"
    assert client(server).generate("tiny", "Hi", format="", options=SEEDED).response.lstrip()[0] != "{"
    assert refusal(server, "generate", prompt="Hi", format="yaml").startswith("format should be")


def test_log_probabilities_cover_the_text_and_leave_the_end_token_out(scripted):
    scripted.say("ab", "ab")
    whole = client(scripted).chat("tiny", HI, logprobs=True, top_logprobs=2).logprobs
    pieces = client(scripted).chat("tiny", HI, logprobs=True, top_logprobs=2, stream=True)
    assert [x for piece in pieces for x in piece.logprobs or []] == whole
    assert [(x.token, len(x.top_logprobs)) for x in whole] == [("a", 2), ("b", 2)]
    assert all(x.logprob <= x.top_logprobs[0].logprob < 0 for x in whole)


def test_generate_uses_the_template_unless_it_is_told_not_to(server):
    assert (
        prompt(server, "generate", prompt="Hi", system="Be.")
        == turn("system", "Be.") + turn("user", "Hi") + ANSWER
    )
    assert (
        prompt(server, "generate", prompt="Hi", system="", template="", suffix="")
        == turn("user", "Hi") + ANSWER
    )
    assert prompt(server, "generate", prompt="Hi", raw=True) == "Hi"
    assert prompt(server, "generate", prompt="Hi", template="{{ .Prompt }}") == "Hi"
    assert client(server).generate("tiny", "Hi", raw=True, options=SEEDED).context is None


def test_a_model_with_no_template_continues_the_prompt_unless_ollama_had_one(serve_many, tmp_path):
    folder = tiny.write_folder(tmp_path)
    for file in folder.glob("chat_template*"):
        file.unlink()
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": None}))
    server = serve_many({"tiny": folder, "go": {"source": folder, "notes": (f"go {GO_TEMPLATE_ONLY}",)}})
    assert prompt(server, "generate", prompt="Hi") == "Hi"
    assert "template" in refusal(server, "generate", prompt="Hi", model="go")
    assert "no chat template" in refusal(server, "generate", prompt="Hi", system="Be.")


def test_context_carries_an_exchange_over(scripted):
    scripted.say("Yes.")
    context = client(scripted).generate("tiny", "Hi").context
    first = turn("user", "Hi") + ANSWER + "Yes.<|im_end|>"
    assert prompt(scripted, "generate", prompt="So?", context=context) == first + turn("user", "So?") + ANSWER


def test_a_suffix_makes_a_gap_to_fill(serve, tmp_path):
    folder = tiny.write_folder(tmp_path, vocab_size=tiny.VOCAB_SIZE + len(GAP))
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(GAP)
    tokenizer.save(str(folder / "tokenizer.json"))
    server = serve(LLM(folder, threads=1, draft="off"))
    assert prompt(server, "generate", prompt="a = ", suffix="\nb") == "{}a = {}\nb{}".format(*GAP)
    assert prompt(server, "generate", prompt="", suffix="b", raw=True) == "{}{}b{}".format(*GAP)
    again = {"logit_bias": {tokenizer.token_to_id(GAP[0]): 100}}
    assert client(server).generate("tiny", "a", "b", options=again).eval_count == 1


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("chat", {"messages": [HI[0] | {"images": ["aGk="]}]}, "tiny reads no pictures"),
        ("chat", {"messages": HI, "images": ["aGk="]}, "images belong in the message"),
        ("generate", {"images": ["aGk="]}, "tiny reads no pictures"),
        ("generate", {"suffix": "b"}, "no fill-in-the-middle tokens"),
        ("generate", {"template": "[INST] {{ .Prompt }}"}, "template is not supported"),
        ("generate", {"raw": True, "system": "Be."}, "raw leaves no place for system"),
        ("generate", {"suffix": "b", "context": [5]}, "suffix leaves no place for context"),
        ("generate", {"context": [10**6]}, "context has the token id"),
        ("generate", {"model": ""}, "model"),
        ("generate", {"options": {"tfs_z": 2}}, "tfs_z is not supported"),
        ("generate", {"options": {"temperature": "hot"}}, "options.temperature should be"),
        ("generate", {"options": {"top_p": 2}}, "top_p"),
        ("generate", {"options": [1]}, "options should be"),
        ("generate", {"prompt": "", "keep_alive": "soon"}, "keep_alive must be"),
        ("chat", {"messages": [{"content": "Hi"}]}, "messages[0].role is required"),
    ],
)
def test_what_cannot_be_followed_is_refused_before_any_line(server, route, body, cause):
    assert cause in refusal(server, route, **{"prompt": "a", "stream": True} | body)


def test_a_picture_that_a_tool_returned_becomes_a_note(scripted):
    asking = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}
    shown = prompt(scripted, messages=[*HI, asking, {"role": "tool", "content": "x", "images": ["aGk="]}])
    assert "x\n[image left out" in shown


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {"top_k": 2}, {"top_p": 0.3}, {"min_p": 0.6}, {"typical_p": 0.2}, {"mirostat": 2}],
)
def test_a_sampling_option_is_followed(server, options):
    def text(**more):
        return client(server).generate("tiny", "Hi", raw=True, options=SEEDED | more).response

    options = options | ({"mirostat_tau": 2} if "mirostat" in options else {})
    expected = server.llm.generate("Hi", SamplingParams(seed=1, max_tokens=20, **options)).text
    assert text(**options) == expected != text()


def test_every_option_of_ollamas_client_is_known_and_another_is_logged(server, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("forerun"), "propagate", True)
    neutral = dict.fromkeys(ollama.Options.model_fields, 1) | {"stop": ["x"], "num_ctx": 500}
    client(server).chat("tiny", HI, options=neutral | {"temprature": 0})
    [warning] = {x.getMessage() for x in caplog.records if x.levelno >= logging.WARNING}
    assert "'temprature'" in warning


def test_penalties_see_the_last_64_tokens_as_ollamas_do(server):
    bias = {tiny.TOKENS.index("q"): 90, tiny.TOKENS.index("z"): 60}
    options = {"temperature": 0, "logit_bias": bias, "repeat_penalty": 2, "num_predict": 1}

    def first(text, **more):
        return client(server).generate("tiny", text, raw=True, options=options | more).response

    assert [first("q" + "x" * 63), first("q" + "x" * 64), first("q" + "x" * 64, repeat_last_n=-1)] == list(
        "zqz"
    )


def test_a_models_own_settings_yield_to_the_requests(serve_many, tiny_folder):
    stated = {"source": tiny_folder, "system": "Be.", "sampling": {"max_tokens": 3, "stop": ["qq"]}}
    server = serve_many({"tiny": stated})

    def text(**options):
        return client(server).chat("tiny", HI, options=ONLY_Q | options).message.content

    assert (text(), text(stop=[]), text(stop=["qqqqqq"], num_predict=5)) == ("", "qqq", "qqqqq")
    assert text(stop=[], num_predict=-1) == "q" * (
        1024 - size(turn("system", "Be.") + turn("user", "Hi") + ANSWER)
    )
    assert prompt(server, "generate", prompt="Hi").startswith(turn("system", "Be.") + "<|im_start|>user")
    assert prompt(server, "generate", prompt="Hi", system="Do.").startswith(
        turn("system", "Do.") + "<|im_start|>user"
    )


def test_open_webuis_chat(server):
    """It puts a limit and the system prompt beside the options, and leaves many of those null."""
    options = ONLY_Q | {"num_ctx": 2048, "num_batch": 512, "use_mlock": False, "mirostat": 0, "tfs_z": 1}
    body = {"messages": [{"role": "USER", "content": "Hi"}], "options": options | {"num_predict": None}}
    body |= {
        "num_predict": 2,
        "system": "Be.",
        "metadata": {"chat_id": "1"},
        "keep_alive": "5m",
        "tools": None,
    }
    assert post(server, "chat", **body).json()["message"]["content"] == "qq"
    assert prompt(server, **body) == turn("system", "Be.") + turn("user", "Hi") + ANSWER


def test_continues_completion(server):
    """It asks for a context and an answer that are larger than this model has, and reads every `response`."""
    options = ONLY_Q | {"temperature": 0.01, "num_predict": 4096, "stop": ["\n\n", "qqqq"], "num_ctx": 8192}
    found = lines(server, "generate", prompt="def f(", raw=True, options=options, keep_alive=1800)
    assert [(line["response"], line["done_reason"]) for line in found] == [("", "stop")]
