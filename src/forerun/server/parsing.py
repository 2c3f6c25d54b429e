"""From a request's bytes to a checked body."""

import json
import math
import re
from itertools import islice
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from forerun.load.text import well_formed
from forerun.server.errors import ApiError
from forerun.server.limits import ServerLimits, at_most

_T = TypeVar("_T")
Json = dict[str, Any]
ListOf = Annotated[list[_T], Field(fail_fast=True)]  # one wrong item is enough to report, however long it is
Refusals = dict[str, tuple[Any, ...]]

_LARGEST_INTEGER = 10**38
# A PNG, JPEG, WebP or GIF in base64, with any of JSON's escapes but that of a quote.
_PICTURE = re.compile(rb"(?:iVBORw0KGg|9j\\?[/_]|UklGR|R0lGOD)[\w+/\\%-]*")
_MOST_FOUND = 10_000  # such runs, which text holds by chance too
_PREAMBLE = re.compile("^(Input should be|Value error,) ")


class Body(BaseModel):
    """Fields that we do not know are accepted, and null is as good as absent."""

    model_config = ConfigDict(extra="allow", protected_namespaces=())
    # What would change the result and we lack, each with the values that change nothing. Subclasses add.
    refused: ClassVar[Refusals] = {}
    holds_pictures: ClassVar[bool] = False  # so it may be larger

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = {name: value for name, value in data.items() if value is not None}
        refused = {k: v for kind in reversed(cls.__mro__) for k, v in vars(kind).get("refused", {}).items()}
        for name, neutral in refused.items():
            if name in given and given[name] not in neutral:
                fix = f" or send {json.dumps(neutral[0])}" if neutral else ""
                raise ApiError(
                    400, f"{name} is not supported; leave it out{fix}", name, "unsupported_parameter"
                )
        return given


_B = TypeVar("_B", bound=BaseModel)


def aliased(default: Any, *names: str, **settings: Any) -> Any:
    """A field that a client may send under any of these names. The first that is present counts."""
    return Field(default, validation_alias=AliasChoices(*names), **settings)


def size_without_pictures(data: bytes) -> int:
    return len(data) - sum(
        found.end() - found.start() for found in islice(_PICTURE.finditer(data), _MOST_FOUND)
    )


def parse_json(data: bytes, limits: ServerLimits) -> Any:
    # Only pictures may take a body over the limit. Other JSON costs many times its size to read.
    if len(data) > limits.body and size_without_pictures(data) > limits.body:
        most = f"{limits.body} bytes, not counting pictures in PNG, JPEG, WebP or GIF"
        raise ApiError(413, f"the body is over the limit of {most}; send less")
    try:
        return json.loads(data)
    except RecursionError:
        raise _too_deep(limits) from None
    except json.JSONDecodeError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}", code="invalid_json") from None
    except UnicodeError:
        raise ApiError(400, "the body is not valid UTF-8", code="invalid_json") from None
    except ValueError:
        raise _too_large() from None


def check_json(value: Any, limits: ServerLimits) -> None:
    """Refuses what JSON's grammar or Python's reader lets through, and later code could not bear.

    Lone surrogates, in names and in values, become U+FFFD in place.
    """
    level, count = [value], 0
    for _ in range(limits.nesting + 1):
        count += len(level)
        at_most(count, limits.values, "the count of values in the body")
        below: list[Any] = []
        for item in level:
            if isinstance(item, list):
                item[:] = map(_mended, item)
                below += item
            elif isinstance(item, dict):
                pairs = [(well_formed(name), _mended(x)) for name, x in item.items()]
                if pairs != list(item.items()):  # a batch's requests share their flags' values
                    item.clear()
                    item.update(pairs)
                below += (*item, *item.values())
            elif isinstance(item, int) and abs(item) >= _LARGEST_INTEGER:
                raise _too_large()
            elif isinstance(item, float) and not math.isfinite(item):
                raise ApiError(400, f"the body holds the number {item}; send finite numbers")
        if not (level := below):
            return
    raise _too_deep(limits)


def parse_body(kind: type[_B], value: Any) -> _B:
    if not isinstance(value, dict):
        raise ApiError(400, "the body must be a JSON object")
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        faults = [
            (_path(value, x["loc"], x["type"] == "missing"), x) for x in error.errors(include_url=False)
        ]
        # Each arm of a union has its complaint, and the one that got deepest is the one that was meant.
        field = faults[0][0][:1]
        path, fault = max((x for x in faults if x[0][:1] == field), key=lambda x: len(x[0]))
        name = "".join(f"[{x}]" if isinstance(x, int) else f".{x:.80}" for x in path).removeprefix(".")
        if fault["type"] == "missing":
            raise ApiError(400, f"{name} is required", name, "missing_required_parameter") from None
        wanted = dict.fromkeys(_PREAMBLE.sub("", x["msg"]) for at, x in faults if at == path)
        verb = " should be" if fault["msg"].startswith("Input should be ") else ":"
        message = f"{name or 'the body'}{verb} {', or '.join(wanted)}"
        raise ApiError(400, message, name or None, "invalid_value") from None


def _path(value: Any, location: tuple[int | str, ...], missing: bool) -> list[int | str]:
    """Pydantic's location, without the names that it gives the arms of unions."""
    path: list[int | str] = []
    for step in location[:-1] if missing else location:
        if (isinstance(value, dict) and step in value) or (isinstance(value, list) and isinstance(step, int)):
            path.append(step)
            value = value[step]  # type: ignore[index]
    return [*path, location[-1]] if missing else path


def _mended(value: Any) -> Any:
    return well_formed(value) if isinstance(value, str) else value


def _schema_of_text(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        schema = json.loads(value)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the text is not valid JSON ({error})") from None
    check_json(schema, ServerLimits())
    return schema


Schema = Annotated[Json, BeforeValidator(_schema_of_text)]  # vLLM's clients may send it as a string


def _too_deep(limits: ServerLimits) -> ApiError:
    return ApiError(400, f"the body is nested more than {limits.nesting} deep; flatten it", code="over_limit")


def _too_large() -> ApiError:
    return ApiError(400, "the body holds an integer of more than 38 digits; send a smaller one")
