from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

import typer
from typer.testing import CliRunner

from forerun import SamplingParams
from forerun.cli.flags import with_flags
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
