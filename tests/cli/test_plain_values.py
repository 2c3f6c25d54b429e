import subprocess
import sys

import pytest
import typer

from forerun.cli.app import build_app
from forerun.cli.plain_values import pass_plain_values

USUAL = [
    "m",
    "Gr\u00fc\u00df\n",
    "--max-tokens",
    "007",
    "--temperature",
    "0.7",
    "--stop",
    "a",
    "--stop",
    "b",
    "--raw",
]


def parsed(name, arguments, spared):
    command = typer.main.get_command(build_app(name))
    if spared:
        pass_plain_values(command)
    try:
        return repr(command.make_context(name, list(arguments)).params)
    except typer.TyperException as error:
        return error.format_message()


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("run", USUAL),
        ("run", []),
        ("run", ["m", "\udc80"]),
        ("run", ["m", "--temperature", "1", "--seed", "-1", "--top-p", "1e-1"]),
        ("run", ["m", "--seed", "1.5"]),
        ("run", ["m", "--seed", "\u0663"]),
        ("batch", ["m", "in", "out", "--parallel", "0"]),
        ("bench", ["--gpu", "file", "--no-fill"]),
        ("serve", ["m", "--port", "80"]),
    ],
)
def test_values_and_errors_are_what_typer_gives(name, arguments):
    assert parsed(name, arguments, spared=True) == parsed(name, arguments, spared=False)


def test_a_usual_run_does_not_import_pydantic():
    command = [sys.executable, "-X", "importtime", "-m", "forerun", "run", "absent.gguf", *USUAL[1:]]
    imported = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    assert "no such file" in imported
    assert "pydantic" not in imported
