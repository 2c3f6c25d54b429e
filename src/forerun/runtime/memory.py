"""How the one memory budget is divided among weights, pages and recurrent states."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

from forerun.cache.pages import pages_for
from forerun.errors import ForerunError
from forerun.options import Options, format_size
from forerun.runtime.devices import Footprint

_STATE_SHARE = 0.25  # of what the weights leave
_MOST_STATES = 256


class Limits(NamedTuple):
    """For each model. Memory is taken as they are needed."""

    pages: int
    states: int


def divide(budget: int, sizes: Sequence[Footprint], name: str, options: Options) -> Limits:
    """A context that was asked for comes before all states but one."""
    fixed, page, state = map(sum, zip(*sizes, strict=True))
    needed = fixed + state + pages_for(options.context or 1) * page
    if needed > budget:
        what = name + (" and its draft" if len(sizes) > 1 else "")
        what += f" with a context of {options.context}" if options.context else ""
        remedy = "free some memory" if options.memory is None else "raise memory"
        fits = options.context and fixed + state < budget
        raise ForerunError(
            f"{what} needs {format_size(needed)} of memory, and the budget is {format_size(budget)}; "
            f"{remedy}, or try {'a smaller context' if fits else 'weights=q4 or a smaller model'}"
        )
    states = 0
    if state:
        wanted = min(max(int((budget - fixed) * _STATE_SHARE) // state, 1), _MOST_STATES)
        states = min(wanted, 1 + (budget - needed) // state)
    return Limits((budget - fixed - states * state) // page, states)


def give_back_freed() -> None:
    """glibc would keep the tens of megabytes in which headers and tokenizers were parsed."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))
