"""`forerun bench`: a subcommand for each benchmark."""

import os
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import Any

import typer
from typer.core import TyperGroup

from forerun.cli.bench_flags import BENCHMARKS, MODELLESS, RENAMED, SelectingFlags, translate
from forerun.cli.flags import Json, Model, OptionalModel, with_flags
from forerun.cli.ranks import follow_if_second
from forerun.cli.reports import write_report
from forerun.cli.terminal import progress_line
from forerun.measure.settings import BenchSettings
from forerun.options import Options

BY_FLAGS = "by-flags"  # the hidden subcommand that takes a line which names no benchmark
_NOT_BY_FLAGS = (*RENAMED, "disk_cache")


class _Benchmarks(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        asks_what_there_is = args[:1] in (["-h"], ["--help"]) or (not args and ctx.resilient_parsing)
        return super().parse_args(
            ctx, args if asks_what_there_is or self._names_one(args) else [BY_FLAGS, *args]
        )

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, rest = super().resolve_command(ctx, args)
        return "" if name == BY_FLAGS else name, command, rest  # so messages speak of `forerun bench`

    def _names_one(self, args: list[str]) -> bool:
        """A file that is named like a benchmark is the model, if the line can be read that way."""
        if not args or args[0] not in BENCHMARKS:
            return False
        if not os.path.exists(args[0]) or {"-h", "--help"}.intersection(args):
            return True
        try:
            self.commands[BY_FLAGS].make_context("", list(args))
        except typer.TyperException:
            return True
        return False


def bench(context_settings: dict[str, Any]) -> typer.Typer:
    """Measure speed and memory, drafting, attention or a server, or hold this build to an earlier one."""
    epilog = "With no benchmark named, as in `forerun bench MODEL`, the flags choose one: speed by default."
    app = typer.Typer(
        cls=_Benchmarks,
        context_settings=context_settings,
        help=bench.__doc__,
        epilog=epilog,
        add_completion=False,
        rich_markup_mode=None,
    )
    for name, (kind, _) in BENCHMARKS.items():
        app.command(name, help=kind.__doc__)(_subcommand(name, kind))
    app.command(BY_FLAGS, hidden=True)(with_flags(_by_flags, lambda group, name: name not in _NOT_BY_FLAGS))
    return app


def _subcommand(name: str, kind: type[BenchSettings]) -> Callable[..., None]:
    def on_a_model(model: Model, *, as_json: Json = False, settings: Any, options: Options) -> None:
        _run(name, model, settings, options, as_json)

    def on_none(*, as_json: Json = False, settings: Any, options: Options) -> None:
        _run(name, None, settings, options, as_json)

    command: Callable[..., None] = on_none if name in MODELLESS else on_a_model
    command.__annotations__["settings"] = kind
    return with_flags(command, lambda group, flag: group is kind or flag in kind.OPTIONS)


def _by_flags(
    model: OptionalModel = None, *, as_json: Json = False, flags: SelectingFlags, options: Options
) -> None:
    """Run the benchmark that the flags ask for. `forerun bench --help` lists the benchmarks by name."""
    name, settings = translate(model, flags, options)
    _run(name, model, settings, options, as_json)


def _run(name: str, model: str | None, settings: BenchSettings, options: Options, as_json: bool) -> None:
    settings.check(options)
    if name not in ("serving", "gpu"):
        from forerun.runtime.gpus import unless_asked

        options = unless_asked(options)
        if model is not None and options.devices == "torchrun":
            follow_if_second(model, _with_every_drafter(options, settings))
    module = import_module(f"forerun.measure.{BENCHMARKS[name][1]}")
    with progress_line() as progress:
        report = module.run(model, options, settings, progress)
    write_report(report, as_json)


def _with_every_drafter(options: Options, settings: BenchSettings) -> Options:
    """As rank 0 will load the model: a draft's head changes the plan that both ranks replay."""
    from forerun.measure.drafting.lineup import drafter_sets

    names = {
        name for arm in drafter_sets(options, getattr(settings, "drafters", None)).values() for name in arm
    }
    return replace(options, draft=sorted(names) or "off")
