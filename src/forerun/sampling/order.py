"""The samplers' names, as llama.cpp spells them, and the order in which they run."""

import re
from collections.abc import Iterable

from forerun.errors import ForerunError

DEFAULT_ORDER = ("penalties", "dry", "temperature", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc")
_NAMES = {name.replace("_", ""): name for name in DEFAULT_ORDER} | {
    "temp": "temperature",
    "nucleus": "top_p",
    **dict.fromkeys(("typ", "typical", "typicalp"), "typ_p"),
}


def split_names(texts: Iterable[str]) -> list[str]:
    """Each text holds one name or several."""
    return [name for text in texts for name in re.split(r"[;,\s]+", text) if name]


def sampler_name(given: str) -> str:
    if name := _NAMES.get(re.sub("[-_]", "", given.lower())):
        return name
    raise ForerunError(f"samplers has no {given!r:.80}; choose from {', '.join(DEFAULT_ORDER)}")


def checked_order(texts: Iterable[str]) -> tuple[str, ...]:
    order: list[str] = []
    for name in map(sampler_name, split_names(texts)):
        if name in order:
            raise ForerunError(f"samplers lists {name} twice; list it once")
        order.append(name)
    return tuple(order)
