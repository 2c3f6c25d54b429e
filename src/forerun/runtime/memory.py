"""How the one memory budget is divided among weights, pages and recurrent states."""

import ctypes
import gc
import sys
import traceback
from collections.abc import Sequence
from typing import NamedTuple

from forerun.errors import ForerunError
from forerun.options import Options, format_size
from forerun.plan.shapes import pages_for

_STATE_SHARE = 0.25  # of what the weights leave
_MOST_STATES = 256
_WINDOW_SHARE = 1 / 3  # of what is left for pages, so that a long context does not crowd out short requests


class Footprint(NamedTuple):
    """A model's bytes, as the memory budget counts them."""

    fixed: int  # weights and activations
    page: int  # of the groups that keep every position
    window_page: int  # of the sliding-window groups
    state: int  # one recurrent state


class CacheLimits(NamedTuple):
    """For each model. Memory is taken as they are needed."""

    pages: int
    window_pages: int  # in each sliding-window group
    states: int


def divide(
    budget: int, sizes: Sequence[Footprint], window: int, context: int, name: str, options: Options
) -> CacheLimits:
    """`window` is the pages that one sequence holds in a sliding-window group. `context` may be cut.

    A context that was asked for comes before all states but one, and all windows but one.
    """
    fixed, page, window_page, state = map(sum, zip(*sizes, strict=True))
    asked = pages_for(options.context or 1)
    needed = fixed + state + asked * page + min(asked, window) * window_page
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
    rest = budget - fixed - states * state
    pages = rest // (page + window_page)  # as short texts use them: as many of one kind as of the other
    if not window_page:
        return CacheLimits(pages, 0, states)
    for_windows = max(window * window_page, int(rest * _WINDOW_SHARE))
    pages = max(pages, asked, min((rest - for_windows) // max(page, 1), pages_for(context)))
    return CacheLimits(pages, min((rest - pages * page) // window_page, pages), states)


def give_back_freed() -> None:
    """glibc would keep the tens of megabytes in which headers and tokenizers were parsed."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
    if release := getattr(sys.modules.get("forerun.backends.cuda.gpu"), "release_unused", None):
        release()  # only where a GPU has been used, since that module imports torch


def give_back_after(error: BaseException | None) -> None:
    """The frames of a failed load, and of its causes, hold all that had been loaded."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.with_traceback(None).__cause__  # a cleared frame still holds its closure
    gc.collect()
    give_back_freed()
