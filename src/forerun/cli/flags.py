"""Flags from dataclasses of options, so that an option is defined once."""

import json
from collections.abc import Callable
from dataclasses import Field, fields, is_dataclass
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, get_args, get_origin

import typer

from forerun.errors import ForerunError
from forerun.options import Spec

MODEL_HELP = "A hub name (owner/repo, or owner/repo:Q4_K_M for GGUF), a folder of safetensors or a GGUF file."
Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP, show_default=False)]
OptionalModel = Annotated[str | None, typer.Argument(metavar="[MODEL]", help=MODEL_HELP)]
Json = Annotated[bool, typer.Option("--json", help="Print the whole result as JSON.")]

_METAVARS: dict[Any, str] = {int: "N", float: "X", str: "TEXT", dict: "JSON"}
_OWN_METAVARS = {
    "draft": "DRAFTER",
    "drafters": "DRAFTER[+...]",
    "kv_layout": "LAYOUT",
    **dict.fromkeys(("draft_costs", "prompts", "plot", "trace", "report", "gate", "gpu"), "FILE"),
}
_ALIASES = {"chat_template": ("--chat-template-file",)}  # as llama-server has it
# What a shell offers for an option that takes a model too. Where no word fits, it offers files.
_SUGGESTED = {"draft": ("auto", "off", "lookup", "suffix", "recycle", "grammar", "mtp", "window", "self")}


def with_flags(
    command: Callable[..., None], offered: Callable[[type, str], bool] = lambda group, name: True
) -> Callable[..., None]:
    """Gives typer a flag for each option in the command's dataclass parameters, and the command instances."""
    parameters = signature(command).parameters
    groups: dict[str, Any] = {
        name: item.annotation for name, item in parameters.items() if is_dataclass(item.annotation)
    }
    options = {
        name: [x for x in fields(group) if "spec" in x.metadata and offered(group, x.name)]
        for name, group in groups.items()
    }

    def call(**values: Any) -> None:
        built = {
            name: group(**{item.name: _value(item, values.pop(item.name)) for item in options[name]})
            for name, group in groups.items()
        }
        command(**values, **built)

    own = [item for name, item in parameters.items() if name not in groups]
    flags = [_flag(item) for items in options.values() for item in items]
    call.__name__, call.__doc__ = command.__name__, command.__doc__
    call.__annotations__ = {item.name: item.annotation for item in own + flags}
    vars(call)["__signature__"] = Signature(own + flags)
    return call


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
    annotation = Annotated[kind | None, option]
    return Parameter(item.name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _value(item: Field[Any], given: Any) -> Any:
    if given is None or given == []:
        return item.default
    if item.metadata["spec"].kind is not dict:
        return given
    try:
        value = json.loads(given)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ForerunError(f"{_name(item)} takes a JSON object, such as '{{\"2\": 1}}', not {given!r:.80}")
    return value
