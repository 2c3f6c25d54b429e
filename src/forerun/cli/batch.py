"""`forerun batch`: a file of requests to a file of results."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import TYPE_CHECKING, Annotated

import typer

from forerun.cli.flags import Model, PictureHosts
from forerun.cli.ranks import follow_if_second
from forerun.cli.terminal import note
from forerun.errors import ForerunError
from forerun.host.entry import ModelEntry
from forerun.options import Options
from forerun.sampling.params import SamplingParams

if TYPE_CHECKING:
    from forerun.server.batch.run import Tally

_IN_HELP = "JSON Lines of prompts, messages or OpenAI batch requests; - is standard input."
_OUT_HELP = "JSON Lines of results. If it exists, the run goes on where it stopped."
# The options that change a text.
_SHAPING = ("weights", "kv", "recurrent_state", "chat_template", "chat_template_kwargs", "lora", "mmproj")
_GUESSING = ("attention_speculation", "attention_window")
_LOG_SECONDS = 10.0


def batch(
    model: Model,
    source: Annotated[str, typer.Argument(metavar="IN", help=_IN_HELP)],
    target: Annotated[str, typer.Argument(metavar="OUT", help=_OUT_HELP)],
    *,
    raw: Annotated[bool, typer.Option("--raw", help="Continue prompts, with no chat template.")] = False,
    parallel: Annotated[int, typer.Option(metavar="N", min=1, max=256, help="Requests at once.")] = 32,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Run again the requests that have error records.")
    ] = False,
    picture_host: PictureHosts = None,
    params: SamplingParams,
    options: Options,
    entry: ModelEntry,
) -> None:
    """Answer a file of requests. After an interruption, the same command goes on."""
    import asyncio
    from dataclasses import replace

    from forerun.engine import Engine, open_engine
    from forerun.load.picture_fetch import listed_hosts
    from forerun.server.batch.bodies import Defaults
    from forerun.server.batch.requests import digest_of
    from forerun.server.batch.run import open_batch
    from forerun.server.host import Host
    from forerun.server.limits import ServerLimits

    follow_if_second(model, options)
    limits = ServerLimits(queue=sys.maxsize, picture_hosts=listed_hosts(picture_host or ()))
    defaults = Defaults(entry.name, params, raw)
    # Only what was changed, so that a release with a new option still resumes an older one's file.
    names = _SHAPING + (() if options.attention_speculation is None else _GUESSING)
    shaping = {name: value for name in names if (value := getattr(options, name)) != getattr(Options(), name)}
    shaping |= {name: value for name in ("system", "messages") if (value := getattr(entry, name))}
    settings = digest_of([defaults.model, raw, sorted((defaults.flags() | shaping).items())])
    with open_batch(source, target, settings, retry_failed) as work:
        tally = work.tally
        if tally.earlier:
            note(f"{target} already has {tally.earlier:,} of {tally.total:,} records")
        if tally.left:
            engine = open_engine(model, options)
            if isinstance(engine, Engine) and engine.chat_template is None and not raw:
                note(f"{model} has no chat template, so prompts are continued as plain text")
                defaults = replace(defaults, raw=True)
            # Its sampling defaults are among the flags already.
            host = Host.around(engine, replace(entry, sampling={}), limits)
            with engine, closing(host.models), _progress(tally) as report:
                asyncio.run(work.run(host, defaults, parallel, report))
        elif options.devices == "torchrun":
            Engine(model, options)  # rank 1 leaves only once it has met rank 0
    if tally.put_off:
        others = f", and {tally.failed:,} have error records" if tally.failed else ""
        raise ForerunError(
            f"{tally.put_off:,} of {tally.total:,} requests met a passing fault ({tally.first_put_off})"
            f"{others}; the same command tries them again, and adds them to {target}"
        )
    if tally.failed:
        example = f" ({tally.first_failure})" if tally.first_failure else ""
        raise ForerunError(
            f"{tally.failed:,} of {tally.total:,} requests failed{example}; "
            f"see the error records in {target}, mend their lines and run again"
        )
    note(f"all {tally.total:,} results are in {target}")


@contextmanager
def _progress(tally: "Tally") -> Iterator[Callable[[], None]]:
    """A bar on a terminal, and a line now and then in a log. No thread draws it, since the cores are busy."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

    console = Console(stderr=True)
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        "{task.description}",
    )
    live = console.is_interactive
    bar = Progress(*columns, console=console, auto_refresh=False, disable=not live, transient=True)
    task = bar.add_task("", total=tally.total, completed=tally.earlier)
    shown = time.monotonic()

    def report() -> None:
        nonlocal shown
        done, failed = tally.total - tally.left, f"{tally.failed:,} failed" if tally.failed else ""
        bar.update(task, completed=done, description=failed)
        if time.monotonic() - shown >= (0.1 if live else _LOG_SECONDS):
            shown = time.monotonic()
            bar.refresh() if live else note(f"{done:,} of {tally.total:,} done {failed}".rstrip())

    with bar if live else nullcontext():
        yield report
