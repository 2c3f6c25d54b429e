"""A model as every protocol sees it, with no HTTP."""

import asyncio
import math
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from forerun.chat import Chat, ChatFormat, Conversation, Turn
from forerun.engine import Engine
from forerun.engine.request import Extras
from forerun.errors import ContextOverflowError
from forerun.sampling.params import SamplingParams
from forerun.server.errors import ApiError, Overflow
from forerun.server.job import Job, check_limits
from forerun.server.limits import ServerLimits, at_most
from forerun.server.metrics import Metrics
from forerun.server.request import Prompt, Request
from forerun.server.run import Run

_T = TypeVar("_T")
# Threads, by the most bytes of body that each lane takes. Large requests then hold up only each other.
_LANES = {16_000: 8, 256_000: 4, math.inf: 1}


class Service:
    """`prepare`, `count` and `format` block, and any thread may call them. The rest is the event loop's."""

    def __init__(self, engine: Engine, name: str, limits: ServerLimits | None = None) -> None:
        self.engine, self.name, self.limits = engine, name, limits or ServerLimits()
        self.created = int(time.time())
        self.context = engine.context
        self.tokenizer = engine.tokenizer
        self.vocabulary = engine.vocabulary
        self.load = 0  # answers waiting or running, and requests that are being read or prepared
        self.metrics = Metrics(engine.status, lambda: self.load)
        self._format = Chat(engine).format
        self._runs: set[Run] = set()
        self._closed: ApiError | None = None
        self._lanes = {most: ThreadPoolExecutor(n, "forerun-request") for most, n in _LANES.items()}

    @property
    def failure(self) -> ApiError | None:
        cause = self.engine.status().failure
        return self._closed or (ApiError(503, cause) if cause else None)

    @property
    def format(self) -> ChatFormat:
        if self._format is None:
            raise ApiError(400, f"{self.name} has no chat template; start the server with --chat-template")
        return self._format

    def count(self, conversation: Conversation) -> int:
        """Its tokens, whether or not the context holds them."""
        return len(self.format.encode(conversation))

    def prepare(self, request: Request) -> Job:
        if not request.prompts:
            raise ApiError(400, "the prompt is empty; give at least one token", "prompt")
        check_limits(request, self.limits)
        fitted = [self._fitting(prompt, request.params) for prompt in request.prompts]
        prompts, turns = [tokens for tokens, _ in fitted], [turn for _, turn in fitted]
        if request.echo and request.params.logprobs is not None:
            entries = sum(map(len, prompts)) * request.n * (request.params.logprobs + 1)
            at_most(entries, self.limits.echoed, "the count of echoed log-probabilities", "echo")
        work = [
            self.engine.prepare(tokens, turn.params if turn else request.params, _extras(request, turn))
            for tokens, turn in zip(prompts, turns, strict=True)
        ]
        return Job(request, prompts, turns, work)

    async def offload(self, call: Callable[[], _T], size: int = 0) -> _T:
        lane = next(lane for most, lane in self._lanes.items() if size <= most)
        return await asyncio.get_running_loop().run_in_executor(lane, call)

    @contextmanager
    def admitted(self, count: int = 1) -> Iterator[None]:
        """Holds places in the queue. An idle server takes any one request."""
        if self.load and self.load + count > self.limits.queue:
            message = f"the queue of {self.limits.queue} answers is full; try again shortly"
            raise ApiError(429, message, code="queue_full")
        self.load += count
        try:
            yield
        finally:
            self.load -= count

    @contextmanager
    def running(self, job: Job, stream: bool = False) -> Iterator[Run]:
        """Starts the job. Leaving cancels whatever is unfinished."""
        if failure := self.failure:
            raise failure
        with self.admitted(job.count):
            run = Run(job, self.metrics, stream)
            self._runs.add(run)
            try:
                run.start()
                yield run
            finally:
                run.cancel()
                self._runs.remove(run)

    def close(self) -> None:
        """Fails every request, now and later."""
        self._closed = ApiError(503, "the server is shutting down; send the request again later")
        for run in self._runs:
            run.fail(self._closed)

    def _fitting(self, prompt: Prompt, params: SamplingParams) -> tuple[list[int], Turn | None]:
        try:
            if not isinstance(prompt, Conversation):
                return self.engine.encode(prompt), None
            turn = self.format.prepare(prompt, params, self.context)
            return self.engine.encode(turn.tokens), turn
        except ContextOverflowError as error:
            raise Overflow(error, "messages" if isinstance(prompt, Conversation) else "prompt") from None


def model_name(model: str) -> str:
    """For clients, who need not know where a file lies."""
    path = os.path.expanduser(model)
    return os.path.basename(os.path.abspath(path)) if os.path.exists(path) else model


def _extras(request: Request, turn: Turn | None) -> Extras:
    thinking = turn.thinking if turn else None
    return Extras(
        stream=True,
        keep_logprobs=False,
        choices=request.n,
        prompt_logprobs=request.params.logprobs if request.echo else None,
        use_cache=request.cache_prompt,
        draft=request.speculate,
        keep_special=turn.keep_special if turn else request.keep_special,
        thinking=thinking and replace(thinking, budget=request.thinking_budget),
    )
