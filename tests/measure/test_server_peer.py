import json
import socket
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from forerun import ForerunError
from forerun.measure import speed
from forerun.measure.arm import TrialRequest
from forerun.measure.drafting import bench
from forerun.measure.peers import PeerSetup, place_of, start_peer
from forerun.measure.peers.server import loopback_address
from forerun.measure.settings import DraftingSettings, SpeedSettings
from forerun.options import Options

SETUP = PeerSetup("model.gguf", threads=1, context=100)


class Completion(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, request))
        self.send_response(self.server.status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        timings = {"prompt_n": len(request["prompt"]), "predicted_n": request["n_predict"]}
        timings |= {"predicted_ms": 500, "draft_n": 8, "draft_n_accepted": 4}
        events = [{"content": "a", "stop": False}] * request["n_predict"]
        events.append({"stop": True, "timings": timings} | self.server.last_event)
        self.wfile.write("".join(f"data: {json.dumps(event)}\n\n" for event in events).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Completion) as server:
        server.requests, server.status, server.last_event = [], 200, {}
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def dead_url():
    """A port that is held, and not listened on."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def test_a_server_gets_token_ids_with_its_cache_off_and_no_proxy_between(
    model, server, dead_url, monkeypatch
):
    monkeypatch.setenv("http_proxy", dead_url)
    monkeypatch.setenv("no_proxy", "")
    settings = SpeedSettings(
        only=["decode,prefill,rows"], rounds=1, decode_tokens=5, prefill_tokens=70, peer=[server.url + "/v1/"]
    )
    report = speed.run(model, Options(), settings, lambda text: None)
    asked = [(path, len(x["prompt"]), x["n_predict"], x["cache_prompt"]) for path, x in server.requests[1:]]
    assert asked == [("/completion", 32, 6, False)] * 2 + [("/completion", 70, 1, False)] * 2
    assert report.decode.times_peer is not None
    assert report.rows[0].peer_seconds is None


def test_a_redirect_is_not_followed(server):
    server.status = 307
    with pytest.raises(ForerunError, match="answered 307"):
        start_peer(place_of(server.url), SETUP)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("last_event", "cause"),
    [
        ({"timings": {"prompt_n": 0, "predicted_n": 1}}, "do not compare"),
        ({"error": {"message": "no slot"}}, "no slot"),
        ({"stop": False}, "did not finish"),
    ],
)
def test_an_answer_that_did_other_work_is_refused(server, last_event, cause):
    server.last_event = last_event
    with pytest.raises(ForerunError, match=cause):
        start_peer(place_of(server.url), SETUP)


def test_a_server_that_is_not_running_is_named(dead_url):
    with pytest.raises(ForerunError, match="is it running"):
        start_peer(place_of(dead_url), SETUP)


@pytest.mark.parametrize(
    "url",
    [
        "http://peer.invalid",
        "http://192.0.2.1:8080",
        "http://localhost.invalid",
        "http://127.0.0.1@peer.invalid",
        "https://127.0.0.1",
        "http://127.0.0.1:port",
        "http://[::1",
    ],
)
def test_any_other_address_is_refused_without_a_socket(url, monkeypatch):
    monkeypatch.delattr(socket, "socket")
    monkeypatch.delattr(socket, "getaddrinfo")
    with pytest.raises(ForerunError, match="on this machine"):
        loopback_address(url)


@pytest.mark.parametrize(("url", "host"), [("http://localhost:81", "127.0.0.1"), ("http://[::1]:81/", "::1")])
def test_a_loopback_name_needs_no_resolver(url, host):
    assert loopback_address(url)[1:] == (host, 81, "")


def test_a_server_answers_the_prompts_by_its_own_clock_and_reports_its_guesses(model, prompts, server):
    timings = {"prompt_n": 1, "predicted_n": 1}
    server.last_event = {"timings": timings}
    with (
        closing(start_peer(place_of(server.url), SETUP)) as peer,
        pytest.raises(ForerunError, match="no timings"),
    ):
        peer.answer(TrialRequest(tokens=[1], max_tokens=2, temperature=0, seed=0), 0)

    server.last_event = {}
    settings = DraftingSettings(peer=[server.url], prompts=prompts, max_tokens=9, temperature=0.5)
    report = bench.run(model, Options(), settings, lambda text: None)
    asked = [request for _, request in server.requests[-3:]]
    assert [len(x["prompt"]) for x in asked] == [prompt.tokens for prompt in report.prompts]
    assert all(x["cache_prompt"] and x["temperature"] == 0.5 and "ignore_eos" not in x for x in asked)
    assert all(x["logit_bias"] == [] for x in asked)
    *_, own, peer = report.summaries
    assert (peer.tokens_per_second.value, peer.acceptance.value, peer.tokens_a_step.value) == (16, 0.5, 2)
    assert set(own.speedups) == {"off", "peer 1"}


def test_at_depth_a_server_is_rolled_back_and_must_compute_just_the_end(server):
    peer = start_peer(place_of(server.url), SETUP)
    peer.decode([7] * 90, 2, 89)
    with pytest.raises(ForerunError, match=r"reports \(90, 1\) prompt and new tokens, not \(20, 1\)"):
        peer.prefill([7] * 90, 70)
    asked = [(len(x["prompt"]), x["cache_prompt"]) for _, x in server.requests[1:]]
    assert asked == [(90, True), (70, True), (90, True)]
