"""`forerun pull`: downloads a model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Annotated

import typer

from forerun.cli.flags import Config, Json
from forerun.cli.list import as_listed
from forerun.cli.terminal import note, write_json
from forerun.options import format_size

if TYPE_CHECKING:
    from forerun.host.pull import PullProgress

_HELP = "A hub name: owner/repo, owner/repo:Q4_K_M for GGUF, or hf.co/owner/repo:Q4_K_M."


def pull(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=_HELP, show_default=False)],
    *,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Download a model from the Hugging Face hub. After an interruption, the same command goes on."""
    from forerun.host.catalog import Catalog

    with _shown() as progress:
        entry = Catalog(config).pull(model, progress, lambda: False)
    if as_json:
        write_json(as_listed(entry))
    note(f"{entry.name} is ready ({format_size(entry.size)})")


@contextmanager
def _shown() -> Iterator[Callable[["PullProgress"], None]]:
    """A bar for each file on a terminal, and a line for each tenth of it in a log."""
    from rich import console, markup, progress

    from forerun.load.text import printable

    screen = console.Console(stderr=True)
    columns = (progress.DownloadColumn(), progress.TransferSpeedColumn(), progress.TimeRemainingColumn())
    bars = progress.Progress("{task.description}", progress.BarColumn(), *columns, console=screen)
    tasks: dict[str, progress.TaskID] = {}
    logged: set[tuple[str, int]] = set()

    def show(step: "PullProgress") -> None:
        if step.file is None or step.completed is None or not step.total:
            return
        file = printable(step.file)
        if file not in tasks:
            tasks[file] = bars.add_task(markup.escape(file), total=step.total, completed=step.completed)
        bars.update(tasks[file], completed=step.completed)
        if not screen.is_interactive and (tenth := (file, 10 * step.completed // step.total)) not in logged:
            logged.add(tenth)
            note(f"{file}: {100 * step.completed // step.total}% of {format_size(step.total)}")

    with bars if screen.is_interactive else nullcontext():
        yield show
