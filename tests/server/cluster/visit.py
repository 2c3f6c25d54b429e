"""Starts the cluster and uses it as its clients do. test_two_replicas.py runs this in namespaces."""

import json
import os
import socket
import sys
import time
from pathlib import Path

import httpx
import pytest
import ray
from prometheus_client.parser import text_string_to_metric_families
from ray.serve.scripts import cli

URL, CHAT, REPLICA = "http://127.0.0.1:8080", "/v1/chat/completions", "x-forerun-replica"
SYSTEM = "Be brief, and be kind. " * 8
SEEDED = {"seed": 7, "temperature": 1, "ignore_eos": True}
http = httpx.Client(base_url=URL, headers={"x-api-key": "key"}, timeout=200, trust_env=False, verify=False)


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.2)


def metric(name):
    """By replica."""
    families = text_string_to_metric_families(http.get("/metrics").text)
    return {x.labels["replica"]: x.value for y in families for x in y.samples if x.name == f"forerun_{name}"}


def user(text):
    return {"role": "user", "content": text}


def chat(question, **fields):
    return {"messages": [{"role": "system", "content": SYSTEM}, user(question)], "max_tokens": 2} | fields


def post(path, body):
    reply = http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply


def endless(question):
    body = chat(question, max_tokens=-1, stream=True, return_token_ids=True, **SEEDED)
    return http.send(http.build_request("POST", CHAT, json=body), stream=True)


def token_ids(lines, count):
    ids = []
    while len(ids) < count:
        if (line := next(lines)).startswith("data: "):
            ids += json.loads(line[6:])["choices"][0].get("token_ids") or []
    return ids[:count]


def routes_and_guards_are_the_servers():
    assert http.get("/v1/models").json()["data"][0]["id"] == "tiny"
    assert post("/tokenize", {"content": "Hi"}).json()["tokens"]
    assert post(CHAT, chat("Hi", stream=True)).text.endswith("data: [DONE]\n\n")
    assert (
        post(CHAT, chat("Hi", regex="yes", max_tokens=9)).json()["choices"][0]["message"]["content"] == "yes"
    )
    stranger = {"x-api-key": "wrong"}
    assert http.get("/health", headers=stranger).json() == {"status": "ok"}
    assert "<html" in http.get("/", headers=stranger).text
    assert http.get("/metrics", headers=stranger).status_code == 401
    refused = http.post("/v1/messages", json=chat("Hi"), headers=stranger)
    assert (refused.status_code, refused.json()["error"]["type"]) == (401, "authentication_error")
    assert http.post(CHAT, json=chat("Hi"), headers={"host": "other.example"}).status_code == 403
    assert http.post(CHAT, json=chat("Hi"), headers={"origin": "http://other.example"}).status_code == 403
    assert http.post(CHAT, content=b"{").json()["error"]["code"] == "invalid_json"
    assert http.get("/nowhere").status_code == 404
    large = http.post("/v1/messages", content=b" " * (9 << 20))
    assert (large.status_code, large.json()["type"]) == (413, "error")


def conversations_spread_and_find_their_prefixes():
    """Returns a question that lives on each replica."""
    questions = {post(CHAT, chat(f"Why {n}?")).headers[REPLICA]: f"Why {n}?" for n in range(24)}
    assert len(questions) == 2
    for n in range(3):
        opening = [user(f"{n} is a number. " * 20)]
        later = [*opening, {"role": "assistant", "content": "Yes."}, user("And?")]
        story = f"Once there were {n}. " * 20
        for path, field, turns in [
            (CHAT, "messages", (opening, later)),
            ("/v1/messages", "messages", (opening, later)),
            ("/v1/responses", "input", (opening[0]["content"], later)),
            ("/completion", "prompt", (story, story + "Then")),
            ("/v1/completions", "prompt", (story, story + "So")),
        ]:
            limit = {"max_tokens": 1, "max_output_tokens": 1, "n_predict": 1}
            first, second = (post(path, {field: turn, "model": "tiny"} | limit) for turn in turns)
            assert first.headers[REPLICA] == second.headers[REPLICA], path
            if path == CHAT:
                cached = second.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
                assert cached >= first.json()["usage"]["prompt_tokens"] - 1 > 64
    return questions


def a_full_replica_is_passed_over_and_hanging_up_frees_it():
    streams = [endless("Go on.") for _ in range(3)]
    first, second, third = (x.headers[REPLICA] for x in streams)
    assert first == second != third
    body = json.dumps(chat("Go on.", max_tokens=-1, **SEEDED))
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nx-api-key: key\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", 8080)) as unstreamed:
        unstreamed.sendall((head + body).encode())
        wait_for(lambda: list(metric("sequences_running").values()) == [2, 2])
    for stream in streams:
        stream.close()
    wait_for(lambda: list(metric("sequences_running").values()) == [0, 0])


def a_death_costs_only_the_replies_that_it_had_begun(questions):
    (victim, doomed), (survivor, spared) = questions.items()
    cut = endless(doomed)
    lines = cut.iter_lines()
    begun = token_ids(lines, 20)
    other = endless(spared)
    assert (cut.headers[REPLICA], other.headers[REPLICA]) == (victim, survivor)
    actor = ray.get_actor(f"SERVE_REPLICA::forerun#Replica#{victim}", namespace="serve")
    ray.kill(actor)
    with pytest.raises(httpx.RemoteProtocolError):
        list(lines)
    retried = post(CHAT, chat(doomed, max_tokens=20, return_token_ids=True, **SEEDED))
    assert retried.headers[REPLICA] != victim
    assert retried.json()["choices"][0]["token_ids"] == begun
    made = metric("generated_tokens_total")[survivor]
    token_ids(other.iter_lines(), int(made))  # more than it can have had when the other died
    other.close()
    again = post(CHAT, chat(spared))
    assert again.headers[REPLICA] == survivor
    assert again.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 64


def is_up():
    try:
        return http.get("/health").status_code == 200 and len(metric("queue_length")) == 2
    except httpx.ConnectError:
        return False


config, scratch = sys.argv[1:]
assert len(Path("/proc/net/route").read_text().splitlines()) <= 1, "there is a route beyond loopback"
ray.init(
    "local",
    num_cpus=2,
    include_dashboard=False,
    object_store_memory=80 << 20,
    namespace="serve",
    _temp_dir=scratch,
)
cli(["run", config, "--non-blocking"], standalone_mode=False)
wait_for(is_up)
routes_and_guards_are_the_servers()
homes = conversations_spread_and_find_their_prefixes()
a_full_replica_is_passed_over_and_hanging_up_frees_it()
a_death_costs_only_the_replies_that_it_had_begun(homes)
print("all is well", flush=True)
os._exit(0)  # the namespace ends, and every process of Ray's with it
