"""`list`, `rm` and `ps`, and `serve` with no model named."""

import json
import os
import re
import socket
from pathlib import Path

import httpx
import pytest
from huggingface_hub import constants
from stores import put_in_cache, put_in_ollama

from forerun import cli


@pytest.fixture
def stocked(tmp_path, monkeypatch, model):
    """A machine with one model from each place."""
    put_in_cache(tmp_path / "hub", "o/r", {"m-Q8_0.gguf": Path(model).read_bytes()})
    layers = {"model": Path(model), "system": "Be very brief.", "params": {"num_predict": 3, "num_ctx": 256}}
    put_in_ollama(tmp_path / "ollama", "registry.ollama.ai/library/theirs/latest", **layers)
    put_in_ollama(tmp_path / "ollama", "registry.ollama.ai/library/cloud/latest")
    text = '[models.mine]\nmodel = "o/r:Q8_0"\ncontext = 128\nmax_tokens = 2\nkeep_alive = -1'
    (tmp_path / "models.toml").write_text(text)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    for name, folder in {"HF_HUB_CACHE": "hub", "OLLAMA_MODELS": "ollama", "FORERUN_HOME": ""}.items():
        monkeypatch.setenv(name, str(tmp_path / folder))


@pytest.fixture
def command(capsys):
    def call(*arguments):
        return cli._dispatch(list(map(str, arguments))), *capsys.readouterr()

    return call


def test_list_shows_each_model_and_says_what_it_left_out(stocked, command):
    _, table, notes = command("list")
    assert {(x.split()[0], x.split()[3]) for x in table.splitlines()[1:]} == {
        ("o/r:Q8_0", "hub"),
        ("theirs:latest", "ollama"),
        ("mine", "config"),
    }
    assert notes.startswith("left out: cloud:latest has no GGUF weights")
    listed = json.loads(command("list", "--json")[1])["models"]
    assert [os.path.getsize(x["path"]) <= x["size"] for x in listed] == [True] * 3


def test_rm_deletes_only_from_the_hubs_cache(stocked, command):
    assert "only reads" in command("rm", "theirs")[2]
    assert "there is no model 'absent'" in command("rm", "absent")[2]
    assert command("rm", "o/r:q8_0") == (0, "", "deleted o/r:Q8_0\n")
    assert [x["name"] for x in json.loads(command("list", "--json")[1])["models"]] == ["theirs:latest"]


def test_other_commands_take_a_listed_name(stocked, command):
    described = json.loads(command("info", "theirs", "--json")[1])["model"]
    assert (described["name"], described["sampling_defaults"]["max_tokens"]) == ("theirs:latest", 3)


def test_ps_says_when_no_server_runs(command):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        status, _, message = command("ps", "--port", unused.getsockname()[1])
    assert (status, "no server runs at 127.0.0.1" in message) == (1, True)


def test_a_server_of_the_whole_machine_is_set_up_by_variables_and_seen_by_ps(stocked, start, command):
    variables = {
        "PORT": "tcp://10.0.0.1:80",
        "API_KEY": "k",
        "THREADS": "1",
        "DRAFT": "off",
        "IGNORE_EOS": "1",
    }
    env = os.environ | {f"FORERUN_{name}": value for name, value in variables.items()}
    process = start("serve", "--port", 0, "--keep-alive", "1h", env=env)
    assert process.stderr.readline().startswith(b"left out: cloud")
    url, port = re.search(r"serving 3 models at (\S+:(\d+))", process.stderr.readline().decode()).groups()
    assert "wants its key" in command("ps", "--port", port)[2]
    assert "no model loaded" in command("ps", "--port", port, "--api-key", "k")[2]

    def usage(name, **more):
        body = {"model": name, "messages": [{"role": "user", "content": "Hi"}], **more}
        reply = httpx.post(
            f"{url}/v1/chat/completions", json=body, headers={"x-api-key": "k"}, trust_env=False, timeout=120
        )
        return reply.json()["usage"]

    mine, theirs = usage("mine", keep_alive=-1), usage("theirs")
    assert (mine["completion_tokens"], theirs["completion_tokens"]) == (2, 3)
    assert theirs["prompt_tokens"] > mine["prompt_tokens"]  # by its system prompt
    rows = [x.split() for x in command("ps", "--port", port, "--api-key", "k")[1].splitlines()[1:]]
    assert [(x[0], *x[3:6]) for x in rows] == [
        ("mine:latest", "CPU", "128", "never"),
        ("theirs:latest", "CPU", "256", "in"),
    ]


def test_a_log_level_hides_what_is_below_it(forerun, model):
    def notes(*flags, **env):
        return forerun("run", model, "Hi", "--max-tokens", 1, "--draft", "off", *flags, env=env).stderr

    assert "weights in" in notes("--log-level", "info", FORERUN_LOG_LEVEL="error")
    assert "weights in" not in notes(FORERUN_LOG_LEVEL="WARNING")
