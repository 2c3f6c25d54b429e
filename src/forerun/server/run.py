"""A job as it runs: events cross from the engine's thread to the event loop, and become deltas."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from time import perf_counter

from forerun.chat import Reply, Text
from forerun.engine.results import Echo, Piece
from forerun.engine.sequence import Event
from forerun.errors import ForerunError, GrammarError, UnavailableError
from forerun.server.errors import ApiError
from forerun.server.job import Job
from forerun.server.log import RequestRecord
from forerun.server.metrics import Metrics
from forerun.server.request import Answer, Delta, PackedLogprob, Part
from forerun.server.workload import Workload

_BURST = 64  # deltas at a time, so that one request's backlog does not hold the loop
_Logprobs = list[PackedLogprob] | None


class Run:
    """The engine never waits for a reader. A backlog is at most the answers themselves."""

    def __init__(self, job: Job, metrics: Metrics, record: RequestRecord, stream: bool) -> None:
        self._job, self._metrics, self._record, self._stream = job, metrics, record, stream
        record.prompt_tokens = sum(map(len, job.prompts))
        self._loop = asyncio.get_running_loop()
        self._inbox: deque[tuple[int, Event, _Logprobs, float]] = deque()  # by answer, with the time
        self._ready = asyncio.Event()
        self._roused = False  # a wake-up is on its way, so a block of tokens costs only one
        self._echoes: dict[int, _Logprobs] = {}
        turns = [turn for turn in job.turns for _ in range(job.request.n)]
        self._readers = [turn.reader() if turn else None for turn in turns]
        self._deltas: list[list[Delta]] = [[] for _ in turns]
        self._begun: set[int] = set()
        self._times = [perf_counter()] * job.count  # of each answer's latest token
        self._answers: dict[int, Answer] = {}
        self._failed = False

    @property
    def answers(self) -> list[Answer]:
        return [self._answers[index] for index in sorted(self._answers)]

    def start(self) -> None:
        try:
            for prompt, work in enumerate(self._job.work):
                work.start(partial(self._deliver, prompt * self._job.request.n))
        except ForerunError as error:
            for work in self._job.work:
                work.cancel()
            raise ApiError(503, str(error)) from error

    def cancel(self) -> None:
        for work in self._job.work:
            work.cancel()
        self._metrics.unfinished(
            self._job.count - len(self._answers), "error" if self._failed else "cancelled"
        )

    def fail(self, error: ApiError) -> None:
        self._deliver(0, 0, error)

    async def __aiter__(self) -> AsyncIterator[list[Delta]]:
        while len(self._answers) < self._job.count:
            await self._ready.wait()
            self._ready.clear()
            self._roused = False  # before the inbox is read, or an event could go unnoticed
            while self._inbox:
                deltas = self._take()
                if deltas:
                    yield deltas
                if self._inbox:
                    await asyncio.sleep(0)

    def _deliver(self, first: int, choice: int, event: Event) -> None:
        """On the engine's thread."""
        packed = None
        if isinstance(event, Piece | Echo) and event.logprobs is not None:
            packed, event = [PackedLogprob(entry) for entry in event.logprobs], replace(event, logprobs=[])
        self._inbox.append((first + choice, event, packed, perf_counter()))
        if not self._roused:
            self._roused = True
            with suppress(RuntimeError):  # the step under way at an exit outlives the event loop
                self._loop.call_soon_threadsafe(self._ready.set)

    def _take(self) -> list[Delta]:
        deltas: list[Delta] = []
        while self._inbox and len(deltas) < _BURST:
            if deltas and isinstance(self._inbox[0][1], Exception):
                break  # the tokens before a failure still go out
            index, event, logprobs, time = self._inbox.popleft()
            if isinstance(event, Piece):
                deltas.append(self._delta(index, event, logprobs, time))
            elif isinstance(event, Echo):
                self._echoes[index // self._job.request.n] = logprobs
            elif isinstance(event, Exception):
                self._failed = True
                status = (
                    503
                    if isinstance(event, UnavailableError)
                    else 400
                    if isinstance(event, GrammarError)
                    else 500
                )
                raise ApiError(getattr(event, "status", status), str(event))
        return deltas

    def _delta(self, index: int, piece: Piece, logprobs: _Logprobs, time: float) -> Delta:
        reader, first, output = self._readers[index], index not in self._begun, piece.output
        self._begun.add(index)
        prompt, choice = divmod(index, self._job.request.n)
        parts: list[Part] = [Text(piece.text)] if piece.text else []
        if reader:
            parts = reader.read(piece.text, output.finish_reason if output else None)
        delta = Delta(index, parts, piece.token_ids, logprobs, piece.guessed_by)
        if first:
            stats = self._job.work[prompt].stats
            delta = replace(delta, prompt_logprobs=self._echoes.get(prompt), stats=stats)
            if not choice:
                self._metrics.prompt(stats)
                self._record.cached_tokens = (self._record.cached_tokens or 0) + stats.cached_tokens
        if piece.token_ids:
            self._metrics.token(time - self._times[index], first=first)
            self._record.generated_tokens = (self._record.generated_tokens or 0) + len(piece.token_ids)
            self._record.first_token = self._record.first_token or time
        self._times[index] = time
        if not self._stream:
            self._deltas[index].append(delta)
        if output is None:
            return delta
        reply = reader.reply() if reader else Reply(output.text, "", [])
        answer = Answer(
            **vars(reply),
            index=index,
            deltas=self._deltas[index],
            output=output,
            reasoning_tokens=self._job.work[prompt].thinking_tokens(choice),
            finish_reason=reader.finish_reason(output.finish_reason) if reader else output.finish_reason,
        )
        self._answers[index] = answer
        self._metrics.finished(answer.finish_reason, output.stats)
        return replace(delta, answer=answer)


@contextmanager
def running(workload: Workload, job: Job, record: RequestRecord, stream: bool = False) -> Iterator[Run]:
    """Starts the job. Leaving cancels whatever is unfinished."""
    run = Run(job, workload.metrics, record, stream)
    with workload.watching(run), workload.admitted(job.count):
        run.start()
        try:
            yield run
        finally:
            run.cancel()
