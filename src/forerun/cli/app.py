"""The list of commands."""

from typing import Annotated

import typer

from forerun.cli import batch, bench, eval, info, llama_flags, run, serve, tune
from forerun.cli.flags import with_flags

# Plain help: drawing it with rich would double the time that it takes.
app = typer.Typer(
    add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]}
)
app.command()(with_flags(run.run))
app.command(cls=serve.ServeCommand, epilog=llama_flags.HELP)(with_flags(serve.serve))
for command in (batch.batch, bench.bench, tune.tune, eval.eval, info.info):
    app.command()(with_flags(command))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"forerun {info.version()}")
        raise typer.Exit


@app.callback()
def forerun(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """A fast LLM inference engine in which the same seed gives the same text."""
