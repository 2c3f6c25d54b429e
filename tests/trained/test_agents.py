"""Trained models finish a task of several tool calls through the official clients, with nothing forced."""

import json

import anthropic
import pytest
from server.rig import Server

from forerun import LLM

pytestmark = [pytest.mark.timeout(1800)]
MODELS = ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"]
TURNS = 4  # the most replies to one request of the user's
TOOLS = {
    "find_free_berth": ("Finds a free berth for a vessel of this length.", {"metres": "integer"}),
    "book_berth": ("Books a berth for a vessel.", {"vessel": "string", "berth": "integer"}),
    "order_fuel": ("Orders fuel for a vessel.", {"vessel": "string", "litres": "integer"}),
}
TASK = [
    "Find a free berth for a vessel of 24 metres.",
    "Book that berth for the vessel Edith.",
    "Order 300 litres of fuel for Edith.",
]


def schema(arguments):
    properties = {name: {"type": kind} for name, kind in arguments.items()}
    return {"type": "object", "properties": properties, "required": list(arguments)}


class Harbour:
    """Only its first tool can tell the model which berth to book."""

    def __init__(self):
        self.calls = []

    def call(self, name, arguments):
        self.calls.append((name, arguments))
        return json.dumps({"free_berth": 14} if name == "find_free_berth" else {"status": "done"})


def openai_reply(server, messages, harbour):
    """Adds the model's reply and its calls' results to the messages. True if it made a call."""
    functions = [{"name": x, "description": y, "parameters": schema(z)} for x, (y, z) in TOOLS.items()]
    tools = [{"type": "function", "function": x} for x in functions]
    [choice] = server.openai.chat.completions.create(
        model="tiny", messages=messages, tools=tools, temperature=0, max_tokens=200
    ).choices
    messages.append(choice.message.model_dump(exclude_none=True))
    for call in choice.message.tool_calls or ():
        result = harbour.call(call.function.name, json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    assert choice.finish_reason == ("tool_calls" if choice.message.tool_calls else "stop")
    return bool(choice.message.tool_calls)


def anthropic_reply(server, messages, harbour):
    """The same, and streamed."""
    tools = [{"name": x, "description": y, "input_schema": schema(z)} for x, (y, z) in TOOLS.items()]
    http = anthropic.DefaultHttpxClient(trust_env=False)
    asked = {"model": "tiny", "messages": messages, "tools": tools, "max_tokens": 200}
    with (
        anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, http_client=http) as client,
        client.messages.stream(**asked, extra_body={"temperature": 0}) as stream,
    ):
        reply = stream.get_final_message()
    messages.append({"role": "assistant", "content": reply.content})
    results = [
        {"type": "tool_result", "tool_use_id": x.id, "content": harbour.call(x.name, x.input)}
        for x in reply.content
        if x.type == "tool_use"
    ]
    messages += [{"role": "user", "content": results}] if results else []
    assert reply.stop_reason == ("tool_use" if results else "end_turn")
    return bool(results)


@pytest.fixture(scope="module", params=MODELS)
def server(request):
    with LLM(request.param, chat_template_kwargs={"enable_thinking": False}) as llm:
        server = Server(llm)
        yield server
        server.close()


@pytest.mark.parametrize("reply", [openai_reply, anthropic_reply], ids=["openai", "anthropic"])
def test_a_task_of_three_calls_is_finished(server, reply):
    messages, harbour = [], Harbour()
    for request in TASK:
        messages.append({"role": "user", "content": request})
        assert not all(reply(server, messages, harbour) for _ in range(TURNS)), "it never stopped calling"
    print(*messages, sep="\n")
    assert harbour.calls == [
        ("find_free_berth", {"metres": 24}),
        ("book_berth", {"vessel": "Edith", "berth": 14}),
        ("order_fuel", {"vessel": "Edith", "litres": 300}),
    ]
