"""The real command under a long mixed load, with a cache so small that pages are taken back all the time."""

import http.client
import json
import random
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest
from server.rig import HERMES, read_metrics, wait_for

ROUNDS, EACH = 4, 500
WORDS = ["a", "the", "hello", "café", "語", "user"]  # few, since the tokenizer remembers each up to a bound
SCHEMA = {"type": "object", "properties": {"path": {"enum": ["a", "b"]}}, "required": ["path"]}
TOOL = {"name": "read", "parameters": SCHEMA}
PROBE = {"prompt": "x" * 900, "seed": 1, "logprobs": 2}  # it needs nearly a whole context of pages


def request(rng):
    text = rng.choice(["", "Be brief. " * 12, "Be kind. " * 25]) + " ".join(
        rng.choices(WORDS, k=rng.randint(1, 15))
    )
    messages, most = [{"role": "user", "content": text}], rng.randint(1, 24)
    chat, legacy = {"messages": messages, "max_tokens": most}, {"prompt": text, "max_tokens": most}
    path, body = rng.choice(
        [
            ("/v1/chat/completions", chat | {"logprobs": True, "top_logprobs": 3}),
            ("/v1/chat/completions", chat | {"n": 3, "stop": "e"}),
            ("/v1/chat/completions", chat | {"tools": [{"function": TOOL}], "tool_choice": "required"}),
            ("/v1/chat/completions", chat | {"json_schema": SCHEMA}),
            ("/v1/completions", legacy | {"echo": True, "logprobs": 1}),
            ("/v1/completions", legacy | {"prompt": [text, "a"], "prediction": {"content": text}}),
            ("/v1/completions", legacy | {"regex": rng.choice(["[a-z]+", "(unclosed"])}),
            ("/v1/responses", {"input": text, "max_output_tokens": most}),
            ("/v1/messages", chat | {"model": "any"}),
            ("/v1/messages", chat | {"model": "any", "tools": [{"name": "read", "input_schema": SCHEMA}]}),
            ("/completion", {"prompt": text, "n_predict": most, "n_probs": 2}),
        ]
    )
    return path, body | {"seed": rng.randrange(1000), "stream": rng.random() < 0.6}


def play(port, number):
    rng = random.Random(number)
    path, body = request(rng)
    leaves = number % 3 == 0
    if leaves:
        body |= {name: 500 for name in ("max_tokens", "max_output_tokens", "n_predict") if name in body}
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request("POST", path, json.dumps(body))
        if leaves:
            if body["stream"]:
                connection.getresponse().read(rng.choice([0, 1, 600, 2000]))
            return "left"
        reply = connection.getresponse()
        data = reply.read()
    assert reply.status == (400 if body.get("regex") == "(unclosed" else 200), data
    assert reply.status == 400 or b'"error":{' not in data
    return reply.status


@pytest.fixture
def url(tiny_folder, kin_folder):
    # Not recycle, whose table grows to its bound of some 12 MB, and would hide a leak.
    flags = ["--port", "0", "--threads", "1", "--draft", "lookup", "--draft-rows", "3", "--memory", "5MB"]
    command = [
        sys.executable,
        "-m",
        "forerun",
        "serve",
        tiny_folder,
        "--draft",
        kin_folder,
        "--chat-template",
        HERMES,
        *flags,
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(
                found[1] for line in process.stderr if (found := re.search(r"serving .* at (\S+)", line))
            )
        finally:
            process.terminate()
        others = [line for line in process.stderr if not re.search(r"(GET|POST) /\S* \d{3} ", line)]
        assert (others, process.wait()) == ([], 0)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="/metrics reads memory and descriptors from /proc")
def test_2000_mixed_requests_with_a_third_cancelled_leave_nothing_behind(url):
    def settled():
        now = read_metrics(client)
        ended = sum(n for name, n in now.items() if re.match(r"responses_total /(?!metrics)", name))
        busy = now["queue_length"] or now["sequences_running"] or now["sequences_waiting"]
        return ended == 1 + outcomes.total() and not busy and now["process_open_fds"] <= descriptors

    outcomes, rounds = Counter(), []
    with httpx.Client(base_url=url, trust_env=False, timeout=120) as client, ThreadPoolExecutor(12) as pool:
        expected = client.post("/v1/completions", json=PROBE).json()["choices"]
        # Two pipes may stay for each of the three processes that try grammars.
        descriptors = read_metrics(client)["process_open_fds"] + 6
        for first in range(0, ROUNDS * EACH, EACH):
            outcomes.update(pool.map(play, [client.base_url.port] * EACH, range(first, first + EACH)))
            wait_for(settled)
            rounds.append(read_metrics(client))
        assert client.post("/v1/completions", json=PROBE).json()["choices"] == expected
    last, memory = rounds[-1], [x["process_resident_memory_bytes"] / 1e6 for x in rounds]
    assert outcomes["left"] == 667
    assert last["answers_total cancelled"] > 100
    assert not [name for name in last if re.fullmatch(r"responses_total \S+ 5..|answers_total error", name)]
    assert [x["cache_pages_used"] for x in rounds] == [0] * ROUNDS
    assert 0 < last["cache_pages_idle"] <= last["cache_pages_limit"] < 200
    assert memory[-1] - memory[1] < 3, memory  # megabytes, over the last 1,000 requests
