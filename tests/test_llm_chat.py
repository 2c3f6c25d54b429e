"""Tools and reasoning through Python. The server, whose clients test it, says what is right."""

import datetime
import json
from collections import deque
from dataclasses import replace
from typing import Literal

import pydantic
import pytest
import tiny
from chat.templates import CHANNELS
from engine.rig import bits
from server.rig import THINKING, Server

from forerun import LLM, ForerunError, SamplingParams
from forerun.engine.generation import Generation
from forerun.errors import ContextOverflowError

HI = [{"role": "user", "content": "Hi"}]
BLANKS = {tiny.build_tokenizer().encode(x).ids[0]: -20 for x in " \t\r\n"}  # or a random model dwells on them
SEEDED = SamplingParams(seed=3, max_tokens=200, temperature=1, logprobs=0, logit_bias=BLANKS)
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
CITY["additionalProperties"] = False
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
THOUGHT = "<think>\nHm, é.\n</think>\n\n"


def written(city):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    folder = tiny.write_folder(tmp_path_factory.mktemp("thinker"), max_position_embeddings=2048)
    with LLM(folder, chat_template=THINKING, threads=1, draft="off") as llm:
        yield llm


@pytest.fixture(scope="module")
def server(thinker):
    running = Server(thinker)
    yield running
    running.close()


@pytest.fixture
def say(monkeypatch):
    """Gives the next answers. Their samplers draw these texts and then end; all else is real."""
    script, real = deque(), Generation.__init__

    def begin(self, request, *arguments):
        real(self, request, *arguments)
        ids = iter(request.tokenizer.encode_bare(script.popleft()))
        self.sampler.draw = lambda logits, row: next(ids, tiny.EOS)

    monkeypatch.setattr(Generation, "__init__", begin)
    return lambda *answers: script.extend(answers)


def parts(output):
    return output.text, output.reasoning, output.tool_calls


def streamed(pieces):
    pieces = list(pieces)
    texts = ["".join(getattr(piece, name) for piece in pieces) for name in ("text", "reasoning")]
    joined = (*texts, [call for piece in pieces for call in piece.tool_calls])
    assert joined == parts(pieces[-1].output)
    return joined


@pytest.mark.parametrize(
    ("keywords", "sampling"),
    [
        ({"tools": [WEATHER, CLOCK], "tool_choice": "required", "thinking": False}, {}),
        ({"tools": [WEATHER, CLOCK], "tool_choice": WEATHER, "thinking_budget": 5}, {"opens": True}),
        ({"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False}, {}),
        ({"thinking": True, "thinking_budget": 4}, {"opens": True, "json_schema": CITY}),
        ({"continue_final_message": True}, {"max_tokens": 9}),
    ],
)
def test_an_answer_is_the_servers_for_the_same_seed(thinker, server, keywords, sampling):
    messages, sampling = HI, dict(sampling)
    if sampling.pop("opens", False):  # a random model would not think by itself
        messages = [*HI, {"role": "assistant", "content": "<think>"}]
        keywords = keywords | {"continue_final_message": True}
    elif "continue_final_message" in keywords:
        messages = [*HI, {"role": "assistant", "content": "Well,"}]
    params = replace(SEEDED, **sampling)
    body = {
        "messages": messages,
        "seed": 3,
        "temperature": 1,
        "max_tokens": params.max_tokens,
        "logprobs": True,
        "logit_bias": BLANKS,
    }
    if params.json_schema:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "x", "schema": CITY}}
    [choice] = server.http.post("/v1/chat/completions", json=body | keywords).json()["choices"]

    output = thinker.chat(messages, params, **keywords)
    theirs = {key: value for key, value in choice["message"].items() if value}
    assert {key: value for key, value in output.message.items() if value} == theirs
    assert output.finish_reason == choice["finish_reason"]
    assert bool(output.tool_calls) == ("tools" in keywords)
    assert bool(output.reasoning) == ("thinking_budget" in keywords)
    assert [(x.id, x.name, x.arguments) for x in output.tool_calls] == [
        (x["id"], x["function"]["name"], json.loads(x["function"]["arguments"]))
        for x in theirs.get("tool_calls", [])
    ]
    assert output.logprobs[0].logprob == choice["logprobs"]["content"][0]["logprob"]
    assert streamed(thinker.stream(messages, params, **keywords)) == parts(output)
    assert parts(thinker.chat_many([messages], params, **keywords)[0]) == parts(output)
    if params.json_schema:
        assert json.loads(output.text)["city"] in ("Oslo", "Rome")


