"""A request for callers that cannot wait on a queue: its events arrive by callback."""

import logging
import weakref
from collections.abc import Callable
from functools import partial
from time import perf_counter

from forerun.engine.driver import Driver
from forerun.engine.generation import Echoing, Generation, Warming
from forerun.engine.request import Request
from forerun.engine.sequence import Event
from forerun.errors import ForerunError

_log = logging.getLogger("forerun")


class Job:
    """Making one takes time in proportion to the prompt. Starting and cancelling it never wait."""

    def __init__(self, request: Request, driver: Driver) -> None:
        self.params = request.params
        self._driver = driver
        self._started = False
        kind = Warming if request.extras.prompt_logprobs is None else Echoing
        first = kind(request, _unheard)
        self.stats = first.stats  # it alone runs the prompt, and these change as that goes on
        self._choices = [first, *(Generation(request, _unheard, i) for i in range(1, request.extras.choices))]
        for follower in self._choices[1:]:
            follower.leader, follower.use_cache = first, True

    def start(self, deliver: Callable[[int, Event], None]) -> None:
        """`deliver(choice, event)` runs on the engine's thread, so it should only pass the event on."""
        if self._started:
            raise ForerunError("this request has been started already; prepare another")
        self._started = True
        for choice, sequence in enumerate(self._choices):
            sequence.deliver = partial(_pass_on, weakref.ref(sequence), deliver, choice)
            sequence.started = perf_counter()
        self._driver.submit(self._choices)

    def cancel(self, choice: int | None = None) -> None:
        """Work stops within a step, and no last event follows."""
        for sequence in self._choices if choice is None else [self._choices[choice]]:
            sequence.cancelled = True


def _pass_on(
    sequence: weakref.ref[Generation], deliver: Callable[[int, Event], None], choice: int, event: Event
) -> None:
    """The reference is weak so that a finished sequence is freed at once, and not by the cycle collector."""
    try:
        deliver(choice, event)
    except Exception as error:  # such as an event loop that has closed
        _log.warning("cancelling a request whose receiver failed with %r", error)
        if unheard := sequence():
            unheard.cancelled = True


def _unheard(event: Event) -> None:
    raise AssertionError("a job has no events before it starts")
