"""The Jinja dialect that chat templates are written in. A template comes with a model, and is not trusted."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextvars import ContextVar
from datetime import datetime
from functools import wraps
from time import thread_time
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from forerun.load.quoting import keep_stand_ins

Render = Callable[[Mapping[str, Any]], str]

# A turn of a loop is one step, and a call five. Published templates take a few dozen for each message.
MOST_STEPS = 2_000_000
MOST_CHARACTERS = 1 << 27  # in any one value, and in the prompt
MOST_SECONDS = 20  # of its thread's CPU time, since one step on a long text can be slow
# Methods and filters that make as many items as an argument says, so the check cannot wait for the result.
_PADDING = ("batch", "center", "expandtabs", "indent", "ljust", "rjust", "slice", "zfill")
_steps_left: ContextVar[int] = ContextVar("steps_left")
_deadline: ContextVar[float] = ContextVar("deadline")


def compile_template(source: str) -> Render:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
    environment.filters |= {"tojson": _to_json, "_counted": _counted, "_bounded": _bounded}
    environment.filters |= {name: _padding(f) for name, f in environment.filters.items() if name in _PADDING}
    del environment.globals["lipsum"]  # it loops where no step is counted
    tree = _Metering().visit(environment.parse(source)).set_environment(environment)
    template = environment.from_string(tree, {"raise_exception": _refuse, "strftime_now": _now})

    def render(variables: Mapping[str, Any]) -> str:
        _steps_left.set(MOST_STEPS)
        _deadline.set(thread_time() + MOST_SECONDS)
        pieces, size = [], 0
        for piece in template.generate(variables):
            pieces.append(piece)
            _check_size(size := size + len(piece))
        return "".join(pieces)

    return render


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**"})

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _step(5)
        if getattr(function, "__name__", None) in _PADDING and isinstance(
            getattr(function, "__self__", None), str
        ):
            function = _padding(function)
        return _bounded(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator != "+" and isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() + right.bit_length() if operator == "*" else left.bit_length() * right
            if bits > 4096:
                _refuse("it computes too large a number")
        elif operator == "*":
            for items, times in ((left, right), (right, left)):
                if isinstance(items, Sized) and isinstance(times, int):
                    _check_size(len(items) * times)
        return _bounded(super().call_binop(context, operator, left, right))


class _Metering(NodeTransformer):
    """Jinja has no hook for loops or for `~`, so they go through filters."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = nodes.Filter(node.iter, "_counted", [], [], None, None, lineno=node.lineno)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        return nodes.Filter(self.generic_visit(node), "_bounded", [], [], None, None, lineno=node.lineno)


@pass_context  # or Jinja would run it while compiling, on a constant
def _counted(_: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _step(1)
        yield item


def _step(cost: int) -> None:
    if (left := _steps_left.get() - cost) < 0:
        _refuse(f"it took more than {MOST_STEPS:,} steps, and may never end")
    if thread_time() > _deadline.get():
        _refuse(f"it took more than {MOST_SECONDS} seconds, and may never end")
    _steps_left.set(left)


def _padding(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)  # Jinja reads a filter's attributes to know what to pass it
    def checked(*args: Any, **kwargs: Any) -> Any:
        _check_size(max((x for x in (*args, *kwargs.values()) if isinstance(x, int)), default=0))
        return function(*args, **kwargs)

    return checked


def _bounded(value: Any) -> Any:
    if isinstance(value, str | list | tuple):
        _check_size(len(value))
    return value


def _check_size(size: int) -> None:
    if size > MOST_CHARACTERS:
        _refuse(f"it makes more than {MOST_CHARACTERS:,} characters")


class _Generation(Extension):
    """{% generation %} marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it on the instance)

    def parse(self, parser: Parser) -> nodes.Node:
        line = parser.stream.expect("name:generation").lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, it keeps the keys' order and leaves HTML's characters alone."""
    text = json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    return keep_stand_ins(text) if ensure_ascii else text


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _now(format: str) -> str:
    return datetime.now().strftime(format)
