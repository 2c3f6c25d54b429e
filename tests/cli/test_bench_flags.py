"""A `forerun bench` line that names no benchmark means what it did in the first release."""

import json
from pathlib import Path

import pytest
import tiny
import typer

from forerun import ForerunError, cli
from forerun.cli.app import build_app
from forerun.measure.passage import PASSAGE
from forerun.measure.settings import AttentionSettings, Heads, SpeedSettings


def paragraphs(name):
    text = (Path(__file__).parent / "fixtures" / name).read_text(encoding="utf-8")
    found = ([line for line in part.splitlines() if line[0] != "#"] for part in text.split("\n\n"))
    return [pytest.param(lines[0], " ".join(lines[1:]), id=lines[0]) for lines in found if lines]


@pytest.fixture(scope="module")
def command():
    return typer.main.get_command(build_app("bench"))


@pytest.fixture
def parse(command, monkeypatch):
    """The benchmark, model, settings, options and --json that a line would run with."""
    monkeypatch.setattr("forerun.backends.cuda.choice.obstacle", lambda: None)
    monkeypatch.setattr("forerun.cli.bench._run", lambda *call: call[2].check(call[3]) or calls.append(call))
    calls = []

    def call(line):
        with command.make_context("forerun bench", line.split()) as context:
            command.invoke(context)
        return calls.pop()

    return call


@pytest.mark.parametrize(("released", "named"), paragraphs("bench-lines.txt"))
def test_a_released_line_runs_the_benchmark_of_that_name(parse, released, named):
    assert parse(released) == parse(named)
    assert parse(released)[0] == named.split()[0]


def test_depths_and_shapes_come_in_lists():
    wanted = AttentionSettings(depth=["64K, 7000", "16k"], shape=["8x128x4,32x64"])
    assert wanted.depths == [7000, 16384, 65536]
    assert wanted.shapes == [Heads(8, 128, 4), Heads(32, 64, 1)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("m --depth deep", "such as 7000"),
        ("m --depth 0", "such as 7000"),
        ("m --depth 1K,2K", "one depth"),
        ("m --shape 4x64", "need --attention"),
        ("m --ab speed", "scan-once"),
        ("m --no-fill", "--no-fill needs --depth"),
        ("m --attention", "leave out MODEL"),
        ("--attention --shape 4x70", "multiple of 16"),
        ("--attention --ab prefilter", "no part of attention"),
        ("--attention --peer llama.cpp", "--peer has no effect"),
        ("--attention --weights q4", "--weights has no effect"),
        ("--attention --kv-types q4 --kv q8", "--kv has no effect"),
        ("--gpu file --no-fill", "--no-fill"),
        ("m --depth 1K --prompts builtin", "--prompts has no effect"),
        ("m --depth 1K --draft lookup", "--draft has no effect"),
        ("m --depth 1K --only rows", "decode or prefill"),
        ("m --ab alignment --peer llama.cpp", "--peer has no effect"),
        ("m --ab alignment --device reference", "reference backend"),
        ("m --prompts builtin --only decode", "takes first-token alone"),
        ("m --prompts builtin --peer llama.cpp --concurrency 2", "one prompt at a time"),
        ("m --only first-token --task chat", "--task has no effect"),
        ("m --clients 3", "--clients needs a server"),
        ("m --url library --serving one,all", "'all'"),
        ("m --url library --only decode", "--only has no effect with --url"),
        ("m --url library --mesh all --text t", "--mesh has no effect with --url"),
        ("m --mesh quality --text t --rounds 2", "--rounds has no effect"),
        ("m --save file --draft lookup", "leave out --draft"),
        ("m --save file --bound 0", "--bound needs a record"),
        ("depth m", "give --depth"),
        ("switch m", "give --ab"),
        ("serving m", "--url"),
        ("gate m", "--baseline FILE"),
        ("gate m --baseline file --max-tokens 9", "--max-tokens has no effect"),
    ],
)
def test_a_flag_that_is_bad_or_would_have_no_effect_is_refused(parse, line, cause):
    with pytest.raises(ForerunError, match=cause):
        parse(line)


def test_asking_for_no_draft_is_no_mistake(parse):
    assert parse("m --depth 1K --draft off")[0] == "depth"


@pytest.mark.parametrize("line", ["speed m --clients 3", "depth m --draft lookup", "attention --weights q4"])
def test_a_benchmark_has_only_its_own_flags(parse, line):
    with pytest.raises(typer.TyperException, match="No such option"):
        parse(line)


def test_a_file_that_is_named_like_a_benchmark_is_still_a_model(parse, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert parse("attention --rounds 2")[:2] == ("attention", None)
    for name in ("attention", "depth", "gpu"):
        (tmp_path / name).touch()
    assert parse("attention --rounds 2")[:3] == ("speed", "attention", SpeedSettings(rounds=2))
    assert parse("depth --prompts builtin")[:2] == ("drafting", "depth")
    assert parse("depth --depth 1K attention")[:2] == ("depth", "attention")
    assert parse("gpu --report file")[:2] == ("gpu", None)


def test_help_lists_the_benchmarks_and_a_mistake_points_to_it(capsys):
    assert (cli._dispatch(["bench", "-h"]), cli._dispatch(["bench", "m", "--fast"])) == (0, 2)
    out, errors = capsys.readouterr()
    assert {"speed", "drafting", "first-token", "gate"} <= set(out.split())
    assert "by-flags" not in out
    assert "(see `forerun bench --help`)" in errors


def keys(value, path=""):
    if isinstance(value, dict):
        return {path}.union(
            *(keys(x, f"{path}.{key}".lstrip(".").replace(" ", "_")) for key, x in value.items())
        )
    return {path}.union(*(keys(x, path) for x in value)) if isinstance(value, list) else {path}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    path = tmp_path_factory.mktemp("bench")
    tiny.write_gguf(tiny.write_folder(path / "tiny", max_position_embeddings=2048), path / "tiny.gguf")
    (path / "text").write_text(PASSAGE)
    flags = ["--save", str(path / "rec.json"), "--depth", "70", "--max-tokens", "4", "--drafters", "recycle"]
    assert cli._dispatch(["bench", "gate", str(path / "tiny.gguf"), "--threads", "1", *flags]) == 0
    return path


@pytest.mark.parametrize(("line", "released"), paragraphs("json-keys.txt"))
def test_the_json_keeps_every_released_key(files, line, released, capsys, monkeypatch):
    monkeypatch.chdir(files)
    monkeypatch.setattr("forerun.measure.limits.MachineLimits.bandwidth", lambda self: 1e10)  # it is slow
    assert cli._dispatch([*line.split(), "--json"]) == 0
    assert set(released.split()) - keys(json.loads(capsys.readouterr().out)) == set()
