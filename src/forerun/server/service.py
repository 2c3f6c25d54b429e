"""A model as every protocol sees it, with no HTTP."""

import asyncio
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
from forerun.sampling.params import check_tokens
from forerun.server.errors import ApiError, Overflow
from forerun.server.job import Job, check_limits
from forerun.server.limits import ServerLimits, at_most
from forerun.server.metrics import Metrics
from forerun.server.request import Prompt, Request
from forerun.server.run import Run

_T = TypeVar("_T")
_CHARACTERS_PER_TOKEN = 6  # more than prose or code has
_BULKY = 256_000  # bytes of body


class Service:
    """`prepare`, `encode` and `format` block, and any thread may call them. The rest is the event loop's."""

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
        # Bulky requests have a lane of their own, so that they hold up only each other.
        self._quick = ThreadPoolExecutor(8, "forerun-request")
        self._bulky = ThreadPoolExecutor(1, "forerun-bulky-request")

    @property
    def failure(self) -> ApiError | None:
        cause = self.engine.status().failure
        return self._closed or (ApiError(503, cause) if cause else None)

    @property
    def format(self) -> ChatFormat:
        if self._format is None:
            raise ApiError(400, f"{self.name} has no chat template; start the server with --chat-template")
        return self._format

    def encode(self, prompt: Prompt) -> list[int]:
        """Whether or not the context holds it."""
        if isinstance(prompt, Conversation):
            return self.format.encode(prompt)
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt)
        return check_tokens("the prompt", prompt, self.vocabulary)

    def prepare(self, request: Request) -> Job:
        if not request.prompts:
            raise ApiError(400, "the prompt is empty; give at least one token", "prompt")
        check_limits(request, self.limits)
        if prediction := request.params.prediction:
            # The engine searches it in every step, and no answer could use more. The text is the same.
            kept = prediction[: _CHARACTERS_PER_TOKEN * self.context]
            request = replace(request, params=replace(request.params, prediction=kept))
        turns = [
            self.format.prepare(x, request.params) if isinstance(x, Conversation) else None
            for x in request.prompts
        ]
        prompts = [self._fitting(prompt, turn) for prompt, turn in zip(request.prompts, turns, strict=True)]
        if request.echo and request.params.logprobs is not None:
            entries = sum(map(len, prompts)) * request.n * (request.params.logprobs + 1)
            at_most(entries, self.limits.echoed, "the count of echoed log-probabilities", "echo")
        work = [
            self.engine.prepare(tokens, turn.params if turn else request.params, _extras(request, turn))
            for tokens, turn in zip(prompts, turns, strict=True)
        ]
        return Job(request, prompts, turns, work)

    async def offload(self, call: Callable[[], _T], size: int = 0) -> _T:
        lane = self._bulky if size > _BULKY else self._quick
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
    def running(self, job: Job) -> Iterator[Run]:
        """Starts the job. Leaving cancels whatever is unfinished."""
        if failure := self.failure:
            raise failure
        with self.admitted(job.count):
            run = Run(job, self.metrics)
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

    def _fitting(self, prompt: Prompt, turn: Turn | None) -> list[int]:
        tokens = turn.tokens if turn else self.encode(prompt)
        try:
            return self.engine.encode(tokens)
        except ContextOverflowError as error:
            raise Overflow(error.tokens, error.context, "messages" if turn else "prompt") from None


def model_name(model: str) -> str:
    """For clients, who need not know where a file lies."""
    path = os.path.expanduser(model)
    return os.path.basename(os.path.abspath(path)) if os.path.exists(path) else model


def _extras(request: Request, turn: Turn | None) -> Extras:
    thinking = turn.thinking if turn else None
    return Extras(
        stream=True,
        choices=request.n,
        prompt_logprobs=request.params.logprobs if request.echo else None,
        use_cache=request.cache_prompt,
        draft=request.speculate,
        keep_special=turn.keep_special if turn else request.keep_special,
        thinking=thinking and replace(thinking, budget=request.thinking_budget),
    )
