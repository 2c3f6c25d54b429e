"""Each protocol while the engine is busy: heartbeats, and a client that leaves."""

import threading

import pytest
from server.rig import wait_for

from forerun.engine.step import EngineCore

HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/messages": {"messages": HI, "max_tokens": 900},
    "/v1/responses": {"input": HI, "max_output_tokens": 900},
    "/completion": {"prompt": "Hi", "n_predict": 900},
}


@pytest.fixture
def gate(monkeypatch):
    """No step runs until it is set."""
    opened, step = threading.Event(), EngineCore.step
    monkeypatch.setattr(EngineCore, "step", lambda engine: opened.wait() and step(engine))
    yield opened
    opened.set()


@pytest.mark.parametrize(
    ("path", "beat", "first", "last"),
    [
        ("/v1/messages", "event: ping", "event: message_start", "event: message_stop"),
        (
            "/v1/responses",
            "event: response.in_progress",
            "event: response.created",
            "event: response.incomplete",
        ),
        ("/completion", ": keep-alive", ": keep-alive", '"stop":true'),
    ],
)
def test_a_slow_prompt_gets_heartbeats_in_the_protocols_own_form(serve, gate, path, beat, first, last):
    server, lines = serve(heartbeat=0.01), []
    body = {name: 2 if value == 900 else value for name, value in BODIES[path].items()}
    with server.http.stream("POST", path, json=body | {"stream": True, "ignore_eos": True}) as reply:
        for line in filter(None, reply.iter_lines()):
            lines.append(line)
            if lines.count(beat) == 3:
                gate.set()
    assert lines[0] == first
    assert first == beat or lines.count(first) == 1
    assert last in "".join(lines[-2:])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_a_client_that_hangs_up_stops_the_work(serve, gate, monkeypatch, path, stream):
    server, steps, step = serve(), [], EngineCore.step
    monkeypatch.setattr(EngineCore, "step", lambda engine: steps.append(1) or step(engine))
    with server.send(path, BODIES[path] | {"stream": stream, "ignore_eos": True}):
        wait_for(lambda: steps)
    wait_for(lambda: not server.workload.load)
    gate.set()
    server.wait_idle()
    assert len(steps) <= 2
