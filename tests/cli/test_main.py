import signal
import subprocess
import sys
from importlib import import_module

import pytest

from forerun import cli


@pytest.mark.parametrize("command", [[], ["run"]])
def test_help_imports_neither_numpy_nor_the_engine(forerun, command):
    done = forerun(*command, "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "forerun.cli" in imported
    assert not imported & {"numpy", "forerun.llm", "forerun._native"}


def test_a_command_imports_no_other(forerun):
    done = forerun("run", "-h", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.stdout.startswith("Usage: forerun run [OPTIONS]")
    assert "forerun.cli.flags" in done.stderr
    assert "forerun.cli.bench" not in done.stderr


def test_no_arguments_list_the_commands(forerun):
    assert {"run", "info", "bench"} <= set(forerun().stdout.split())


def test_version_is_printed(forerun):
    done = forerun("--version")
    assert (done.returncode, done.stdout.split()[0]) == (0, "forerun")


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["walk"], 2, "walk"),
        (["run"], 2, "MODEL"),
        (["run", "none.gguf", "hi", "--temprature", "1"], 2, "--temperature"),
        (["run", "none.gguf", "hi", "--top-k", "many"], 2, "--top-k"),
        (["run", "none.gguf", "hi", "--top-p", "2"], 1, "top_p must be"),
        (["run", "none.gguf", "hi", "--temperature", "nan"], 1, "temperature must be"),
        (["run", "none.gguf", "hi", "--weights", "q3"], 1, "auto, bf16, q8, q4"),
        (["run", "none.gguf", "hi", "--logit-bias", "[1]"], 1, "--logit-bias takes a JSON object"),
        (["run", "none.gguf", "hi", "--raw", "--system", "x"], 1, "--system"),
        (["run", "none.gguf"], 1, "the prompt is empty"),
        (["run", "[bold]no\nne.gguf", "hi"], 1, "[bold]no ne.gguf: no such file"),
        (["bench", "none.gguf", "--only", "decode,speed"], 1, "'speed'"),
        (["bench", "none.gguf", "--peer", "no-such-peer"], 1, "peer must be"),
        (["bench", "none.gguf", "--compare-verify"], 1, "--compare-verify needs prompts"),
        (["bench", "none.gguf", "--prompts", "none.jsonl"], 1, "cannot read none.jsonl"),
        (["bench", "none.gguf", "--only", "decode,first-token"], 1, "runs by itself"),
    ],
)
def test_a_mistake_is_one_line_and_is_found_before_the_model_loads(forerun, arguments, status, cause):
    done = forerun(*arguments)
    [line] = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (status, "")
    assert cause in line


def test_running_out_of_memory_is_one_line(monkeypatch, capsys):
    def exhausted(options):
        raise MemoryError

    monkeypatch.setattr(import_module("forerun.cli.info"), "_machine", exhausted)
    assert cli._dispatch(["info"]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "out of memory" in line


def test_a_closed_pipe_ends_the_command_quietly(start, model):
    process = start("run", model, "hi", "--ignore-eos")
    process.stdout.read(1)
    process.stdout.close()
    assert process.wait() == 141
    assert len(process.stderr.readlines()) == 1  # the notice of the weights


def test_output_that_cannot_be_written_is_one_line(start, tmp_path):
    (tmp_path / "out").touch()
    with (tmp_path / "out").open("rb") as unwritable:
        process = start("--version", stdout=unwritable)
    assert process.wait() == 1
    assert len(process.stderr.readlines()) == 1


def test_ctrl_c_stops_an_answer_with_status_130(start, model):
    process = start("run", model, "hi", "--ignore-eos")
    process.stdout.read(1)
    process.send_signal(signal.SIGINT)
    _, errors = process.communicate()
    assert process.returncode == 130
    assert b"Traceback" not in errors


def test_closed_standard_streams_do_no_harm():
    script = '"$0" -m forerun --version <&- >&- 2>&-'
    assert subprocess.run(["sh", "-c", script, sys.executable]).returncode == 0
