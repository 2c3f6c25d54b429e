"""What heavy input costs, in work and in memory."""

import asyncio
import gc
import json
import re
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from server.rig import host_of, wait_for

from forerun import LLM
from forerun.errors import UnavailableError
from forerun.sampling.sampler import TokenLogprob
from forerun.server import lazy_json
from forerun.server.exchange import Exchange
from forerun.server.log import RequestRecord
from forerun.server.protocols.openai.chat_writer import ChatWriter
from forerun.server.request import Delta, PackedLogprob
from forerun.server.routes import BY_PATH
from forerun.server.run import Run
from forerun.server.service import Service

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HUGE = "hello\n" * 500_000  # two tokens a line
HI = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("path", "body", "wording"),
    [
        (
            CHAT,
            {"messages": [{"role": "user", "content": HUGE}]},
            r"maximum context length is .* in (\d+) tok",
        ),
        (TEXT, {"prompt": [HUGE, HUGE]}, r"maximum context length is .* in (\d+) tokens"),
        ("/v1/responses", {"input": HUGE, "stream": True}, r"context_length_exceeded.*has (\d+) tokens"),
        (
            "/v1/messages",
            {"system": HUGE, "messages": HI, "max_tokens": 1},
            r'"prompt is too long: (\d+) tokens > \d+ maximum"',
        ),
        ("/completion", {"prompt": HUGE}, r"request \((\d+) tokens\) exceeds the available context"),
        ("/completion", {"prompt": [5, *["hello\n" * 50] * 10_000]}, r"request \((\d+) tokens\) exceeds"),
    ],
    ids=range(6),
)
def test_a_huge_prompt_is_refused_from_its_start_in_the_providers_words(
    server, tokenized, path, body, wording
):
    count = re.search(wording, server.http.post(path, json=body).text)[1]
    assert int(count) == pytest.approx(1_000_000, rel=0.1)
    assert sum(tokenized) < 40_000


@pytest.mark.parametrize("path", [TEXT, "/completion"])
def test_no_prompt_of_a_list_is_read_after_one_that_is_too_long(server, tokenized, path):
    assert "20000 tokens" in server.http.post(path, json={"prompt": [HUGE[:60_000]] * 50}).text
    assert tokenized == [60_000]


@pytest.mark.parametrize("size", [20_000, 250_000])
def test_sixteen_large_prompts_do_not_hold_up_a_small_one(serve, monkeypatch, size):
    server, release = serve(), threading.Event()
    real = server.service.tokenizer.encode

    def encode(text, limit):
        assert len(text) < size or release.wait(120)
        return real(text[:10])

    monkeypatch.setattr(server.service.tokenizer, "encode", encode)
    with ThreadPoolExecutor(16) as pool:
        try:
            body = {"prompt": "x" * size, "max_tokens": 1}
            large = [pool.submit(server.http.post, TEXT, json=body) for _ in range(16)]
            wait_for(lambda: server.workload.load == 16)
            assert server.http.post(TEXT, json=body | {"prompt": "x"}, timeout=30).status_code == 200
            assert not any(x.done() for x in large)
        finally:
            release.set()


def exchange(host, path, body, sent):
    """A request with no socket and no client, whose memory would be counted too."""
    messages = [{"type": "http.request", "body": json.dumps(body).encode()}]

    async def receive():
        return messages.pop() if messages else await asyncio.Future()

    async def send(message):
        sent(message.get("body", b""))

    asyncio.run(Exchange(host, BY_PATH[path], 600)({"type": "http", "headers": []}, receive, send))


@pytest.fixture(scope="module")
def host(tiny_folder):
    with LLM(tiny_folder, threads=1, draft="off") as llm:
        yield host_of(llm)


WITH_LOGPROBS = {
    CHAT: {"messages": HI, "logprobs": True, "top_logprobs": 100, "n": 4, "max_tokens": 10},
    "/v1/responses": {"input": "Hi", "top_logprobs": 100, "max_tokens": 50},
    "/completion": {"prompt": "Hi", "n_probs": 100, "n": 4, "max_tokens": 10},
    TEXT: {"prompt": "Hi", "logprobs": 100, "n": 4, "max_tokens": 30},
}


@pytest.mark.parametrize("path", WITH_LOGPROBS)
def test_a_reply_of_logprobs_takes_memory_near_its_size(host, monkeypatch, path):
    monkeypatch.setattr(lazy_json, "_BLOCK", 8000)
    body, blocks = WITH_LOGPROBS[path] | {"ignore_eos": True, "seed": 1}, []
    exchange(host, path, body, blocks.append)
    assert len(blocks) > 20
    assert json.loads(b"\n".join(blocks)) == json.loads(b"".join(blocks))  # a heartbeat may come between any
    tracemalloc.start()
    try:
        exchange(host, path, body, len)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * sum(map(len, blocks))


def test_a_stream_keeps_nothing_that_it_has_sent(host, monkeypatch):
    def kept():
        return sum(type(x) in (Delta, PackedLogprob, TokenLogprob) for x in gc.get_objects())

    counts = []
    monkeypatch.setattr(ChatWriter, "closing", lambda self, answers: counts.append(kept()) or b"")
    monkeypatch.setattr("forerun.server.run._BURST", 1)
    gc.collect()
    before = kept()
    exchange(host, CHAT, WITH_LOGPROBS[CHAT] | {"ignore_eos": True, "stream": True, "max_tokens": 30}, len)
    assert counts[0] - before <= 4 + 2  # each choice's latest token, and the last write


def test_a_passing_fault_is_a_503_wherever_it_arises(serve, monkeypatch):
    def fail(error):
        def raising(*arguments):
            raise error

        return raising

    server, body = serve(), {"prompt": "Hi", "max_tokens": 1}
    monkeypatch.setattr("forerun.engine.generation.Generation.commit", fail(UnavailableError("try again")))
    assert server.http.post(TEXT, json=body).status_code == 503
    monkeypatch.setattr(Service, "prepare", fail(OSError(24, "Too many open files")))
    reply = server.http.post(TEXT, json=body)
    assert (reply.status_code, "Too many open files" in reply.text) == (503, True)


def test_a_step_that_outlives_the_event_loop_logs_nothing(host, caplog):
    service = host.service()

    async def start_and_leave():
        job = BY_PATH[TEXT].receive(host, {"prompt": "Hi", "max_tokens": 1}).then(service).job
        Run(job, host.workload.metrics, RequestRecord(), stream=True).start()

    with service.engine.paused():
        asyncio.run(start_and_leave())
    wait_for(lambda: service.engine._driver._thread is None)
    assert caplog.records == []
