"""The list of commands."""

from functools import partial
from importlib import import_module
from typing import Annotated

import typer

from forerun import __version__
from forerun.cli.flags import with_flags

# Each is the function of that name in the module of that name.
COMMANDS = ("run", "serve", "pull", "list", "rm", "ps", "batch", "bench", "tune", "eval", "info")
_SETTINGS = {"help_option_names": ["-h", "--help"]}


def build_app(alone: str | None = None) -> typer.Typer:
    """All the commands, or one that stands `alone`, since importing the others would delay its start."""
    app = typer.Typer(add_completion=not alone, rich_markup_mode=None)  # rich would double the help's time
    if not alone:
        app.callback(context_settings=_SETTINGS)(_forerun)
    for name in [alone] if alone else COMMANDS:
        module = import_module(f"forerun.cli.{name}")
        if name == "bench":  # which has subcommands
            benchmarks: typer.Typer = module.bench(_SETTINGS)
            if alone:
                return benchmarks
            app.add_typer(benchmarks, name=name)
            continue
        if name == "serve":  # which takes llama-server's flags too
            register = app.command(
                context_settings=_SETTINGS, cls=module.ServeCommand, epilog=module.llama_flags.HELP
            )
            register(with_flags(module.serve, module.offered))
            continue
        app.command(context_settings=_SETTINGS)(with_flags(getattr(module, name), partial(_offered, name)))
    return app


def _offered(command: str, group: type, flag: str) -> bool:
    """What measures never uses the disk cache, even where the environment asks for one."""
    return flag != "disk_cache" or command not in ("tune", "eval")


def _show_version(context: typer.Context, wanted: bool) -> None:
    if wanted and not context.resilient_parsing:
        print(f"forerun {__version__}")
        raise typer.Exit


def _forerun(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """A fast LLM inference engine in which the same seed gives the same text."""
