"""How a coroutine hears a request's events. No thread waits for them."""

import asyncio
from collections.abc import AsyncGenerator

from forerun.engine.job import EngineJob, failure
from forerun.engine.results import Output, Piece
from forerun.engine.sequence import Event


async def results(job: EngineJob) -> AsyncGenerator[Piece | Output, None]:
    """Runs a job of one choice, and yields its pieces or its output. Leaving early cancels it."""
    loop = asyncio.get_running_loop()
    events: asyncio.Queue[Event] = asyncio.Queue()

    def deliver(choice: int, event: Event) -> None:
        try:
            loop.call_soon_threadsafe(events.put_nowait, event)
        except RuntimeError:  # the loop has closed, perhaps during this very step
            job.cancel()

    try:
        job.start(deliver)
        while True:
            event = await events.get()
            if isinstance(event, Exception):
                raise failure(event) from event.__cause__
            assert isinstance(event, Piece | Output)
            yield event
            if isinstance(event, Output) or event.output:
                return
            if not events.empty():
                await asyncio.sleep(0)  # or a backlog would hold the loop
    finally:
        job.cancel()
