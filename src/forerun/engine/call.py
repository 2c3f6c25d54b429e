"""Requests for a caller that waits: their events arrive through a queue. `job.py` is for one that cannot."""

from collections.abc import Callable, Generator
from queue import Empty, SimpleQueue

from forerun.engine.driver import Driver
from forerun.engine.results import Piece
from forerun.engine.sequence import Event, Sequence
from forerun.errors import ForerunError, GrammarError
from forerun.runtime.runner import MAX_SEQUENCES

Unstarted = Callable[[Callable[[Event], None]], Sequence]  # given where to deliver its events

_WINDOW = MAX_SEQUENCES // 2  # of one call's requests in the engine at once, so that other callers get a turn


def run(driver: Driver, requests: list[Unstarted]) -> Generator[tuple[int, Event], None, None]:
    """Yields each event with its request's index. Leaving early cancels them all."""
    events: SimpleQueue[tuple[int, Event]] = SimpleQueue()
    live: dict[int, Sequence] = {}
    started = 0

    def mailbox(index: int) -> Callable[[Event], None]:
        return lambda event: events.put((index, event))

    try:
        while live or started < len(requests):
            if fresh := range(started, min(started + _WINDOW - len(live), len(requests))):
                live.update((i, requests[i](mailbox(i))) for i in fresh)
                driver.submit([live[i] for i in fresh])
                started = fresh.stop
            try:
                index, event = events.get(timeout=1)
            except Empty:
                driver.check_process()  # a fork in mid-stream leaves the engine's thread behind
                continue
            if isinstance(event, Exception):
                which = f"prompt {index}: " if len(requests) > 1 else ""
                kind = GrammarError if isinstance(event, GrammarError) else ForerunError
                raise kind(f"{which}{event}") from event.__cause__
            if not isinstance(event, Piece) or event.output:
                del live[index]
            yield index, event
    finally:
        for sequence in live.values():
            sequence.cancelled = True
