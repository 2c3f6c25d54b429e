"""Nothing that was released goes away. `released.txt` lists it, a fact to a line; additions are free."""

import inspect
import re
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path

import pytest
import typer
from typer.core import TyperCommand

import forerun
import forerun.mesh
from forerun import cli
from forerun.cli.app import build_app
from forerun.cli.bench import BY_FLAGS
from forerun.options import Options
from forerun.server.cluster.settings import Settings


def released(section):
    text = Path(__file__).with_name("released.txt").read_text(encoding="utf-8")
    lines = text.partition(f"[{section}]\n")[2].partition("\n\n")[0].splitlines()
    assert lines
    return lines


def arguments(name, function):
    """With its place, if it may be given by place. The keywords behind ** are listed as options."""
    parameters = [x for x in inspect.signature(function).parameters.values() if x.name != "self"]
    for place, x in enumerate(parameters, 1):
        default = "" if x.default is x.empty else f"={x.default!r}"
        if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD, x.VAR_POSITIONAL):
            yield f"{name}({'*' * (x.kind is x.VAR_POSITIONAL)}{x.name}{default}) in place {place}"
        if x.kind in (x.KEYWORD_ONLY, x.POSITIONAL_OR_KEYWORD):
            yield f"{name}({x.name}{default}) by keyword"


def members(name, owner):
    yield from (
        f"{name} derives from {base.__name__}"
        for base in owner.__mro__[1:-1]
        if base.__module__ == "builtins"
    )
    if is_dataclass(owner):
        yield from (f"{name}.{x.name}" for x in fields(owner) if x.name[0] != "_")
    if inspect.isfunction(owner.__init__) and owner is not forerun.Drafter:
        yield from (line for line in arguments(name, owner.__init__) if "(_" not in line)
    for key in dir(owner):
        if key[0] != "_" and not hasattr(Exception, key):
            yield f"{name}.{key}"
            if inspect.isfunction(member := getattr(owner, key)):
                yield from arguments(f"{name}.{key}", member)


def python_names():
    for module in (forerun, forerun.mesh):
        for key in module.__all__:
            yield (name := f"{module.__name__}.{key}")
            thing = getattr(module, key)
            yield from members(name, thing) if inspect.isclass(thing) else arguments(name, thing)
    yield from (f"forerun.mesh.Script.{key}" for key in vars(forerun.mesh.Script()) if key[0] != "_")


def options():
    for x in fields(Options):
        if spec := x.metadata.get("spec"):
            yield f"LLM({x.name}={x.default_factory() if x.default is MISSING else x.default!r})"
            yield from (f"LLM({x.name}) takes {choice}" for choice in spec.choices)
            yield from [f"LLM({x.name}) takes a pair"] if spec.paired else []
    yield from (f"a cluster's args take {name}" for name in Settings.model_fields)


def command_lines():
    root = typer.main.get_command(build_app())
    for name, command in {"": root, **root.commands}.items():
        title = f"forerun {name}".strip()
        command = command.commands[BY_FLAGS] if name == "bench" else command
        places = (x for x in command.params if x.param_type_name == "argument")
        for place, x in enumerate(places, 1):
            yield f"{title}: argument {place} is {x.name}"
            yield from [] if x.required else [f"{title}: argument {place} is optional"]
        for x in command.params:
            if x.param_type_name == "option":
                value = "" if x.is_flag else " VALUE..." if x.multiple else " VALUE"
                default = "" if x.default is None or x.is_flag else f", by default {x.default}"
                yield from (f"{title} {flag}{value}{default}" for flag in (*x.opts, *x.secondary_opts))
                yield from (f"{title} {x.opts[0]} reads {variable}" for variable in x.envvar or ())


SECTIONS = {"python": python_names, "options": options, "commands": command_lines}


@pytest.mark.parametrize("section", SECTIONS)
def test_every_released_name_argument_and_flag_is_still_there(section):
    present = set(SECTIONS[section]())
    assert [line for line in released(section) if line not in present] == []


def test_serve_still_takes_the_flags_of_llama_server(monkeypatch):
    monkeypatch.setattr(TyperCommand, "invoke", lambda command, context: None)
    assert [line for line in released("llama-server") if cli._dispatch(line.split()[1:])] == []


def test_every_released_route_still_answers(tiny_folder):
    from server.rig import Server

    server = Server(forerun.LLM(tiny_folder, threads=1, draft="off"))
    try:
        statuses = {line: server.http.request(*line.split()).status_code for line in released("routes")}
        assert server.http.post("/v1/absent").status_code == 404
    finally:
        server.close()
    # A POST with no body reaches its route, and is refused there.
    assert {x: status for x, status in statuses.items() if status != (400 if "POST" in x else 200)} == {}


def test_every_released_environment_variable_is_still_read():
    source = "".join(x.read_text(encoding="utf-8") for x in Path(forerun.__file__).parent.rglob("*.py"))
    assert [name for name in released("environment") if not re.search(f"[\"']{name}[\"']", source)] == []
