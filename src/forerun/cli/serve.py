"""`forerun serve`: models over HTTP."""

import os
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from forerun.cli import address, llama_flags
from forerun.cli.flags import MODEL_HELP, Config, PictureHosts
from forerun.cli.ranks import follow_if_second
from forerun.cli.terminal import note
from forerun.errors import ForerunError
from forerun.host.entry import ModelEntry, Overrides, parse_keep_alive
from forerun.options import QUEUE, Options, Switches
from forerun.sampling.params import SamplingParams

if TYPE_CHECKING:
    from forerun.host.catalog import Catalog


def _option(name: str, metavar: str, help: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, envvar=[f"FORERUN_{name}"], **more)


_MODELS = typer.Argument(
    metavar="[MODEL]...",
    help=f"{MODEL_HELP} Default: all that it shows, each loaded when a request names it.",
    show_default=False,
)
_ALIAS = _option("ALIAS", "NAME", "The one model's name in replies.")
_KEY = typer.Option(
    metavar="KEY",
    envvar=address.KEY_VARIABLES,
    help="Require this key, or any of several separated by commas. Repeatable.",
)
_ALLOWED = _option(
    "ALLOWED_HOST",
    "NAME",
    "A name that clients may use for this host, besides localhost; * is any. Repeatable.",
)
_ORIGIN = _option("CORS_ORIGIN", "ORIGIN", "Let web pages from this origin call; * is any. Repeatable.")
_PARALLEL = _option("PARALLEL", "N", "Most answers in a batch; the others wait.", min=1)
_QUEUE = _option("QUEUE", "N", "Most answers waiting or running; more get a 429.", min=1)
_DRAIN = _option("DRAIN", "SECONDS", "How long answers may go on after SIGTERM or Ctrl-C.", min=0)
_KEEP_ALIVE = _option(
    "KEEP_ALIVE",
    "TIME",
    "How long an idle model stays loaded, such as 90s or 1h; -1 is for ever. Default: 5m.",
)
_NO_PREFILTER = typer.Option("--no-prefilter", hidden=True)  # to measure it; the results are the same
_OFFLINE = typer.Option("--offline", hidden=True)  # this, --hf-token and --pooling are llama-server's

_REPLY_SHAPING = ("logprobs", "post_sampling_probs", "prediction")  # only a request can mean these
_ANY_MODELS_DRAFTS = ("auto", "off", "lookup", "suffix", "recycle", "grammar", "window", "self")


def serve(
    model: Annotated[list[str] | None, _MODELS] = None,
    *,
    host: address.Host = address.HOST,
    port: address.Port = address.PORT,
    alias: Annotated[str | None, _ALIAS] = None,
    api_key: Annotated[list[str] | None, _KEY] = None,
    allowed_host: Annotated[list[str] | None, _ALLOWED] = None,
    cors_origin: Annotated[list[str] | None, _ORIGIN] = None,
    picture_host: PictureHosts = None,
    parallel: Annotated[int | None, _PARALLEL] = None,
    queue: Annotated[int, _QUEUE] = QUEUE,
    drain: Annotated[int, _DRAIN] = 25,
    keep_alive: Annotated[str | None, _KEEP_ALIVE] = None,
    config: Config = None,
    no_prefilter: Annotated[bool, _NO_PREFILTER] = False,
    offline: Annotated[bool, _OFFLINE] = False,
    hf_token: Annotated[str | None, typer.Option(hidden=True)] = None,
    pooling: Annotated[str | None, typer.Option(hidden=True)] = None,
    options: Options,
    params: SamplingParams,
    stated: Overrides,
) -> None:
    """Serve models to OpenAI, Anthropic, Ollama and llama-server clients.

    The sampling flags are defaults, for a request that leaves them out.
    """
    if offline:  # before the hub's client is imported, which reads it then
        os.environ["HF_HUB_OFFLINE"] = "1"
    if hf_token:
        os.environ["HF_TOKEN"] = hf_token
    from forerun.host.catalog import Catalog
    from forerun.load.picture_fetch import listed_hosts
    from forerun.models import open_checkpoint
    from forerun.server import listen
    from forerun.server.app import create_app
    from forerun.server.guard import AccessGuard
    from forerun.server.host import Host
    from forerun.server.limits import ServerLimits

    names = list(dict.fromkeys(model or ()))
    stated = replace(stated, keep_alive=None if keep_alive is None else parse_keep_alive(keep_alive))
    if len(names) != 1:
        _refuse_what_is_one_models(options, alias, pooling)
        # That is the budget of them all.
        stated = replace(stated, settings={x: y for x, y in stated.settings.items() if x != "memory"})
    elif keep_alive is not None:
        note("--keep-alive changes nothing: a server of one model keeps it loaded")
    catalog = Catalog(config, stated)
    given = [_checked(catalog.resolve(name), alias) for name in names]
    if len(given) == 1:
        follow_if_second(given[0].source, Options(**given[0].settings))
    guard = AccessGuard.from_flags(host, api_key or (), allowed_host or (), cors_origin or ())
    limits = ServerLimits(queue=queue, picture_hosts=listed_hosts(picture_host or ()))
    # Before any model, so that a port in use is reported at once.
    with listen.listen(host, port) as listener:
        if len(given) > 1:
            given = [_downloaded(catalog, name, entry) for name, entry in zip(names, given, strict=True)]
        if pooling is not None:
            llama_flags.check_pooling(open_checkpoint(given[0].source), pooling)
        for reason in () if given else catalog.left_out():
            note(f"left out: {reason}")
        served = Host(
            Catalog.of(given) if given else catalog,
            replace(options, _switches=Switches(prefilter=not no_prefilter)),
            given=given,
            parallel=parallel,
            limits=limits,
        )
        if not guard.keys and not listen.is_loopback(listener):
            note(f"warning: anyone who can reach {host} can use this server; give --api-key")
        if not guard.keys and "*" in (*guard.hosts, *guard.origins):
            note("warning: with *, any web page that you visit can use this server; give --api-key")
        listen.Server(create_app(served, guard), served, drain).run([listener])


def offered(group: type, name: str) -> bool:
    return name not in _REPLY_SHAPING


def _refuse_what_is_one_models(options: Options, alias: str | None, pooling: str | None) -> None:
    drafts = [options.draft] if isinstance(options.draft, str) else options.draft
    own = {
        "--alias": alias,
        "--pooling": pooling,
        "--lora": options.lora,
        "--mmproj": options.mmproj,
        "--chat-template": options.chat_template,
        "--draft-costs": options.draft_costs,
        **{f"--draft {name}": True for name in drafts if name not in _ANY_MODELS_DRAFTS},
    }
    if flag := next((flag for flag, value in own.items() if value is not None), None):
        raise ForerunError(f"{flag} belongs to one model; serve that alone, or state it in models.toml")
    if options.devices == "torchrun":
        raise ForerunError("--devices torchrun serves exactly one model; name it")


def _checked(entry: ModelEntry, alias: str | None) -> ModelEntry:
    """The flags and the file were each checked, but not together."""
    Options(**entry.settings), SamplingParams(**entry.sampling)
    return replace(entry, name=alias or entry.name)


def _downloaded(catalog: "Catalog", name: str, entry: ModelEntry) -> ModelEntry:
    """Now, since a request never starts a download."""
    from forerun.models import open_checkpoint

    if entry.size:
        return entry
    open_checkpoint(entry.source)
    return catalog.resolve(name)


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
