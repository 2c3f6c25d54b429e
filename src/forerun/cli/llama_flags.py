"""llama-server's common flags, as ours."""

from collections.abc import Collection, Sequence

from forerun.errors import ForerunError

HELP = (
    "llama-server's -m, -md, -c, -np, -t, -a, -ctk and -ctv (f16, q8_0 or q4_0) work too. "
    "Its --jinja, -fa and -ngl are accepted, and change nothing."
)
_SHORT = {
    "-a": "--alias",
    "-c": "--ctx-size",
    "-ctk": "--cache-type-k",
    "-ctv": "--cache-type-v",
    "-fa": "--flash-attn",
    "-m": "--model",
    "-md": "--model-draft",
    "-ngl": "--n-gpu-layers",
    "--gpu-layers": "--n-gpu-layers",
    "-np": "--parallel",
    "-t": "--threads",
}
_RENAMED = {"--ctx-size": "--context", "--model-draft": "--draft"}
_AUTOMATIC = {"--ctx-size": ("0",), "--parallel": ("-1",), "--threads": ("-1", "0")}
_CACHE_SIDES = ("--cache-type-k", "--cache-type-v")
_CACHE_TYPES = {"f16": "f16", "q8_0": "q8", "q4_0": "q4"}
_NEEDLESS = {
    "--jinja": "the chat template is always run as Jinja",
    "--flash-attn": "attention always runs in tiles",
    "--n-gpu-layers": "--device says where the whole model runs",
}
_SWITCH_VALUES = ("on", "off", "auto", "true", "false", "enabled", "disabled", "1", "0", "-1")
_VALUED = {*_SHORT.values()} - {"--flash-attn"}


def translate(arguments: Sequence[str], valued: Collection[str]) -> tuple[list[str], list[str]]:
    """Our arguments, and notes for the user. `valued` names our flags that take a value."""
    left, ours, notes, cache = list(arguments), [], [], {}
    while left and left[0] != "--":
        given, equals, value = (argument := left.pop(0)).partition("=")
        flag = _SHORT.get(given, given)
        takes_value = flag in _VALUED or flag in valued
        if not equals and (takes_value or (flag == "--flash-attn" and left and left[0] in _SWITCH_VALUES)):
            if not left:
                raise ForerunError(f"{given} needs a value")
            value = left.pop(0)
        if flag in _NEEDLESS:
            notes.append(f"{given} changes nothing: {_NEEDLESS[flag]}")
        elif flag in _CACHE_SIDES:
            if value not in _CACHE_TYPES:
                raise ForerunError(f"{given} must be one of {', '.join(_CACHE_TYPES)}, not {value!r}")
            cache[flag] = _CACHE_TYPES[value]
        elif flag == "--model":
            ours.append(value)
        elif not takes_value:
            ours.append(argument)
        elif value not in _AUTOMATIC.get(flag, ()):
            ours.append(f"{_RENAMED.get(flag, flag)}={value}")
    if cache:
        if any(argument.startswith("--kv=") for argument in ours):
            raise ForerunError("--kv says the same as -ctk and -ctv; give one or the other")
        keys, values = (cache.get(side, "f16") for side in _CACHE_SIDES)
        ours.append(f"--kv={keys}" if keys == values else f"--kv={keys}-{values}")
    return ours + left, notes
