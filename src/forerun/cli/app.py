"""The list of commands."""

from importlib import import_module
from importlib.util import find_spec
from typing import Annotated

import typer

from forerun.cli.flags import with_flags
from forerun.cli.info import version

# Plain help: drawing it with rich would double the time that it takes.
app = typer.Typer(
    add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]}
)
for name in ("run", "serve", "batch", "bench", "tune", "eval", "info"):
    if find_spec(f"forerun.cli.{name}"):
        app.command()(with_flags(getattr(import_module(f"forerun.cli.{name}"), name)))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"forerun {version()}")
        raise typer.Exit


@app.callback()
def forerun(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """A fast LLM inference engine in which the same seed gives the same text."""
