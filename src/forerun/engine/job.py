"""How a caller hears a request's events: by callback from an `EngineJob`, or by blocking in `wait`."""

import logging
import weakref
from collections.abc import Callable, Generator
from functools import partial
from queue import Empty, SimpleQueue
from time import perf_counter

from forerun.engine.driver import Driver
from forerun.engine.generation import Echoing, Generation, Warming
from forerun.engine.request import GenerationRequest
from forerun.engine.results import Piece
from forerun.engine.sequence import Event, Sequence
from forerun.errors import ForerunError, GrammarError, UnavailableError
from forerun.runtime.runner import MAX_SEQUENCES

Unstarted = Callable[[Callable[[Event], None]], Sequence]  # given where to deliver its events

_log = logging.getLogger("forerun")
_WINDOW = MAX_SEQUENCES // 2  # of one call's requests in the engine at once, so that other callers get a turn


class EngineJob:
    """A prompt and its choices, ready to run. Starting and cancelling it never wait."""

    def __init__(self, request: GenerationRequest, driver: Driver) -> None:
        self.params = request.params
        self._driver = driver
        self._started = False
        kind = Warming if request.extras.prompt_logprobs is None else Echoing
        first = kind(request, _unheard)
        self.stats = first.stats  # it alone runs the prompt, and these change as that goes on
        self._choices = [first, *(Generation(request, _unheard, i) for i in range(1, request.extras.choices))]
        for follower in self._choices[1:]:
            follower.leader, follower.use_cache = first, True

    @property
    def choices(self) -> list[Generation]:
        """For a benchmark, which may give one another sampler before the start."""
        return self._choices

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

    def thinking_tokens(self, choice: int) -> int:
        """How many of a finished choice's tokens lie in its block of thinking, with the tags."""
        constraint = self._choices[choice].sampler.constraint
        return constraint.thinking_tokens if constraint else 0


def wait(driver: Driver, requests: list[Unstarted]) -> Generator[tuple[int, Event], None, None]:
    """Runs the requests, and yields each event with its request's index. Leaving early cancels them all."""
    events: SimpleQueue[tuple[int, Event]] = SimpleQueue()
    live: dict[int, Sequence] = {}
    started = 0

    def post(index: int, event: Event) -> None:
        events.put((index, event))

    try:
        while live or started < len(requests):
            if fresh := range(started, min(started + _WINDOW - len(live), len(requests))):
                live.update((i, requests[i](partial(post, i))) for i in fresh)
                driver.submit([live[i] for i in fresh])
                started = fresh.stop
            try:
                index, event = events.get(timeout=1)
            except Empty:
                driver.check_open()  # a fork in mid-stream leaves the engine's thread behind
                continue
            if isinstance(event, Exception):
                which = f"prompt {index}: " if len(requests) > 1 else ""
                raise failure(event, which) from event.__cause__
            if not isinstance(event, Piece) or event.output:
                del live[index]
            yield index, event
    finally:
        for sequence in live.values():
            sequence.cancelled = True


def failure(event: Exception, prefix: str = "") -> ForerunError:
    """An error of the caller's own, since many requests may hear of one event."""
    kind = type(event) if isinstance(event, GrammarError | UnavailableError) else ForerunError
    return kind(f"{prefix}{event}")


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
