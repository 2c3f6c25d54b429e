"""The Jinja dialect that chat templates are written in. A template comes with a model, and is not trusted."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sized
from contextvars import ContextVar
from datetime import datetime
from functools import wraps
from string import Formatter
from time import thread_time
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from forerun.errors import RunawayTemplateError
from forerun.load.quoting import keep_stand_ins

Render = Callable[[Mapping[str, Any]], str]

# A turn of a loop is one step, and a call five. Published templates take a few dozen for each message.
MOST_STEPS = 2_000_000
MOST_CHARACTERS = 1 << 27  # in any one value, and in the prompt
MOST_SECONDS = 20  # of its thread's CPU time, since one step on a long text can be slow
_MOST_BITS = 4096  # in a number
# These filters pass values on and copy no text. Templates call them on all messages, once for each.
_PASSING = {
    *("attr", "count", "d", "default", "first", "items", "last", "length", "list", "map"),
    *("reject", "rejectattr", "reverse", "select", "selectattr"),
}
# These can write their arguments, or a run of blanks, once for each character of their subject.
_PADDING = {
    *("batch", "center", "expandtabs", "indent", "ljust", "rjust", "slice", "tojson", "translate"),
    *("urlize", "wordwrap", "zfill"),
}
_steps_left: ContextVar[int] = ContextVar("steps_left")
_deadline: ContextVar[float] = ContextVar("deadline")


def compile_template(source: str) -> Render:
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation], finalize=_writable
    )
    filters = environment.filters | {"tojson": _to_json}
    environment.filters = {name: f if name in _PASSING else _foreseen(name, f) for name, f in filters.items()}
    environment.filters |= {"_counted": _counted, "_joined": _joined}
    del environment.globals["lipsum"]  # it loops where no step is counted
    environment.globals["namespace"] = _Namespace
    tree = _Metering().visit(environment.parse(source)).set_environment(environment)
    template = environment.from_string(tree, {"raise_exception": _refuse, "strftime_now": _now})

    def render(variables: Mapping[str, Any]) -> str:
        _steps_left.set(MOST_STEPS)
        _deadline.set(thread_time() + MOST_SECONDS)
        return _concatenated(template.generate(variables))

    return render


def _concatenated(pieces: Iterable[str]) -> str:
    kept, size = [], 0
    for piece in pieces:
        kept.append(piece)
        _check_size(size := size + len(piece))
    return "".join(kept)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})
    concat = staticmethod(_concatenated)  # of what a macro or a block wrote

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        makes_bytes = attr in ("encode", "to_bytes")  # whose methods nothing here bounds
        return not makes_bytes and super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _step(5)
        method = getattr(function, "__wrapped__", function)  # Jinja wraps str.format
        if isinstance(text := getattr(method, "__self__", None), str):
            if method.__name__ == "join" and args:
                args = (list(args[0]), *args[1:])
                _check_call("join", args[0], [text])
            else:
                own = (value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars"))
                _check_call(method.__name__, text, [*args, *own])
        return _bounded(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%" and isinstance(left, str):
            _check_call("%", left, [right])
        elif operator in ("*", "**") and isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() + right.bit_length() if operator == "*" else left.bit_length() * right
            if bits > _MOST_BITS:
                raise RunawayTemplateError("it computes too large a number")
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
        self.generic_visit(node)
        parts = nodes.List(node.nodes, lineno=node.lineno)
        return nodes.Filter(parts, "_joined", [], [], None, None, lineno=node.lineno)


@pass_context  # or Jinja would run it while compiling, on a constant
def _counted(_: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _step(1)
        yield item


def _step(cost: int) -> None:
    if (left := _steps_left.get() - cost) < 0:
        raise RunawayTemplateError(f"it took more than {MOST_STEPS:,} steps, and may never end")
    if thread_time() > _deadline.get():
        raise RunawayTemplateError(f"it took more than {MOST_SECONDS} seconds, and may never end")
    _steps_left.set(left)


def _joined(parts: list[Any]) -> str:
    return "".join(map(str, _writable(parts)))


def _writable(value: Any) -> Any:
    _check_size(_size(value, {}))
    return value


def _foreseen(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """The filter, which first checks the size of what it would make."""
    first = int(hasattr(function, "jinja_pass_arg"))  # some take Jinja's own state before their subject

    @wraps(function)  # Jinja reads a filter's attributes to know what to pass it
    def checked(*args: Any, **kwargs: Any) -> Any:
        subject, rest = args[first], args[first + 1 :]
        if isinstance(subject, Iterator) and not isinstance(subject, LoopContext):
            subject = list(subject)  # or its size is not known
        order = sorted(kwargs, key=lambda key: key != "old")  # as replace takes them
        arguments = [*rest, *(kwargs[key] for key in order)]
        if name == "round" and any(isinstance(x, int) and abs(x) > _MOST_BITS for x in arguments):
            raise RunawayTemplateError("it computes too large a number")
        _check_call("%" if name == "format" else name, subject, arguments)
        return _bounded(function(*args[:first], subject, *rest, **kwargs))

    return checked


def _check_call(name: str, subject: Any, arguments: list[Any]) -> None:
    """Checks beforehand the few filters and methods that can multiply their input. "%" is printf's."""
    size, others = _size(subject, {}), _size(arguments, {})
    _check_size(size + others)
    if name in _PADDING:
        _check_size(size * (others + sum(abs(x) for x in arguments if isinstance(x, int))))
    elif name == "join":
        _check_size(len(subject) * others)
    elif name == "replace" and arguments:
        _check_size(str(subject).count(str(arguments[0])) * others)
    elif name in ("%", "format", "format_map"):
        if name == "%":
            specs = re.findall(r"[%)]([-+# \d.*]*)", str(subject))
        else:
            specs = [spec for _, _, spec, _ in Formatter().parse(subject) if spec is not None]
        widths = " ".join(specs) + (str(arguments) if any("*" in x or "{" in x for x in specs) else "")
        _check_size(len(specs) * (others + max(map(int, re.findall(r"[1-9]\d{0,29}", widths)), default=0)))


def _size(value: Any, known: dict[int, tuple[int, Any]]) -> int:
    """About how long it is as text. A list can hold one long text many times over, at no cost until then."""
    if isinstance(value, str) or not isinstance(value, Collection):
        return len(value) + 1 if isinstance(value, str) else 1
    if id(value) not in known:
        known[id(value)] = 1, value  # it may hold itself; and kept alive, no other takes its id
        parts = [*value, *value.values()] if isinstance(value, Mapping) else value
        known[id(value)] = 1 + sum(_size(part, known) for part in parts), value
    return known[id(value)][0]


def _bounded(value: Any) -> Any:
    if isinstance(value, str | list | tuple):
        _check_size(len(value))
    return value


def _check_size(size: int) -> None:
    if size > MOST_CHARACTERS:
        raise RunawayTemplateError(f"it makes more than {MOST_CHARACTERS:,} characters")


class _Namespace(Namespace):
    def __repr__(self) -> str:
        """Without its contents, which `_size` cannot see."""
        return "<Namespace>"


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
    raise TemplateError(_writable(message))


def _now(format: str) -> str:
    return datetime.now().strftime(format)
