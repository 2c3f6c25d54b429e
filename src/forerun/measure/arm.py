"""What an engine must do to be compared, and how forerun does it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from time import perf_counter
from typing import Protocol

from forerun.cache.prefix import PageTable
from forerun.errors import ForerunError
from forerun.llm import LLM
from forerun.plan.batch import Backend, Batch, Logits, Segment
from forerun.sampling.params import SamplingParams

ROW_TRIES = 2  # the first step of a new size may allocate, so the better one counts


class Arm(Protocol):
    """Each method starts with an empty cache, and returns seconds."""

    def decode(self, prompt: list[int], steps: int) -> float:
        """From the first greedy token until `steps` more have become text, end tokens or not."""

    def prefill(self, prompt: list[int]) -> float:
        """From the request to its first token."""

    def rows(self, tokens: list[int], depth: int, counts: Sequence[int]) -> list[float] | None:
        """One step of each count of rows, all with logits, after `tokens[:depth]`. None if it cannot."""


def greedy(tokens: int) -> SamplingParams:
    return SamplingParams(max_tokens=tokens, temperature=0, repeat_penalty=1, ignore_eos=True)


class OwnArm:
    def __init__(self, llm: LLM) -> None:
        self._llm = llm

    def decode(self, prompt: list[int], steps: int) -> float:
        arrivals = self._stream(prompt, greedy(steps + 1))
        return arrivals[-1] - arrivals[0]

    def prefill(self, prompt: list[int]) -> float:
        return self._stream(prompt, greedy(1))[0]

    def rows(self, tokens: list[int], depth: int, counts: Sequence[int]) -> list[float]:
        with self._llm._driver.paused() as engine:
            backend, cache, table = engine.runner.backend, engine.runner.cache, PageTable()
            if not cache.reserve(table, depth + max(counts)):
                raise ForerunError(f"the cache cannot hold {depth + max(counts)} tokens; raise memory")

            def step(start: int, count: int, logits: int) -> float:
                batch = [Segment(tokens[start : start + count], start, table.pages, [], logits)]
                started = perf_counter()
                backend.run(batch)
                return perf_counter() - started

            try:
                step(0, depth, 1)
                return [min(step(depth, count, count) for _ in range(ROW_TRIES)) for count in counts]
            finally:
                cache.release(table)

    def python(self, prompt: list[int], params: SamplingParams) -> float:
        """The mean time of a decoding step that is spent outside the backend."""
        with self._timed() as backend:
            steps = len(self._stream(prompt, params)) - 1
        return sum(backend.gaps[-steps:]) / steps

    def _stream(self, prompt: list[int], params: SamplingParams) -> list[float]:
        """When each token reached the caller, from the request."""
        with self._llm._driver.paused() as engine:
            engine.runner.cache.clear()
        started = perf_counter()
        return [perf_counter() - started for _ in self._llm.stream(prompt, params)]

    @contextmanager
    def _timed(self) -> Iterator["_TimedBackend"]:
        with self._llm._driver.paused() as engine:
            runner = engine.runner
            backend = _TimedBackend(runner.backend)
            engine.runner = replace(runner, backend=backend)
        try:
            yield backend
        finally:
            engine.runner = runner


class _TimedBackend:
    def __init__(self, backend: Backend) -> None:
        self.gaps: list[float] = []  # before each run, since the end of the last
        self._backend = backend
        self._ended = perf_counter()

    def run(self, batch: Batch) -> Logits:
        self.gaps.append(perf_counter() - self._ended)
        logits = self._backend.run(batch)
        self._ended = perf_counter()
        return logits

    def add_pages(self, count: int) -> None:
        self._backend.add_pages(count)

    def copy_slots(self, sources: list[int], targets: list[int]) -> None:
        self._backend.copy_slots(sources, targets)
