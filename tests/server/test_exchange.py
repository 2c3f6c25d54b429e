"""Requests beside each other, clients that leave or stall, and an engine that fails."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import numpy as np
import openai
import pytest
import tiny
from engine.rig import core_of
from server.rig import read_metrics, wait_for

from forerun import LLM
from forerun.server.limits import ServerLimits

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
SMALL = {"prompt": "hello", "max_tokens": 8, "seed": 1}
ENDLESS = {"prompt": "a", "max_tokens": -1, "ignore_eos": True}


@contextmanager
def stepwise(server):
    """The engine takes only the steps that the test allows, and then waits at the start of the next."""
    engine, allowed, waiting = core_of(server.llm), threading.Semaphore(0), threading.Semaphore(0)
    real = engine.step

    def step():
        waiting.release()
        allowed.acquire()
        real()

    def take(count):
        for _ in range(count):
            assert waiting.acquire(timeout=120)
            allowed.release()
        assert waiting.acquire(timeout=120)
        waiting.release()

    engine.step = step
    try:
        yield take
    finally:
        del engine.step
        allowed.release()


def small(server):
    return server.http.post(TEXT, json=SMALL).json()["choices"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_seeded_request_gives_the_same_bytes_alone_and_among_16_others(serve, stream):
    def ask(server, seed):
        messages = [{"role": "user", "content": "hello there " * (1 + seed)}]
        request = {"messages": messages, "seed": seed, "max_tokens": 60, "stream": stream, "ignore_eos": True}
        reply = server.http.post(CHAT, json=request | {"logprobs": True, "top_logprobs": 3})
        # All but the reply's own id, its time, and how much the cache had.
        return re.sub(rb'"chatcmpl-\w+"|"(created|cached_tokens)":\d+', b"", reply.content)

    alone, busy = ask(serve(), 7), serve()
    with ThreadPoolExecutor(17) as pool:
        with busy.llm._engine.paused():
            replies = pool.map(ask, [busy] * 17, range(17))
            wait_for(lambda: busy.llm._engine.status().waiting == 17)
        assert list(replies)[7] == alone
    assert alone.count(b'"top_logprobs"') == 60


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_in_prefill_stops_the_work_and_its_retry_goes_on_from_there(serve, stream):
    server, request = serve(), {"prompt": [3 + n % 250 for n in range(900)], "max_tokens": 1}
    with stepwise(server) as take:
        with server.send(TEXT, request | {"stream": stream}):
            take(2)
        wait_for(lambda: server.workload.load == 0)
    server.wait_idle()
    assert (
        server.http.post(TEXT, json=request).json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 256
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_in_decoding_stops_the_work(serve, stream):
    server = serve()
    with stepwise(server) as take:
        with server.send(TEXT, ENDLESS | {"stream": stream, "n": 2}):
            take(5)
        wait_for(lambda: server.workload.load == 0)
        lengths = {x: len(x.tokens) for x in core_of(server.llm).scheduler.running}
    server.wait_idle()
    assert [len(x.tokens) - length for x, length in lengths.items()] == [0, 0]
    assert (
        read_metrics(server.http)["answers_total cancelled"],
        read_metrics(server.http)["cache_pages_used"],
    ) == (2, 0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_prefill_gets_headers_and_heartbeats_that_leave_the_reply_sound(serve, stream):
    server = serve(heartbeat=0.01)
    expected = small(server)[0]["text"]
    request = server.http.build_request("POST", TEXT, json=SMALL | {"stream": stream})
    with server.llm._engine.paused():
        data = server.http.send(request, stream=True).iter_text()
        beats = next(data) + next(data)
    assert set(beats.splitlines()) <= {"", ": keep-alive"}
    text = beats + "".join(data)
    parts = re.findall(r"^data: (\{.*)", text, re.MULTILINE) if stream else [text]
    assert "".join(json.loads(part)["choices"][0]["text"] for part in parts) == expected


def test_a_failure_after_a_heartbeat_still_tells_its_cause(serve):
    server = serve(heartbeat=0.01)
    request = server.http.build_request("POST", TEXT, json=SMALL)
    with stepwise(server) as take:
        reply = server.http.send(request, stream=True)
        take(0)
        core_of(server.llm).scheduler.next = None
    data = []
    with pytest.raises(httpx.RemoteProtocolError):  # so that no client takes it for an answer
        data.extend(reply.iter_bytes())
    assert "engine stopped" in json.loads(b"".join(data))["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_stalled_reader_harms_no_other_and_is_dropped(serve, stream):
    server = serve()
    expected = small(server)

    def unsent():
        return any(x.transport.get_write_buffer_size() for x in list(server.uvicorn.server_state.connections))

    flood = {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "top_logprobs": 100}
    with server.send(CHAT, flood | {"ignore_eos": True, "max_tokens": 200, "stream": stream}):
        wait_for(unsent)
        assert small(server) == expected
        server.workload.limits = ServerLimits(patience=0.1)
        wait_for(lambda: not unsent())
        server.wait_idle()
    server.workload.limits = ServerLimits()  # or the next request would race the clock
    assert small(server) == expected


@pytest.mark.parametrize(
    "bad",
    [
        {"regex": "(a"},
        {"regex": "(" * 1900 + "a" + ")" * 1900},
        {"grammar": "root ::= missing"},
        {"grammar": "root ::= root"},
        {"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}},
        {"json_schema": {"$ref": "#/nowhere"}, "strict_schema": True},
        {"json_schema": {"$ref": "#"}, "strict_schema": True},
        {"regex": "a", "logit_bias": {str(tiny.TOKENS.index("a")): False}},
        {"prompt": "word " * 200_000},
    ],
)
def test_a_bad_grammar_or_a_megabyte_of_text_fails_alone(server, bad):
    request = SMALL | {"max_tokens": 40}
    expected = server.http.post(TEXT, json=request).json()["choices"]
    with ThreadPoolExecutor(1) as pool:
        refused = pool.submit(server.http.post, TEXT, json=SMALL | bad)
        assert server.http.post(TEXT, json=request).json()["choices"] == expected
    assert refused.result().status_code == 400
    assert server.http.get("/health").json() == {"status": "ok"}


def test_the_engine_gets_no_more_of_a_prediction_than_an_answer_could_use(serve):
    server = serve()
    with stepwise(server) as take, server.send(TEXT, ENDLESS | {"prediction": {"content": "x" * 10**6}}):
        take(1)
        [sequence] = core_of(server.llm).scheduler.running
        assert 1024 <= len(sequence.context.prediction) < 10_000


def test_bulky_requests_hold_up_only_each_other(serve, monkeypatch):
    server, reading, release = serve(), threading.Event(), threading.Event()
    real = server.service.tokenizer.encode

    def encode(text, limit):
        if len(text) > 1000:
            reading.set()
            release.wait(120)
        return real(text[:100])

    monkeypatch.setattr(server.service.tokenizer, "encode", encode)
    with ThreadPoolExecutor(10) as pool:
        bulky = [pool.submit(server.http.post, TEXT, json=SMALL | {"prompt": "x" * 10**6}) for _ in range(10)]
        wait_for(lambda: reading.is_set() and server.workload.load == 10)
        assert small(server)
        assert not any(x.done() for x in bulky)
        release.set()


def test_logits_that_are_not_finite_fail_that_request_alone(serve, tmp_path):
    def edit(tensors):
        tensors["model.embed_tokens.weight"][200] = np.nan

    folder = tiny.write_folder(tmp_path, edit=edit, tie_word_embeddings=False)
    server = serve(LLM(folder, threads=1, draft="off", weights="bf16"))
    with pytest.raises(openai.APIError, match="finite"):
        list(server.openai.completions.create(model="x", prompt=[200], stream=True))
    assert server.http.post(TEXT, json={"prompt": [5], "max_tokens": 1}).status_code == 200


def test_a_dead_engine_fails_its_requests_and_its_health(serve):
    server = serve()
    with stepwise(server) as take:
        stream = server.openai.completions.create(
            model="x", prompt="a", stream=True, extra_body={"ignore_eos": True}
        )
        take(2)
        core_of(server.llm).scheduler.next = None
    with pytest.raises(openai.APIError, match="engine stopped"):
        list(stream)
    for reply in (server.http.get("/health"), server.http.post(TEXT, json=SMALL)):
        assert reply.status_code == 503
        assert "engine stopped" in reply.json()["error"]["message"]
    assert read_metrics(server.http)["answers_total error"] == 1


def test_a_fault_of_ours_is_a_500_and_one_line_in_the_log(serve, monkeypatch):
    def encode(text, limit):
        raise KeyError(text)

    server, lines = serve(), []
    monkeypatch.setattr(server.service.tokenizer, "encode", encode)
    monkeypatch.setattr("forerun.server.errors._log.error", lambda form, *values: lines.append(form % values))
    reply = server.http.post(TEXT, json={"prompt": "private\n\x1b[2J"})
    assert (reply.status_code, reply.json()["error"]["type"]) == (500, "server_error")
    assert "private" not in reply.text
    assert [line.isprintable() for line in lines] == [True]


def test_metrics_count_what_the_replies_report(serve):
    server = serve()
    request = {"prompt": "ab " * 40, "max_tokens": 50, "temperature": 0, "ignore_eos": True, "timings": True}
    timings = [server.http.post(TEXT, json=request).json()["timings"] for _ in range(2)]
    server.http.post(TEXT, json={})
    server.http.get("/a-users-text")
    server.wait_idle()
    found = read_metrics(server.http)

    def total(*names):
        return sum(x[name] for x in timings for name in names)

    expected = {
        "time_to_first_token_seconds_count": 2,
        "time_between_tokens_seconds_count": 98,
        "generated_tokens_total": 100,
        "prompt_tokens_total": total("prompt_n", "cache_n"),
        "cached_prompt_tokens_total": total("cache_n"),
        "drafted_tokens_total lookup": total("draft_n"),
        "accepted_tokens_total lookup": total("draft_n_accepted"),
        "answers_total length": 2,
        "responses_total /v1/completions 200": 2,
        "responses_total /v1/completions 400": 1,
        "responses_total other 404": 1,
    }
    assert {name: found[name] for name in expected} == expected
    assert all(expected.values())
    assert found["cache_pages_used"] == found["queue_length"] == 0 < found["cache_pages_idle"]


def test_metrics_show_the_queue_and_the_cache_under_load(serve):
    server = serve()
    server.llm._engine.limit_running(2)
    with stepwise(server) as take, server.send(TEXT, ENDLESS | {"n": 5}):
        take(4)
        found = read_metrics(server.http)
    assert (found["queue_length"], found["sequences_running"], found["sequences_waiting"]) == (5, 2, 3)
    assert found["cache_usage_ratio"] == found["cache_pages_used"] / found["cache_pages_limit"] > 0
