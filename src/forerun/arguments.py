"""The edge of the Python API, where Python's own complaints about an argument become `ForerunError`.

Arguments are checked where they are used, with messages of their own. This catches what those checks do not
foresee, such as an unknown keyword, an array in place of a flag, or a set inside a tool's schema.
"""

import inspect
import sys
import traceback
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager
from difflib import get_close_matches
from functools import wraps
from typing import Any, TypeVar

from forerun.errors import ForerunError

_Class = TypeVar("_Class", bound=type)
_Result = TypeVar("_Result")
_COMPLAINTS = (TypeError, ValueError, OverflowError, RecursionError)
_NOT_THE_CALLERS = {"forerun", *sys.stdlib_module_names}


class ArgumentError(ForerunError, TypeError, ValueError, OverflowError, RecursionError):
    """An argument that Python itself refused. It is also what Python raised, for those who catch that."""


def public(owner: _Class) -> _Class:
    """Makes a class's public methods raise `ForerunError` for any argument that they cannot use.

    Of `__init__`, only the signature is covered, so that a fault while a model loads is not put down to the
    caller. It uses `reading` for the rest.
    """
    for name, member in list(vars(owner).items()):
        if inspect.isfunction(member) and (name == "__init__" or not name.startswith("_")):
            title = owner.__name__ if name == "__init__" else name
            bound = _explaining(member, title)
            setattr(owner, name, bound if name == "__init__" else _guarded(member, bound, title))
    return owner


@contextmanager
def reading(title: str) -> Iterator[None]:
    """While `title` reads its arguments. What the caller's own code raises is left alone."""
    try:
        yield
    except _COMPLAINTS as error:
        if type(error) not in _COMPLAINTS or not _while_reading(error):
            raise
        cause = str(error).partition("\n")[0]
        raise ArgumentError(f"{title} cannot use one of its arguments: {cause}") from error


def own_work(function: Callable[..., _Result], *values: Any) -> _Result:
    """Calls what reads no argument of the caller's, so that `reading` lets its faults pass as they are."""
    return function(*values)


def _while_reading(error: BaseException) -> bool:
    return all(
        frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_CALLERS
        and frame.f_code is not own_work.__code__
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def _explaining(function: Callable[..., Any], title: str) -> Callable[..., Any]:
    """`function`, with advice for a call that does not fit its signature."""

    @wraps(function)
    def call(*values: Any, **keywords: Any) -> Any:
        try:
            return function(*values, **keywords)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # the function had begun
                raise
            names = list(inspect.signature(function).parameters)[1:]
            close = [
                x for given in keywords if given not in names for x in get_close_matches(given, names, 1)
            ]
            advice = f"; did you mean {close[0]!r}?" if close else ""
            if not close and "params" in names:
                advice = "; sampling settings go in a SamplingParams" * bool(keywords.keys() - names)
            cause = str(error).partition("()")[2].partition(". Did you mean")[0]  # Python 3.13 adds that
            raise ArgumentError(f"{title}(){cause}{advice}") from None

    return call


def _guarded(original: Callable[..., Any], function: Callable[..., Any], title: str) -> Callable[..., Any]:
    """`function` under `reading`, as the same kind of function as the original, since frameworks ask."""

    def plain(*values: Any, **keywords: Any) -> Any:
        with reading(title):
            return function(*values, **keywords)

    async def awaited(*values: Any, **keywords: Any) -> Any:
        with reading(title):
            return await function(*values, **keywords)

    async def streamed(*values: Any, **keywords: Any) -> AsyncGenerator[Any, None]:
        async with aclosing(function(*values, **keywords)) as items:
            with reading(title):
                async for item in items:
                    yield item

    if inspect.isasyncgenfunction(original):
        return wraps(original)(streamed)
    return wraps(original)(awaited if inspect.iscoroutinefunction(original) else plain)
