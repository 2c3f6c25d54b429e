"""Flags from dataclasses of options, so that an option is defined once.

An option comes from its flag, else from FORERUN_ and its name, else from the model's entry in the list.
"""

import json
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import Field, fields, is_dataclass
from enum import Enum
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer

from forerun.cli.startup import uncollected
from forerun.errors import ForerunError
from forerun.host.entry import ModelEntry, Overrides
from forerun.options import Options, Spec
from forerun.sampling.params import SamplingParams

MODEL_HELP = (
    "A hub name (owner/repo, or owner/repo:Q4_K_M for GGUF), a folder of safetensors, a GGUF file, "
    "or a name that `forerun list` shows."
)
Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP, show_default=False)]
OptionalModel = Annotated[str | None, typer.Argument(metavar="[MODEL]", help=MODEL_HELP)]
Json = Annotated[bool, typer.Option("--json", help="Print the whole result as JSON.")]
Config = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        envvar=["FORERUN_CONFIG"],
        help="The TOML file that names models. Default: models.toml in FORERUN_HOME or your config folder.",
    ),
]
PictureHosts = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME[:PORT]",
        envvar=["FORERUN_PICTURE_HOST"],
        help="A host that requests' pictures may be fetched from. Repeatable. Default: none.",
    ),
]


class LogLevel(str, Enum):
    debug = "debug"
    info = "info"
    warning = "warning"
    error = "error"


_LogLevel = Annotated[
    LogLevel,
    typer.Option(
        envvar=["FORERUN_LOG_LEVEL"],
        case_sensitive=False,
        metavar="LEVEL",
        help="What to log: debug, info, warning or error.",
    ),
]
_METAVARS: dict[Any, str] = {int: "N", float: "X", str: "TEXT", dict: "JSON"}
_OWN_METAVARS = {
    "draft": "DRAFTER",
    "drafters": "DRAFTER[+...]",
    "kv_layout": "LAYOUT",
    "lora": "ADAPTER",
    **dict.fromkeys(("memory", "disk_cache"), "SIZE"),
    **dict.fromkeys(("draft_costs", "prompts", "plot", "trace", "report", "gate", "gpu"), "FILE"),
}
_ALIASES = {
    "chat_template": ("--chat-template-file",),
    "temperature": ("--temp",),
}  # as llama-server has them
# What a shell offers for an option that takes a model too. Where no word fits, it offers files.
_SUGGESTED = {"draft": ("auto", "off", "lookup", "suffix", "recycle", "grammar", "mtp", "window", "self")}
_TRUTH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)

_log = logging.getLogger("forerun")


def with_flags(
    command: Callable[..., None], offered: Callable[[type, str], bool] = lambda group, name: True
) -> Callable[..., None]:
    """Gives typer a flag for each option in the command's dataclass parameters, and the command instances.

    A `Model` becomes what an engine is given. A parameter of the type `ModelEntry` gets that model's entry,
    and one of the type `Overrides` what the flags and the environment state.
    """
    parameters = signature(command).parameters
    kinds: dict[str, Any] = {
        name: x.annotation for name, x in parameters.items() if is_dataclass(x.annotation)
    }
    groups = {name: kind for name, kind in kinds.items() if kind not in (ModelEntry, Overrides)}
    options = {
        group: [x for x in fields(group) if "spec" in x.metadata and offered(group, x.name)]
        for group in groups.values()
    }
    takes_model = "model" in parameters and parameters["model"].annotation in (Model, OptionalModel)

    def call(_context: typer.Context, **values: Any) -> None:
        if "log_level" in values:
            _log.setLevel(values.pop("log_level").value.upper())
        stated = {group: _stated(group, items, values, _context) for group, items in options.items()}
        overrides, entry = Overrides(stated.get(Options, {}), stated.get(SamplingParams, {})), None
        config = values.pop("config") if takes_model else None
        if takes_model and values["model"] is not None:
            entry = _resolved(values["model"], config, overrides)
            values["model"] = entry.source
            for group, own in ((Options, entry.settings), (SamplingParams, entry.sampling)):
                stated[group] = {x.name: own[x.name] for x in options.get(group, ()) if x.name in own}
        others = {ModelEntry: entry, Overrides: overrides}
        command(
            **values,
            **{x: kind(**stated[kind]) if x in groups else others[kind] for x, kind in kinds.items()},
        )

    own = [item for name, item in parameters.items() if name not in kinds]
    own += [_keyword("config", Config, None)] * takes_model
    own += [_keyword("log_level", _LogLevel, LogLevel.info)] * (Options in options)
    flags = [_keyword("_context", typer.Context), *(_flag(x) for items in options.values() for x in items)]
    call.__name__, call.__doc__ = command.__name__, command.__doc__
    call.__annotations__ = {item.name: item.annotation for item in own + flags}
    vars(call)["__signature__"] = Signature(own + flags)
    return call


