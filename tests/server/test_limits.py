import json
import socket
import subprocess
import sys
from contextlib import suppress

import pytest
from server.rig import wait_for

from forerun.server.limits import ServerLimits

HI = [{"role": "user", "content": "Hi"}]
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
# A small request on each protocol, and the keys of its errors: at the top, and inside "error".
PROTOCOLS = {
    CHAT: ({"messages": HI, "max_tokens": 1}, {"error"}, {"message", "type", "param", "code"}),
    "/v1/responses": (
        {"input": "Hi", "max_output_tokens": 1},
        {"error"},
        {"message", "type", "param", "code"},
    ),
    "/v1/messages": ({"model": "x", "messages": HI, "max_tokens": 1}, {"type", "error"}, {"message", "type"}),
    "/completion": ({"prompt": "Hi", "n_predict": 1}, {"error"}, {"message", "type", "code"}),
}


def refusal(reply, status):
    _, outer, inner = PROTOCOLS.get(reply.url.path, PROTOCOLS[CHAT])
    assert reply.status_code == status
    assert (reply.json().keys() - {"request_id"}, reply.json()["error"].keys()) == (outer, inner)
    return reply.json()["error"]["message"]


@pytest.mark.parametrize("path", PROTOCOLS)
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"a": ', "not valid JSON"),
        (b'{"a": "\xff"}', "UTF-8"),
        (b"[]", "JSON object"),
        (b'{"a": NaN}', "finite"),
        (b'{"a": 1e999}', "finite"),
        pytest.param(b'{"a": %b}' % (b"9" * 5000), "digits", id="digits"),
        pytest.param(b'{"a": %b}' % (b"[" * 65 + b"]" * 65), "nested", id="nested"),
        pytest.param(b"[" * 100_000, "nested", id="bottomless"),
    ],
)
def test_a_body_that_is_no_sound_json_gets_a_400_in_the_protocols_shape(server, path, data, cause):
    assert cause in refusal(server.http.post(path, content=data), 400)


@pytest.mark.parametrize(
    ("path", "fields", "limit"),
    [
        (TEXT, {"n": 129}, 128),
        (TEXT, {"prompt": ["a"] * 3, "n": 100}, 256),
        (TEXT, {"stop": ["a"] * 65}, 64),
        (TEXT, {"stop": "a" * 1025}, 1024),
        (TEXT, {"logprobs": 101}, 100),
        (TEXT, {"prompt": "x" * 1000, "echo": True, "logprobs": 100, "n": 30}, 2_000_000),
        (TEXT, {"json_schema": {"const": "a" * 256_000}}, 256_000),
        (TEXT, {"regex": "a" * 256_001}, 256_000),
        (TEXT, {"grammar": "a" * 256_001}, 256_000),
        (TEXT, {"prompt": [0] * 1_000_000}, 1_000_000),
        (CHAT, {"tools": [{"function": {"name": f"f{n}"}} for n in range(513)]}, 512),
    ],
)
def test_a_request_over_a_limit_is_told_the_limit(server, path, fields, limit):
    reply = server.http.post(path, json={"prompt": "a", "messages": HI} | fields)
    assert f"the limit is {limit};" in refusal(reply, 400)


@pytest.mark.parametrize("field", ["regex", "grammar", "json_schema"])
def test_a_choice_among_thousands_of_names_is_within_the_limits(server, field):
    names = [f"name{n * 7919:08}" for n in range(3000)]
    form = {
        "regex": "|".join(names),
        "grammar": "root ::= " + " | ".join(map(json.dumps, names)),
        "json_schema": {"type": "string", "pattern": f"^({'|'.join(names)})$"},
    }
    reply = server.http.post(TEXT, json={"prompt": "a", "max_tokens": 200, "seed": 1, field: form[field]})
    assert reply.status_code == 200, reply.text
    text = reply.json()["choices"][0]["text"]
    assert (json.loads(text) if field == "json_schema" else text) in names


def test_the_server_loads_the_grammar_compiler_only_when_it_is_needed():
    code = "import sys, forerun.server.app; sys.exit('llguidance' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_body_that_is_too_large_gets_a_413_whether_or_not_it_says_its_length(serve):
    server, data = serve(limits=ServerLimits(body=1000)), json.dumps({"a": "x" * 2000}).encode()
    for path in PROTOCOLS:
        for content in (data, iter([data[:900], data[900:]])):
            assert "1000 bytes" in refusal(server.http.post(path, content=content), 413)
    with server.send(TEXT, {}, length=10**12) as unsent:
        assert unsent.recv(12) == b"HTTP/1.1 413"


def test_a_client_that_sends_all_of_a_large_body_first_still_reads_the_413(server):
    assert "limit" in refusal(server.http.post(CHAT, content=bytes(20 << 20)), 413)


def test_a_compressed_body_and_a_wrong_method_are_named(server):
    assert "compressed" in refusal(server.http.post(CHAT, headers={"content-encoding": "gzip"}), 415)
    assert "GET" in refusal(reply := server.http.get("/v1/messages"), 405)
    assert reply.headers["allow"] == "POST"


def test_a_body_that_never_comes_gives_up_its_place(serve):
    server = serve(limits=ServerLimits(patience=0.05))
    server.uvicorn._drop_stalled = lambda: None  # or the headers would race the clock
    with server.send(TEXT, {}, length=100) as slow:
        assert slow.recv(12) == b"HTTP/1.1 408"
    assert server.workload.load == 0


def test_headers_that_never_end_lose_their_connection(serve):
    server = serve(limits=ServerLimits(patience=0.05))
    slow = socket.create_connection(("127.0.0.1", server.port), timeout=120)
    with slow, suppress(ConnectionError):  # a reset, if the server had not yet read them
        slow.sendall(b"POST /v1/comp")
        assert slow.recv(1) == b""


def test_a_grammar_that_gets_no_process_is_a_503_and_may_be_sent_again(serve, monkeypatch):
    def refuse(*arguments, **keywords):
        raise BlockingIOError("no more processes")

    server, body = serve(), {"prompt": "a", "regex": "b|never tried before", "max_tokens": 2}
    with monkeypatch.context() as patch:
        patch.setattr("forerun.sampling.grammar._HELPERS._idle", [])
        patch.setattr("forerun.sampling.process.subprocess.Popen", refuse)
        assert "try again" in refusal(server.http.post(TEXT, json=body), 503)
    assert server.http.post(TEXT, json=body).status_code == 200


def test_a_full_queue_gets_a_429_until_it_has_room(serve):
    server = serve(limits=ServerLimits(queue=3))
    with server.llm._engine.paused(), server.send(TEXT, {"prompt": "a", "n": 3}):
        wait_for(lambda: server.workload.load == 3)
        for path, (body, *_) in PROTOCOLS.items():
            assert "queue" in refusal(reply := server.http.post(path, json=body), 429)
            assert int(reply.headers["retry-after"]) > 0
        assert server.http.get("/health").status_code == 200
    server.wait_idle()
    for path, (body, *_) in PROTOCOLS.items():
        assert server.http.post(path, json=body).status_code == 200


def test_an_error_does_not_repeat_a_long_input(server):
    reply = server.http.post(CHAT, json={"messages": [{"role": "x" * 100_000, "content": "a"}]})
    assert len(refusal(reply, 400)) < 700
