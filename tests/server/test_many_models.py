"""One server over several models: names, defaults, the budget, the start, and the log."""

import gc
import json
import logging
import os
import re
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import anthropic
import encoders
import openai
import pytest
import tiny
from server import mixed
from server.rig import host_of_many, read_metrics, wait_for

from forerun import LLM, SamplingParams, cli
from forerun.host import loader
from forerun.server.log import UnreadLogFilter

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
HI = [{"role": "user", "content": "hello"}]
SMALL = {"prompt": "hello", "max_tokens": 8, "seed": 1}
ENDLESS = {"prompt": "a", "max_tokens": -1, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("many")
    for name in "abc":
        (root / name).mkdir()
    return {x: tiny.write_folder(root / x, seed=ord(x), max_position_embeddings=1024) for x in "abc"}


@pytest.fixture(scope="module")
def alone(folders):
    """Each model's answer to SMALL, with no server."""
    params = SamplingParams(max_tokens=8, seed=1)
    texts = {
        x: LLM(path, threads=1, draft="off").generate("hello", params).text for x, path in folders.items()
    }
    assert len(set(texts.values())) == 3
    return texts


def room_for(count):
    """A tiny model's share is little more than what its drafters are allowed."""
    return loader.PROCESS_BYTES + int((count + 0.5) * loader._DRAFTER_BYTES)


def text(server, model, **more):
    reply = server.http.post(TEXT, json=SMALL | {"model": model} | more)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["text"]


def loaded(server):
    return [x.entry.name for x in server.host.loaded()]


@contextmanager
def slow_loads(monkeypatch):
    begun, allowed, real = threading.Event(), threading.Event(), loader.open_engine

    def open_engine(*arguments):
        begun.set()
        assert allowed.wait(120)
        return real(*arguments)

    monkeypatch.setattr(loader, "open_engine", open_engine)
    try:
        yield begun
    finally:
        allowed.set()


def test_each_name_gets_its_own_model_and_the_least_recent_makes_room(serve_many, folders, alone):
    server = serve_many(folders, memory=room_for(2))
    assert loaded(server) == []
    assert [text(server, x) for x in "abac"] == [alone[x] for x in "abac"]
    assert loaded(server) == ["c", "a"]
    found = read_metrics(server.http)
    assert (found["models_loaded"], found["generated_tokens_total"]) == (2, 32)


def test_a_models_context_does_not_depend_on_what_else_is_loaded(serve_many, folders, tmp_path):
    long = tiny.write_folder(tmp_path, max_position_embeddings=1 << 20)
    contexts = []
    for before in ("", "a"):
        server = serve_many(folders | {"long": long}, memory=room_for(3))
        for name in (*before, "long"):
            text(server, name)
        assert len(loaded(server)) == 1 + len(before)
        assert sum(x.size for x in server.host.loaded()) <= room_for(3) - loader.PROCESS_BYTES
        contexts.append(server.http.get("/props?model=long").json()["default_generation_settings"]["n_ctx"])
    assert 4096 < contexts[0] == contexts[1] < 1 << 20


def test_one_context_for_many_models_is_cut_to_what_each_reaches(serve_many, folders):
    server = serve_many(
        {"a": folders["a"], "b": {"source": folders["b"], "settings": {"context": 99}}}, context=5000
    )
    for name in "ab":
        text(server, name)
    assert [x["max_model_len"] for x in server.http.get("/v1/models").json()["data"]] == [1024, 99]


def test_an_unknown_name_or_a_path_is_a_404_in_the_protocols_shape(serve_many, folders):
    server = serve_many(folders)
    with pytest.raises(openai.NotFoundError, match="no model 'gpt-4'"):
        server.openai.chat.completions.create(model="gpt-4", messages=HI)
    with pytest.raises(openai.NotFoundError):
        server.openai.models.retrieve("gpt-4")
    http = anthropic.DefaultHttpxClient(trust_env=False)
    claude = anthropic.Anthropic(base_url=server.url, api_key="none", http_client=http)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        claude.messages.create(model="claude", messages=HI, max_tokens=1)
    for path in (TEXT, "/completion", "/tokenize"):
        assert server.http.post(path, json=SMALL | {"model": str(folders["a"])}).status_code == 404
    assert [x.id for x in claude.models.list()] == [x.id for x in server.openai.models.list()] == list("abc")
    assert server.openai.models.retrieve("b").task == "generate"
    assert loaded(server) == []


def test_a_request_without_a_model_gets_the_first_that_was_given_or_a_400(serve_many, folders, alone):
    server = serve_many(folders)
    reply = server.http.post("/tokenize", json={"content": "hi"})
    assert (reply.status_code, "?model=NAME" in reply.text) == (400, True)
    assert server.http.post("/tokenize", json={"content": "hi", "model": 5}).status_code == 400
    assert server.http.post(f"{TEXT}?model=c", json=SMALL).json()["choices"][0]["text"] == alone["c"]
    assert text(serve_many(folders, given="ba"), None) == alone["b"]


def test_an_unloaded_model_leaves_nothing_behind(serve_many, folders):
    server = serve_many(folders)
    text(server, "a", json_schema={"const": 1})
    [resident] = server.host.models._residents.values()
    parts = [weakref.ref(x) for x in (resident.opened.model, resident.opened.model.tokenizer)]
    del resident
    gc.disable()
    try:
        text(server, "a", keep_alive=0)
        wait_for(lambda: not any(part() for part in parts), 20)
    finally:
        gc.enable()
    assert server.http.post(TEXT, json=SMALL | {"model": "a", "keep_alive": "soon"}).status_code == 400


def test_a_model_that_can_never_fit_is_a_400_with_both_sizes(serve_many, folders):
    reply = serve_many(folders, memory="100MB").http.post(TEXT, json=SMALL | {"model": "a"})
    assert reply.status_code == 400
    assert re.search(r"a needs 2\d\d MB of memory .* the budget is 100 MB", reply.text)


def test_a_failed_load_names_no_path_and_can_be_tried_again(serve_many, tmp_path):
    weights = tiny.write_folder(tmp_path) / "model.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-100])
    server = serve_many({"mine": tmp_path})
    reply = server.http.post(TEXT, json=SMALL | {"model": "mine"})
    assert (reply.status_code, "model.safetensors" in reply.text) == (400, True)
    assert str(tmp_path) not in reply.text
    weights.write_bytes(whole)
    assert text(server, "mine")
    assert server.http.get("/health").status_code == 200


def test_a_request_waits_for_room_and_may_hang_up_meanwhile(serve_many, folders, alone):
    server = serve_many(folders, memory=room_for(1))
    lease = server.host.acquire("a")
    lease.granted.result(120)
    with server.send(TEXT, SMALL | {"model": "b"}):
        wait_for(lambda: server.host.models._waiting)
    wait_for(lambda: not server.host.models._waiting and not server.workload.load)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(text, server, "c")
        wait_for(lambda: server.host.models._waiting)
        assert loaded(server) == ["a"]
        server.host.models.release(lease)
        assert waiting.result() == alone["c"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_load_gets_heartbeats_and_holds_up_no_other_model(serve, folders, alone, monkeypatch, stream):
    server = serve(host=host_of_many(folders), heartbeat=0.01)
    text(server, "a")
    with slow_loads(monkeypatch) as begun:
        sent = [
            server.http.build_request("POST", TEXT, json=SMALL | {"model": "b", "stream": stream, "n": n})
            for n in (1, 1000)
        ]
        good, bad = (server.http.send(request, stream=True) for request in sent)
        assert begun.wait(120)
        assert text(server, "a") == alone["a"]
    assert ("event-stream" in good.headers["content-type"]) == stream
    reply = good.read().decode()
    parts = re.findall(r"^data: (\{.*)", reply, re.MULTILINE) if stream else [reply]
    assert "".join(json.loads(part)["choices"][0]["text"] for part in parts) == alone["b"]
    assert any('"error":{"message":"n is 1000' in piece for piece in bad.iter_text())


def test_health_is_503_until_the_given_model_has_loaded_and_requests_wait(serve, folders, alone, monkeypatch):
    with ThreadPoolExecutor(2) as pool:
        with slow_loads(monkeypatch):
            server = serve(host=host_of_many(folders, given="a"))
            early, listed = pool.submit(text, server, "any name"), pool.submit(server.http.get, "/v1/models")
            reply = server.http.get("/health")
            assert (reply.status_code, "loading" in reply.text) == (503, True)
            wait_for(lambda: len(server.host.models._waiting) == 3)
        assert early.result() == alone["a"]
        assert [(x["id"], x["max_model_len"]) for x in listed.result().json()["data"]] == [("a", 1024)]
    wait_for(lambda: server.http.get("/health").status_code == 200)
    text(server, "b", keep_alive=0)
    assert loaded(server) == ["a"]


@pytest.mark.parametrize("given", ["a", "ab"])
def test_a_start_that_fails_ends_with_one_line(folders, capsys, given):
    assert cli._dispatch(["serve", *(str(folders[x]) for x in given), "--port", "0", "--memory", "9kB"]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert re.match(r"forerun: .* needs .* of memory.* the budget is 9 kB", line)


def test_one_models_budget_counts_the_process_where_there_is_room_for_that(tmp_path, caplog):
    def context(memory):
        host = host_of_many({"long": long}, given=["long"], memory=memory, draft="off")
        host.start().result()
        return host.service().context

    def released(memory):
        return LLM(long, memory=memory, threads=1, draft="off").context

    long = tiny.write_folder(tmp_path, max_position_embeddings=1 << 20)
    assert released("19MB") < context(loader.PROCESS_BYTES + 20_000_000) <= released("20MB")
    assert "too small" not in caplog.text
    assert context("2MB") == released("2MB")
    assert "too small" in caplog.text


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": HI}),
        ("/v1/messages", {"messages": HI}),
        ("/v1/responses", {"input": "hello"}),
    ],
)
def test_an_entrys_system_prompt_and_sampling_lie_under_the_requests_own(serve_many, folders, path, body):
    def answer(model, **more):
        reply = server.http.post(path, json=body | {"model": model, "max_tokens": 20} | more).json()
        return re.findall(r'"(?:text|content)": "((?:[^"\\]|\\.)+)"', json.dumps(reply))

    def system(words):
        if path == CHAT:
            return {"messages": [{"role": "system", "content": words}, *HI]}
        return {"system" if "messages" in body else "instructions": words}

    sampling = {"seed": 5, "temperature": 1.5, "presence_penalty": -9}
    poet = {"source": folders["a"], "system": "Rhyme.", "sampling": sampling}
    server = serve_many({"plain": folders["a"], "poet": poet})
    assert answer("poet") == answer("plain", **sampling, **system("Rhyme.")) != answer("plain", **sampling)
    own = {"temperature": 0.5, "presence_penalty": 0, **system("Be dull.")}
    assert answer("poet", **own) == answer("plain", seed=5, **own)


def test_an_encoder_is_served_beside_a_chat_model_and_stops_for_a_hang_up(serve_many, folders, tmp_path):
    server = serve_many(folders | {"bert": encoders.write("bert", tmp_path)})
    usage = server.openai.embeddings.create(model="bert", input=encoders.TEXTS).usage
    assert read_metrics(server.http)["prompt_tokens_total"] == usage.prompt_tokens
    for path, model in (("/v1/embeddings", "a"), (TEXT, "bert")):
        assert server.http.post(path, json=SMALL | {"model": model, "input": "x"}).status_code == 400
    assert loaded(server) == ["bert", "a"]

    runner = server.host.service(server.host.acquire("bert")).encoder._queue._runner
    batches, allowed, real = [], threading.Event(), runner.run
    runner.run = lambda texts: (batches.append(texts), allowed.wait(120), real(texts))[-1]
    with server.send("/v1/embeddings", {"model": "bert", "input": ["the cat " * 100] * 100}):
        wait_for(lambda: batches)
        assert server.workload.load == 1
    wait_for(lambda: not server.workload.load)
    allowed.set()
    server.wait_idle()
    assert len(batches) == 1


def test_a_request_leaves_one_line_that_holds_nothing_of_its_own(serve, caplog):
    server = serve()
    with caplog.at_level(logging.INFO, "forerun.server"):
        server.http.post(f"{TEXT}?secret", json=SMALL | {"prompt": [5, 6, 7], "model": "secret\nPOST / 200"})
        server.http.post(TEXT, json={"prompt": "secret", "stop": 5})
        server.http.get("/health")
        server.http.get("/secret%0APOST / 200")
        server.http.get("/v1/models/secret")
        with server.llm._engine.paused():
            with server.http.stream("POST", TEXT, json=ENDLESS):
                pass
            wait_for(lambda: "499" in caplog.text)
    lines = [re.sub(r"=\d+\.\d{3}s", "=T", x) for x in caplog.messages if not x.startswith("serving")]
    assert lines == [
        "POST /v1/completions 200 model=tiny prompt=3 cached=0 generated=8 first_token=T time=T",
        "POST /v1/completions 400 time=T",
        "GET other 404 time=T",
        "GET /v1/models/{name} 200 model=tiny time=T",
        "POST /v1/completions 499 model=tiny prompt=1 time=T",
    ]


def test_a_log_that_nobody_reads_holds_up_nothing_and_says_what_it_lost():
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as unread, open(writer, "w") as stream:
        log = logging.Logger("unread")
        log.addHandler(logging.StreamHandler(stream))
        log.addFilter(UnreadLogFilter(writer))
        for _ in range(3000):
            log.warning("%s", "x" * 99)
        kept = unread.read(1 << 20).count(b"\n")
        log.warning("again")
        assert (
            unread.read(1000).decode() == f"({3000 - kept} lines were dropped while the log was full) again\n"
        )


@pytest.mark.skipif(sys.platform != "linux", reason="the peak of memory is read from /proc")
def test_a_mixed_load_over_models_that_do_not_fit_together(folders):
    flags = ["--threads", 1, "--memory", room_for(2)]
    found = mixed.run([*folders.values(), *flags], mixed.cases("abc", tokens=8, words=20), count=16)
    assert set(found["outcomes"]) - {"killed"} == {"same", "left"}, found
    assert set(found["statuses"]) <= {200, 499}
    assert found["unloads"] > 2
    assert (found["peak"] < room_for(2), found["exit"]) == (True, 0)
