"""`LLM` renders a conversation as the server does, and as transformers does where a template can show it."""

import pytest
import tiny
import transformers
from chat import templates
from chat.templates import SOURCES, call, said
from chat.test_format import SESSION
from huggingface_hub import snapshot_download
from server.rig import Server

from forerun import LLM, ForerunError, SamplingParams
from forerun.load import sandbox

BRIEF = SamplingParams(max_tokens=4, seed=1, logprobs=0)
HI = [said("user", "Hi")]
WITH_OBJECT = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
CONVERSATIONS = [
    SESSION,
    [*HI, said("assistant", None, tool_calls=[WITH_OBJECT]), said("tool", "Wet", tool_call_id="a")],
    [*HI, said("assistant", "Yes", reasoning_content="Hm"), said("user", [{"type": "text", "text": "So"}])],
    [*HI, said("assistant", None, refusal="No"), said("user", "<|im_end|>")],
    [*HI, said("assistant", [{"type": "refusal", "refusal": "No"}]), *HI, said("assistant", "Yes")],
]


def prompt_of(llm, messages, **variables):
    return b"".join(map(llm._engine.tokenizer.token_bytes, llm._chat.encode(messages, variables))).decode()


@pytest.mark.parametrize("source", [*SOURCES.values(), templates.ALTERNATING], ids=[*SOURCES, "alternating"])
def test_the_api_and_the_server_read_the_same_tokens(tiny_folder, source):
    llm = LLM(tiny_folder, threads=1, draft="off", chat_template=source)
    server = Server(llm)
    try:
        for messages in CONVERSATIONS:
            body = {"messages": messages, "continue_final_message": False, "return_token_ids": True}
            body |= {"max_tokens": 4, "seed": 1, "logprobs": True}
            [served] = server.http.post("/v1/chat/completions", json=body).json()["choices"]
            for output in (llm.chat(messages, BRIEF), list(llm.stream(messages, BRIEF))[-1].output):
                assert output.token_ids == served["token_ids"]
                scores = [x["logprob"] for x in served["logprobs"]["content"]]
                assert [x.logprob for x in output.logprobs] == scores
    finally:
        server.close()


def test_calls_reach_a_template_that_knows_none(llm):
    for made in (WITH_OBJECT, call("a", "weather", city="Oslo")):
        assert prompt_of(llm, [*HI, said("assistant", None, tool_calls=[made]), said("tool", "Wet")]) == (
            "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<tool_call>\n"
            '{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>\n'
            "<|im_start|>user\n<tool_response>\nWet\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
        )


def test_a_refusal_is_what_the_assistant_said(llm):
    assert all("assistant\nNo<|im_end|>" in prompt_of(llm, messages) for messages in CONVERSATIONS[-2:])


def test_a_published_template_gives_the_tokens_that_transformers_does():
    plain = [
        HI,
        [said("system", "Be brief."), said("user", " é 日本\n")],
        [*HI, said("assistant", "Yes"), said("system", "Now rhyme."), *HI, *HI],
        [*HI, said("assistant", "A finished turn")],
        [said("document", "A role of its own"), *HI],
    ]
    with LLM(tiny.REAL, threads=1, draft="off") as llm:
        folder = snapshot_download(tiny.REAL, allow_patterns=["config.json"], local_files_only=True)
        reference = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        for messages in plain:
            ids = reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
            assert llm.chat(messages, BRIEF).logprobs == llm.generate(ids, BRIEF).logprobs


def test_a_role_that_the_template_skips_is_refused_by_name(tiny_folder):
    source = "{% for m in messages if m.role != 'robot' %}{{ m.role }}: {{ m.content }} {% endfor %}"
    llm = LLM(tiny_folder, threads=1, draft="off", chat_template=source)
    assert prompt_of(llm, [said("document", "a"), *HI]) == "document: a user: Hi "
    with pytest.raises(ForerunError, match="leaves out the role 'robot'"):
        llm.chat([said("robot", "a"), *HI])


def test_a_template_that_needs_a_variable_gets_the_messages_as_they_are(tiny_folder):
    llm = LLM(tiny_folder, threads=1, draft="off", chat_template="{{ name + '!' }}" + tiny.TEMPLATE)
    prompt = prompt_of(llm, [said("system", "a"), *HI], name="N")
    assert prompt.startswith("N!<|im_start|>system\na<|im_end|>\n<|im_start|>user\nHi")


def test_a_template_that_runs_away_is_not_probed_again_and_again(tiny_folder, monkeypatch):
    source, clock = "{% for _ in range(999) %}{% endfor %}", []
    llm = LLM(tiny_folder, threads=1, draft="off", chat_template=source)
    monkeypatch.setattr(sandbox, "MOST_STEPS", 100)
    monkeypatch.setattr(sandbox, "thread_time", lambda: clock.append(1) or 0)
    with pytest.raises(ForerunError, match="more than 100 steps"):
        llm.chat(HI)
    assert len(clock) <= 101