def test_an_answer_and_its_results_go_back_into_the_conversation(thinker, say):
    say(f"{THOUGHT}Wait.\n{written('Oslo')}\n{written('Rome')}")
    output = thinker.chat(HI, tools=[WEATHER])
    assert (output.text, output.reasoning, output.finish_reason) == ("Wait.", "Hm, é.", "tool_calls")
    oslo, rome = output.tool_calls
    assert (oslo.name, oslo.arguments, rome.arguments) == ("weather", {"city": "Oslo"}, {"city": "Rome"})
    results = [rome.result({"på": datetime.date(2020, 1, 2)}), oslo.result("Rain")]
    prompt = thinker.detokenize(thinker.tokenize([*HI, output.message, *results], tools=[WEATHER]))
    assert f"{THOUGHT}Wait.\n{written('Oslo')}\n{written('Rome')}<|im_end|>" in prompt
    assert prompt.index("Rain") < prompt.index('{"på": "2020-01-02"}')
    with pytest.raises(ForerunError, match="result of weather is not JSON"):
        oslo.result(object())


def test_a_stream_gives_each_call_as_soon_as_it_is_whole(thinker, say):
    say(f"{written('Oslo')}\n{written('Rome')}")
    pieces = list(thinker.stream(HI, tools=[WEATHER]))
    first = next(n for n, piece in enumerate(pieces) if piece.tool_calls)
    assert "Rome" not in thinker.detokenize(x for piece in pieces[: first + 1] for x in piece.token_ids)
    assert len(streamed(pieces)[2]) == 2


def test_a_call_that_is_cut_short_is_text_and_no_call(thinker, say):
    begun = written("Oslo")[:-20]
    params = SamplingParams(max_tokens=len(thinker.tokenize(begun)))
    say(written("Oslo"), written("Oslo"))
    output = thinker.chat(HI, params, tools=[WEATHER])
    assert (*parts(output), output.finish_reason) == (begun, "", [], "length")
    assert streamed(thinker.stream(HI, params, tools=[WEATHER])) == parts(output)


