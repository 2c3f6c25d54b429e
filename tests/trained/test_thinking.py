"""A trained thinking model's reasoning and calls, through the Python API."""

import pytest

from forerun import LLM, SamplingParams

pytestmark = [pytest.mark.timeout(1800)]
GREEDY = SamplingParams(temperature=0, max_tokens=500)
QUESTION = [{"role": "user", "content": "What is 17 + 25? Answer in one sentence."}]


@pytest.fixture(scope="module")
def llm():
    with LLM("HuggingFaceTB/SmolLM3-3B") as llm:
        yield llm


def test_reasoning_is_apart_from_the_answer_whole_and_streamed(llm):
    asked = {"thinking": True}
    out, pieces = llm.chat(QUESTION, GREEDY, **asked), list(llm.stream(QUESTION, GREEDY, **asked))
    print(out.message)
    assert "17" in out.reasoning
    assert "42" in out.text
    assert "think>" not in out.reasoning + out.text
    assert out.message == {"role": "assistant", "content": out.text, "reasoning_content": out.reasoning}
    assert ("".join(x.reasoning for x in pieces), "".join(x.text for x in pieces)) == (
        out.reasoning,
        out.text,
    )


def test_a_budget_ends_the_reasoning(llm):
    """Cut off in the middle of a sentence, this model goes on with its sum in the answer."""
    out = llm.chat(QUESTION, SamplingParams(temperature=0, max_tokens=64), thinking=True, thinking_budget=48)
    assert 40 < len(llm.tokenize(out.reasoning)) <= 48
    assert out.text


def test_with_no_keyword_the_reasoning_stays_in_the_text_too(llm):
    out = llm.chat(QUESTION, SamplingParams(temperature=0, max_tokens=24))
    assert out.reasoning
    assert out.text.startswith("<think>")
    assert out.reasoning in out.text


def test_a_function_is_called_and_its_result_is_used(llm):
    def free_berth(metres: int) -> int:
        """Finds a free berth for a vessel of this length."""
        return 14

    messages = [{"role": "user", "content": "Find a free berth for a vessel of 24 metres."}]
    out = llm.chat(messages, GREEDY, tools=[free_berth], thinking=False)
    [call] = out.tool_calls
    assert (call.name, call.arguments, out.finish_reason) == ("free_berth", {"metres": 24}, "tool_calls")
    messages += [out.message, call.result({"free_berth": free_berth(**call.arguments)})]
    out = llm.chat(messages, GREEDY, tools=[free_berth], thinking=False)
    assert ("14" in out.text, out.reasoning, out.tool_calls) == (True, "", [])
