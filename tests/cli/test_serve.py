import json
import math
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
def hosted(monkeypatch):
    """The host that a command line makes. It has loaded nothing."""
    servers = []
    monkeypatch.setattr(listen.Server, "run", lambda self, sockets: servers.append(self))

    def call(*arguments):
        assert cli._dispatch(["serve", "--port", "0", *map(str, arguments)]) == 0
        return servers[-1]._host

    yield call
    for server in servers:
        server._host.models.close()


@pytest.fixture
def built(hosted, model):
    return lambda *arguments: hosted(model, "--draft", "off", *arguments).service()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("-m a.gguf -md b.gguf -c 512", "a.gguf --draft=b.gguf --context=512"),
        ("--model=a.gguf -np 4 -t 2 -a x", "a.gguf --parallel=4 --threads=2 --alias=x"),
        ("a.gguf -c 0 -t -1 -np -1", "a.gguf"),
        ("-ctk q8_0 -ctv q4_0", "--kv=q8-q4"),
        ("-ctk q8_0 -ctv q8_0", "--kv=q8"),
        ("--cache-type-v q4_0", "--kv=f16-q4"),
        ("-fa a.gguf --jinja -ngl 99", "a.gguf --gpu-layers=99"),
        ("-ngl -1 --n-gpu-layers auto", ""),
        ("--gpu-layers=0 -ncmoe 3", "--gpu-layers=0 --cpu-experts=3"),
        ("--n-gpu-layers all --cpu-moe", "--gpu-layers=999 --cpu-experts=999"),
        ("-fa on a.gguf -fa", "a.gguf"),
        ("--api-key -fa -- -m", "--api-key=-fa -- -m"),
        ("-hf o/r:Q8_0 -hfd o/s", "--draft=o/s o/r:Q8_0"),
        ("-hff m.gguf --hf-repo o/r:Q8_0", "o/r:m.gguf"),
        ("-n 9 -s 3 -r END --typical .5", "--max-tokens=9 --seed=3 --stop=END --typical-p=.5"),
        ("-n -1 -s -1 --dynatemp-range 0.0 --reasoning-format deepseek --reasoning-budget -1", ""),
        (
            "-b 4096 -ub 8192 --mlock --no-mmap --metrics --embeddings --reranking -cb --no-webui",
            "--prefill-chunk=4096",
        ),
        ("-dev none -v --draft-max 8", "--device=cpu --log-level=debug --draft-depth=8"),
    ],
)
def test_llama_servers_flags_become_ours(theirs, ours):
    assert translate(theirs.split(), {"--api-key"})[0] == ours.split()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("-ctk q5_1", "f16, q8_0, q4_0"),
        ("-m", "-m needs"),
        ("-ctk f16 --kv q8", "--kv"),
        ("-hff m.gguf", "needs -hf"),
        ("-tbd 4", "no flag -tbd"),
        ("-ub many", "-ub must be a whole number"),
        ("-l 5", "-l must be a JSON object"),
        ("--reasoning-budget 100", "one of 0, -1"),
        *(
            (x, f"cannot follow {x.split()[0]}:")
            for x in ("--rope-scale 2", "--dynatemp-range 1", "--context-shift")
        ),
        *((x, f"cannot follow {x.split()[0]}:") for x in ("--lora-scaled a:2", "--mmproj-url a")),
    ],
)
def test_a_wrong_llama_server_flag_is_named(line, cause):
    with pytest.raises(ForerunError, match=cause):
        translate(line.split(), {"--kv"})


def test_llama_servers_sampling_flags_become_the_servers_defaults(hosted, model, tmp_path, capsys):
    (tmp_path / "schema.json").write_text('{"type": "object"}', "utf-16")
    line = "--temp 0.3 --top-k 7 -n 5 -l 3+1.5 -l 4-inf --samplers top_k;temperature -rea off --mlock -b 64"
    entry = hosted(
        model, *line.split(), "--chat-template-kwargs", '{"a": 1}', "-jf", tmp_path / "schema.json"
    ).only
    assert entry.sampling == {
        "temperature": 0.3,
        "top_k": 7,
        "max_tokens": 5,
        "logit_bias": {"3": 1.5, "4": -math.inf},
        "samplers": ["top_k;temperature"],
        "json_schema": {"type": "object"},
    }
    assert entry.settings == {"chat_template_kwargs": {"enable_thinking": False, "a": 1}}
    assert [x.partition(":")[0] for x in capsys.readouterr().err.splitlines()] == [
        "--mlock changes nothing",
        "-b changes nothing",
    ]


def test_a_pooling_is_taken_only_if_it_is_the_models_own(hosted, capsys):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    assert hosted("-hf", name, "--embeddings", "--pooling", "mean").only.name == name
    assert cli._dispatch(["serve", name, "--port", "0", "--pooling", "cls"]) == 1
    assert "the model's files say mean" in capsys.readouterr().err


def test_keys_come_from_a_file_and_an_empty_one_is_refused(tmp_path):
    (file := tmp_path / "keys").write_text("# ours\r\n a \r\n\r\nb", "utf-8-sig")
    assert translate(["--api-key-file", str(file)], ())[0] == ["--api-key=a", "--api-key=b"]
    file.write_text("# none\n")
    with pytest.raises(ForerunError, match="a key on each line"):
        translate(["--api-key-file", str(file)], ())


@pytest.mark.parametrize("count", [0, 2])
@pytest.mark.parametrize("flag", ["--alias a", "--lora a", "--draft a.gguf", "--chat-template chatml"])
def test_what_belongs_to_one_model_is_refused_for_many(capsys, flag, count):
    assert cli._dispatch(["serve", *["a.gguf", "b.gguf"][:count], "--draft", "lookup", *flag.split()]) == 1
    assert re.search(f"{flag.split()[0]}.* belongs to one model", capsys.readouterr().err)


def test_several_models_share_the_flags_and_one_budget(hosted, model, folder, capsys):
    host = hosted(model, folder, "--memory", "2GB", "--kv", "q8", "--keep-alive", "90s")
    assert [(x.name, x.settings, x.keep_alive) for x in host.entries()] == [
        ("tiny.gguf", {"kv": "q8"}, 90),
        ("tiny", {"kv": "q8"}, 90),
    ]
    assert cli._dispatch(["serve", model, "./absent.gguf", "--port", "0"]) == 1
    assert "absent.gguf: no such file" in capsys.readouterr().err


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


def test_a_server_that_others_can_use_without_a_key_warns(hosted, model, capsys, monkeypatch):
    def warns(*arguments):
        hosted(model, *arguments)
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
    assert re.fullmatch(rb"POST /v1/completions .*\n", process.stderr.read())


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
    assert process.wait() == 0
    assert re.fullmatch(rb"POST /v1/completions 200 .*\n", process.stderr.read())


def test_a_chat_template_may_come_from_a_file_or_by_name(built, tmp_path):
    def prompt(*flags):
        return built(*flags).format.render(Conversation(messages=[{"role": "user", "content": "Hi"}]))

    source = "{{ messages[0].content }}!"
    (tmp_path / "a.jinja").write_text(source, encoding="utf-16")
    (tmp_path / "a.json").write_text(json.dumps({"chat_template": source}))
    assert prompt("--chat-template-file", str(tmp_path / "a.jinja")) == "Hi!"
    assert prompt(f"--chat-template-file={tmp_path}/a.json") == "Hi!"
    assert prompt("--chat-template", "chatml") == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
