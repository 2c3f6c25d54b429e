"""`forerun serve`: the model over HTTP."""

from dataclasses import replace
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from forerun.cli import llama_flags
from forerun.cli.flags import Model
from forerun.cli.ranks import follow_if_second
from forerun.cli.terminal import note
from forerun.options import QUEUE, Options, Switches

_HOST = typer.Option("--host", metavar="HOST", help="The address to listen on; 0.0.0.0 is all of them.")
_PORT = typer.Option(metavar="N", min=0, max=65535, help="The port; 0 takes a free one.")
_ALIAS = typer.Option(metavar="NAME", help="The model's name in replies.")
_KEY = typer.Option(
    metavar="KEY",
    envvar=["FORERUN_API_KEY", "LLAMA_API_KEY"],
    help="Require this key, or any of several separated by commas. Repeatable.",
)
_ALLOWED = typer.Option(
    metavar="NAME", help="A name that clients may use for this host, besides localhost; * is any. Repeatable."
)
_ORIGIN = typer.Option(metavar="ORIGIN", help="Let web pages from this origin call; * is any. Repeatable.")
_PARALLEL = typer.Option(metavar="N", min=1, help="Most answers in a batch; the others wait.")
_QUEUE = typer.Option(metavar="N", min=1, help="Most answers waiting or running; more get a 429.")
_DRAIN = typer.Option(metavar="SECONDS", min=0, help="How long answers may go on after SIGTERM or Ctrl-C.")
_NO_PREFILTER = typer.Option("--no-prefilter", hidden=True)  # to measure it; the results are the same


def serve(
    model: Model,
    *,
    host: Annotated[str, _HOST] = "127.0.0.1",
    port: Annotated[int, _PORT] = 8080,
    alias: Annotated[str | None, _ALIAS] = None,
    api_key: Annotated[list[str] | None, _KEY] = None,
    allowed_host: Annotated[list[str] | None, _ALLOWED] = None,
    cors_origin: Annotated[list[str] | None, _ORIGIN] = None,
    parallel: Annotated[int | None, _PARALLEL] = None,
    queue: Annotated[int, _QUEUE] = QUEUE,
    drain: Annotated[int, _DRAIN] = 25,
    no_prefilter: Annotated[bool, _NO_PREFILTER] = False,
    options: Options,
) -> None:
    """Serve the model to OpenAI, Anthropic and llama-server clients."""
    from forerun.engine import Engine
    from forerun.server import listen
    from forerun.server.app import create_app
    from forerun.server.guard import AccessGuard
    from forerun.server.limits import ServerLimits
    from forerun.server.service import Service, model_name

    follow_if_second(model, options)
    guard = AccessGuard.from_flags(host, api_key or (), allowed_host or (), cors_origin or ())
    # Before the model, so that a port in use is reported at once.
    with listen.listen(host, port) as listener:
        engine = Engine(model, replace(options, _switches=Switches(prefilter=not no_prefilter)))
        if parallel:
            engine.limit_running(parallel)
        service = Service(engine, alias or model_name(model), ServerLimits(queue=queue))
        if engine.chat_template is None:
            note(f"{model} has no chat template, so only plain text is continued; give --chat-template")
        if not guard.keys and not listen.is_loopback(listener):
            note(f"warning: anyone who can reach {host} can use this server; give --api-key")
        if not guard.keys and "*" in (*guard.hosts, *guard.origins):
            note("warning: with *, any web page that you visit can use this server; give --api-key")
        listen.Server(create_app(service, guard), service, drain).run([listener])


class ServeCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:  # a shell is completing half a line
            return super().parse_args(ctx, args)
        valued = [x for x in self.params if isinstance(x, TyperOption) and not x.is_flag]
        ours, notes = llama_flags.translate(args, {name for option in valued for name in option.opts})
        rest = super().parse_args(ctx, ours)
        for line in notes:
            note(line)
        return rest