def _resolved(model: str, config: Path | None, overrides: Overrides) -> ModelEntry:
    with uncollected():  # this imports NumPy and every architecture
        from forerun.host.catalog import Catalog

    entry = Catalog(config, overrides).resolve(model)
    for note in entry.notes:
        _log.warning("%s", note)
    return entry


def _keyword(name: str, annotation: Any, default: Any = Parameter.empty) -> Parameter:
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _name(item: Field[Any]) -> str:
    return "--" + item.name.replace("_", "-")


def _flag(item: Field[Any]) -> Parameter:
    spec: Spec = item.metadata["spec"]
    name, text = _name(item), spec.help
    kind: Any = str if spec.kind is dict else spec.kind
    metavar = "|".join(spec.choices) or _METAVARS.get(spec.kind)
    if get_origin(kind) is list:
        metavar, text = _METAVARS[get_args(kind)[0]], f"{text} Repeatable."
    if kind is bool and item.default is not False:
        name += f"/--no-{name[2:]}"
    option = typer.Option(
        *_ALIASES.get(item.name, ()), name, help=text, metavar=_OWN_METAVARS.get(item.name, metavar)
    )
    if words := spec.choices or _SUGGESTED.get(item.name):
        option.autocompletion = lambda: words
    default = item.default if spec.kind in (int, float, str, bool) else None
    return _keyword(item.name, Annotated[kind | None, option], default)


def _stated(
    group: Any, items: list[Field[Any]], values: dict[str, Any], context: typer.Context
) -> dict[str, Any]:
    """The options that a flag or a variable gives. It takes the group's flags out of `values`."""
    stated = {}
    for item in items:
        given, source = values.pop(item.name), context.get_parameter_source(item.name)
        variable = f"FORERUN_{item.name.upper()}"
        if source is not None and source.name == "COMMANDLINE":
            is_json = item.metadata["spec"].kind is dict
            stated[item.name] = _json_object(_name(item), given) if is_json else given
        elif group in (Options, SamplingParams) and (text := os.environ.get(variable)):
            try:
                stated[item.name] = from_text(item.name, item.metadata["spec"].kind, text)
                group(**{item.name: stated[item.name]})
            except ForerunError as error:
                raise ForerunError(f"{variable} is set, and {error}") from error
    return stated


def from_text(name: str, kind: Any, text: str) -> Any:
    """An option's value. Text that is not of its kind is left for the option to refuse."""
    if kind is dict:
        return _json_object(name, text)
    if kind is bool:
        return _TRUTH.get(text.strip().lower(), text)
    with suppress(ValueError, RecursionError):
        if get_origin(kind) is not list:
            return kind(text)
        if isinstance(listed := json.loads(text), list) or get_args(kind) == (int,):
            return listed if isinstance(listed, list) else [listed]
    return [text] if get_origin(kind) is list else text


def _json_object(name: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ForerunError(f"{name} takes a JSON object, such as '{{\"2\": 1}}', not {text!r:.80}")
    return value