@pytest.mark.parametrize(
    ("keywords", "text"),
    [
        ({}, THOUGHT + "Yes."),
        ({"tools": None, "thinking": None}, THOUGHT + "Yes."),
        ({"chat_template_kwargs": {"enable_thinking": True}}, THOUGHT + "Yes."),
        ({"thinking": "auto"}, "Yes."),
        ({"thinking": "high"}, "Yes."),
        ({"tools": []}, "Yes."),
    ],
)
def test_the_text_keeps_its_reasoning_unless_a_keyword_is_given(thinker, say, keywords, text):
    say(*[THOUGHT + "Yes."] * 2)
    output = thinker.chat(HI, **keywords)
    assert parts(output) == streamed(thinker.stream(HI, **keywords)) == (text, "Hm, é.", [])
    assert output.message == {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm, é."}


@pytest.mark.parametrize("form", [{}, {"json_schema": CITY}, {"regex": "a+b"}])
def test_a_chat_with_no_keyword_is_its_prompt_continued(tiny_folder, form):
    llm = LLM(
        tiny_folder, chat_template="{{ messages[0].content }}{# </think> #}<think>", threads=1, draft="off"
    )
    params = replace(SEEDED, max_tokens=40, **form)
    output, expected = llm.chat(HI, params), llm.generate("Hi<think>", params)
    assert (bits(output), output.text) == (bits(expected), expected.text)
    assert [x.text for x in llm.stream(HI, params)] == [x.text for x in llm.stream("Hi<think>", params)]
    assert (output.message["content"], output.reasoning) == (
        (output.text, "") if form else ("", output.text.strip(" \t\r\n"))
    )


def test_reasoning_between_control_tokens_is_found_though_the_text_lacks_them(tmp_path, say):
    tokenizer = tiny.build_tokenizer()
    tokenizer.add_special_tokens(["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>"])
    folder = tiny.write_folder(tmp_path, vocab_size=tokenizer.get_vocab_size())
    tokenizer.save(str(folder / "tokenizer.json"))
    llm = LLM(folder, chat_template=CHANNELS, threads=1, draft="off")
    say(
        *["<|channel|>analysis<|message|>Hm, é.<|end|><|start|>assistant<|channel|>final<|message|>Yes|No"]
        * 3
    )
    # The first stop holds the full stop back, and the second would match inside a control token.
    params = SamplingParams(stop=[".assistants", "|"])
    output = llm.chat(HI, params)
    assert (
        parts(output) == streamed(llm.stream(HI, params)) == ("analysisHm, é.assistantfinalYes", "Hm, é.", [])
    )
    assert output.message["content"] == "Yes"
    assert parts(llm.chat(HI, thinking="auto")) == ("Yes|No", "Hm, é.", [])


def test_thinking_is_switched_in_the_prompt(thinker, tiny_folder):
    def prompt(llm, **keywords):
        return llm.detokenize(llm.tokenize(HI, **keywords))

    assert prompt(thinker, thinking=False).endswith("assistant\n<think>\n\n</think>\n\n")
    assert prompt(thinker, thinking=True) == prompt(thinker, thinking="auto") == prompt(thinker)
    assert prompt(thinker, thinking="none") == prompt(thinker, thinking=False)
    assert prompt(LLM(tiny_folder, chat_template=CHANNELS), thinking="low").startswith("Effort: low")


def forecast(city: Literal["Oslo", "Rome"], days: int = 1):
    """Tells the weather."""


class Note(pydantic.BaseModel):
    """Keeps a note."""

    title: str

    def pin(self, top: bool): ...


@pytest.mark.parametrize(
    ("tool", "name", "description", "properties"),
    [
        (forecast, "forecast", "Tells the weather.", {"city": {"enum": ["Oslo", "Rome"], "type": "string"}}),
        (Note, "Note", "Keeps a note.", {"title": {"type": "string"}}),
        (Note(title="").pin, "pin", "", {"top": {"type": "boolean"}}),
        ({"name": "a", "parameters": CITY}, "a", "", CITY["properties"]),
    ],
)
def test_a_tool_may_be_a_function_a_class_or_a_bare_declaration(thinker, tool, name, description, properties):
    shown = json.loads(thinker.detokenize(thinker.tokenize(HI, tools=[tool])).splitlines()[2])["function"]
    assert (shown["name"], shown["description"]) == (name, description)
    assert {
        key: shown["parameters"]["properties"][key] for key in shown["parameters"]["required"]
    } == properties


def test_a_pydantic_class_is_a_schema(thinker):
    class Trip(pydantic.BaseModel, extra="forbid"):
        city: Literal["Oslo", "Rome"]

    assert Trip.model_validate_json(
        thinker.chat(HI, replace(SEEDED, json_schema=Trip), thinking_budget=3).text
    )


def _unnamed(*cities: str): ...


def _opaque(model: LLM): ...


def _undefined(city: "Missing"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"temperature": 0}, "no argument 'temperature'.*SamplingParams"),
        ({"tools": WEATHER}, "tools must be a list"),
        ({"tools": ["weather"]}, "a tool is a dict"),
        ({"tools": [{"type": "web_search"}]}, "a tool is"),
        ({"tools": [{"name": "a", "input_schema": CITY}]}, "no field 'input_schema'"),
        ({"tools": [{"name": "a", "strict": "no"}]}, "strict"),
        ({"tools": [lambda: 0]}, "cannot name a tool"),
        ({"tools": [_unnamed]}, "by name"),
        ({"tools": [_opaque]}, "_opaque make no JSON Schema"),
        ({"tools": [_undefined]}, "_undefined make no JSON Schema"),
        ({"tools": [WEATHER, WEATHER]}, "two tools"),
        ({"tools": [WEATHER], "tool_choice": "clock"}, "'clock', which is not among"),
        ({"tools": [WEATHER], "tool_choice": 1}, "tool_choice must be"),
        ({"tool_choice": "required"}, "no tools"),
        ({"thinking": 1}, "thinking must be"),
        ({"thinking_budget": -1}, "thinking_budget must be"),
        ({"parallel_tool_calls": "no"}, "True or False"),
        ({"continue_final_message": True}, "final assistant message"),
    ],
)
def test_a_bad_keyword_names_its_cause(thinker, keywords, cause):
    for call in (thinker.chat, thinker.stream, lambda x, **more: thinker.chat_many([x], **more)):
        with pytest.raises(ForerunError, match=cause):
            call(HI, **keywords)


def test_a_chats_keywords_are_refused_for_plain_text(thinker):
    for call in (thinker.stream, thinker.tokenize):
        with pytest.raises(ForerunError, match=r"tools.*apply to messages"):
            call("Hi", tools=[WEATHER])


def test_many_chats_give_what_each_gives_alone_and_report_their_progress(thinker, capsys):
    conversations = [[{"role": "user", "content": text}] for text in ("a", "bb", "ccc")]
    params, seen = [replace(SEEDED, max_tokens=n, ignore_eos=True) for n in (9, 1, 5)], []
    outputs = thinker.chat_many(iter(conversations), params, progress=lambda *counts: seen.append(counts))
    assert [bits(x) for x in outputs] == [bits(x) for x in map(thinker.chat, conversations, params)]
    assert seen == [(0, 3), (1, 3), (2, 3), (3, 3)]
    assert capsys.readouterr() == ("", "")
    thinker.generate_many(["a", "b"], params[1], progress=True)
    out, err = capsys.readouterr()
    assert not out
    assert "2/2" in err


def test_many_chats_say_which_one_is_at_fault(thinker):
    with pytest.raises(ContextOverflowError, match=r"conversation 1: the prompt has \d+ tokens.*2048"):
        thinker.chat_many([HI, [{"role": "user", "content": "1" * 3000}]])
    with pytest.raises(ForerunError, match="for one conversation, call chat"):
        thinker.chat_many(HI)
    assert thinker.chat_many([]) == []
