import json
import re
import resource
import select
import signal
import socket
from contextlib import ExitStack
from dataclasses import fields

import httpx
import pytest

from forerun import ForerunError, cli
from forerun.chat import Conversation
from forerun.cli.llama_flags import translate
from forerun.options import Options
from forerun.server import listen

ENDLESS = {"prompt": "hi", "max_tokens": -1, "ignore_eos": True, "stream": True}


@pytest.fixture
def launch(start, model):
    def call(*arguments, **settings):
        process, notes = start("serve", "--port", 0, "-t", 1, "-m", model, *arguments, **settings), ""
        while not (found := re.search(r"serving \S+ at (\S+)", notes)):
            line = process.stderr.readline().decode()
            assert line, notes
            notes += line
        return process, httpx.Client(base_url=found[1], trust_env=False, timeout=120), notes

    return call


@pytest.fixture
def built(monkeypatch, model):
    """The server that a command line makes, not yet run."""

    def call(*arguments):
        servers = []
        monkeypatch.setattr(listen.Server, "run", lambda self, sockets: servers.append(self))
        assert cli._dispatch(["serve", model, "--port", "0", "--draft", "off", *arguments]) == 0
        return servers[0]._service

    return call


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("-m a.gguf -md b.gguf -c 512", "a.gguf --draft=b.gguf --context=512"),
        ("--model=a.gguf -np 4 -t 2 -a x", "a.gguf --parallel=4 --threads=2 --alias=x"),
        ("a.gguf -c 0 -t -1 -np -1", "a.gguf"),
        ("-ctk q8_0 -ctv q4_0", "--kv=q8-q4"),
        ("-ctk q8_0 -ctv q8_0", "--kv=q8"),
        ("--cache-type-v q4_0", "--kv=f16-q4"),
        ("-fa a.gguf --jinja -ngl 99", "a.gguf"),
        ("-fa on a.gguf -fa", "a.gguf"),
        ("--api-key -fa -- -m", "--api-key=-fa -- -m"),
    ],
)
def test_llama_servers_flags_become_ours(theirs, ours):
    assert translate(theirs.split(), {"--api-key"})[0] == ours.split()


@pytest.mark.parametrize(
    ("line", "cause"), [("-ctk q5_1", "f16, q8_0, q4_0"), ("-m", "-m needs"), ("-ctk f16 --kv q8", "--kv")]
)
def test_a_wrong_llama_server_flag_is_named(line, cause):
    with pytest.raises(ForerunError, match=cause):
        translate(line.split(), {"--kv"})


def test_help_lists_every_option_and_imports_no_server(forerun):
    done = forerun("serve", "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    flags = {"--" + item.name.replace("_", "-") for item in fields(Options) if "spec" in item.metadata}
    assert flags <= set(done.stdout.split())
    assert max(map(len, done.stdout.splitlines())) <= 100
    assert not {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()} & {"fastapi", "numpy"}


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--api-key", ""),
        ("--api-key", "a,"),
        ("--allowed-host", "http://box"),
        ("--allowed-host", "*.test"),
        ("--cors-origin", "page.test"),
        ("--port", "70000"),
    ],
)
def test_a_mistake_is_one_line_and_is_found_before_the_model_loads(capsys, flag, value):
    assert cli._dispatch(["serve", "none.gguf", flag, value])
    [line] = capsys.readouterr().err.splitlines()
    assert flag in line


def test_a_port_in_use_is_found_before_the_model_loads(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert cli._dispatch(["serve", "none.gguf", "--port", str(taken.getsockname()[1])]) == 1
    assert "is in use" in capsys.readouterr().err


def test_flags_reach_the_service(built):
    service = built("-np", "3", "-c", "100", "--queue", "5", "--no-prefilter")
    assert (service.name, service.engine.status().slots, service.limits.queue) == ("tiny.gguf", 3, 5)
    assert (service.context, service.engine.options.switches.prefilter) == (100, False)


def test_a_server_that_others_can_use_without_a_key_warns(built, capsys, monkeypatch):
    def warns(*arguments):
        built(*arguments)
        return "warning" in capsys.readouterr().err

    assert not warns()
    assert warns("--cors-origin", "*")
    monkeypatch.setattr(listen, "is_loopback", lambda listener: False)
    assert warns()
    assert not warns("--api-key", "k")
    monkeypatch.setenv("FORERUN_API_KEY", "k")
    assert not warns()


def test_a_llama_server_command_serves_and_sigterm_lets_an_answer_end(launch):
    process, http, notes = launch(
        "-c", 2000, "--alias", "mine", "--api-key", "a,b", "--jinja", "--drain", 500
    )
    assert "--jinja changes nothing" in notes
    assert http.base_url.host == "127.0.0.1"
    assert http.get("/v1/models").status_code == 401
    http.headers["authorization"] = "Bearer b"
    assert http.get("/v1/models").json()["data"][0]["id"] == "mine"
    with http.stream("POST", "/v1/completions", json=ENDLESS | {"speculate": False}) as reply:
        process.send_signal(signal.SIGTERM)
        *_, last, done = filter(None, reply.iter_lines())
    assert (json.loads(last[6:])["choices"][0]["finish_reason"], done) == ("length", "data: [DONE]")
    assert process.wait() == 0
    assert process.stdout.read() == b""


@pytest.mark.parametrize("hurried", [False, True])
def test_the_drains_end_or_a_second_signal_fails_the_answers_with_a_cause(launch, hurried):
    process, http, _ = launch("--drain", 500 if hurried else 0)
    with http.stream("POST", "/v1/completions", json=ENDLESS) as reply:
        process.send_signal(signal.SIGTERM)
        assert b"finishing the answers" in process.stderr.readline()
        if hurried:
            process.send_signal(signal.SIGINT)
        *_, last, _ = filter(None, reply.iter_lines())
    assert "shutting down" in json.loads(last[6:])["error"]["message"]
    assert process.wait() == 0
    assert process.stderr.read() == b""


def test_idle_connections_give_way_when_descriptors_run_short(launch):
    def limited():
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))

    process, http, _ = launch("--draft", "off", preexec_fn=limited)
    with ExitStack() as stack:
        address = http.base_url.host, http.base_url.port
        idle = [stack.enter_context(socket.create_connection(address, timeout=120)) for _ in range(110)]
        assert http.get("/health").status_code == 200
        reply = http.post("/v1/completions", json={"prompt": "a", "json_schema": {"const": 7}})
        assert reply.json()["choices"][0]["text"].strip() == "7"
        closed = select.select(idle, [], [], 0)[0]
        assert {connection.recv(12) for connection in closed} == {b"HTTP/1.1 503"}
        assert len(closed) < len(idle)
    process.terminate()
    assert (process.wait(), process.stderr.read()) == (0, b"")


def test_a_chat_template_may_come_from_a_file_or_by_name(built, tmp_path):
    def prompt(*flags):
        return built(*flags).format.render(Conversation(messages=[{"role": "user", "content": "Hi"}]))

    source = "{{ messages[0].content }}!"
    (tmp_path / "a.jinja").write_text(source, encoding="utf-16")
    (tmp_path / "a.json").write_text(json.dumps({"chat_template": source}))
    assert prompt("--chat-template-file", str(tmp_path / "a.jinja")) == "Hi!"
    assert prompt(f"--chat-template-file={tmp_path}/a.json") == "Hi!"
    assert prompt("--chat-template", "chatml") == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
