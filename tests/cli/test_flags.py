from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

import pytest
import typer
from typer.testing import CliRunner

from forerun import LLM, ForerunError, SamplingParams
from forerun.cli.flags import Model, with_flags
from forerun.host.entry import ModelEntry
from forerun.options import Options, option


@dataclass(frozen=True)
class Every:
    some_count: int = option(3, int, "")
    share: float | None = option(None, float, "")
    word: str = option("a", str, "", choices=("a", "b"))
    off: bool = option(False, bool, "")
    on: bool = option(True, bool, "")
    table: Mapping | None = option(None, dict, "")
    words: tuple = option(("x",), list[str], "")
    ids: Sequence | None = option(None, list[int], "")
    hidden: int = 7


def parse(line):
    seen = []

    def command(*, every: Every):
        seen.append(every)

    app = typer.Typer()
    app.command()(with_flags(command))
    assert CliRunner().invoke(app, line, catch_exceptions=False).exit_code == 0
    return seen[0]


def test_absent_flags_leave_the_defaults():
    assert parse("") == Every()


def test_every_kind_of_field_becomes_a_flag():
    line = """--some-count -1 --share .5 --word b --off --no-on --table '{"a": [1]}' """
    line += "--words p,q --words r --ids 0 --ids 2"
    assert parse(line) == Every(-1, 0.5, "b", True, False, {"a": [1]}, ["p,q", "r"], [0, 2])


def test_run_has_a_flag_for_every_option_and_sampling_parameter(forerun):
    names = [item.name for item in fields(Options) + fields(SamplingParams) if "spec" in item.metadata]
    assert {"--" + name.replace("_", "-") for name in names} <= set(forerun("run", "--help").stdout.split())


@pytest.fixture
def resolved(tmp_path, monkeypatch, model):
    """What a command is given, on a machine whose TOML file names the model `mine`."""
    text = f'[models.mine]\nmodel = "{model}"\nsystem = "S"\nkv = "q8"\ncontext = 9\nthreads = 3\ntop_k = 4'
    (tmp_path / "models.toml").write_text(text)
    monkeypatch.setenv("FORERUN_HOME", str(tmp_path))
    seen = []

    def command(model: Model, *, entry: ModelEntry, params: SamplingParams, options: Options):
        seen.append((model, entry, params, options))

    def call(line, **variables):
        app = typer.Typer()
        app.command()(with_flags(command))
        env = {f"FORERUN_{name.upper()}": value for name, value in variables.items()}
        assert CliRunner().invoke(app, line, env=env, catch_exceptions=False).exit_code == 0
        return seen[-1]

    return call


def test_a_flag_goes_over_the_environment_which_goes_over_the_file(resolved, model):
    source, entry, params, options = resolved("mine --kv f16", kv="q4", context="20", threads="")
    assert options == Options(kv="f16", context=20, threads=3)  # though f16 is also the default
    assert (source, entry.name, entry.system, params) == (model, "mine", "S", SamplingParams(top_k=4))


def test_every_kind_of_option_comes_from_the_environment(resolved, model):
    variables = {"temperature": ".5", "ignore_eos": "Yes", "strict_schema": "0", "logit_bias": '{"1": 2}'}
    variables |= {
        "stop": '["a b", "c"]',
        "banned_strings": "7",
        "stop_token_ids": "7",
        "draft": "my draft.gguf",
    }
    *_, params, options = resolved([model], **variables)
    assert options == Options(draft=["my draft.gguf"])
    assert params == SamplingParams(
        temperature=0.5,
        ignore_eos=True,
        strict_schema=False,
        logit_bias={1: 2},
        stop=["a b", "c"],
        banned_strings=["7"],
        stop_token_ids=[7],
    )


@pytest.mark.parametrize(("name", "text"), [("threads", "many"), ("ignore_eos", "maybe"), ("memory", "lots")])
def test_a_bad_variable_is_named(resolved, name, text):
    with pytest.raises(ForerunError, match=f"FORERUN_{name.upper()} is set, and {name} must be .*'{text}'"):
        resolved("mine", **{name: text})


def test_no_option_takes_a_variable_that_means_something_else():
    taken = {
        "isa",
        "home",
        "profiles",
        "api_key",
        "config",
        "log_level",
        "host",
        "port",
        "alias",
        "keep_alive",
    }
    assert not taken & {item.name for item in fields(Options) + fields(SamplingParams)}


def test_python_does_not_read_the_variables(monkeypatch, model):
    monkeypatch.setenv("FORERUN_CONTEXT", "20")
    with LLM(model, threads=1, draft="off", memory="100MB") as llm:
        assert llm.context > 20
