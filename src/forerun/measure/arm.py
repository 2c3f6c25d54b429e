"""What an engine must do to be compared, and how forerun does it."""

from collections.abc import Sequence
from itertools import pairwise
from time import perf_counter
from typing import NamedTuple, Protocol

from forerun.cache.prefix import PageTable
from forerun.engine.results import Output
from forerun.errors import ForerunError
from forerun.llm import LLM
from forerun.measure.timed import Pass, timed
from forerun.sampling.params import SamplingParams

ROW_TRIES = 2  # the first step of a new size may allocate, so the better one counts


class Arm(Protocol):
    """Each method returns seconds. The cache starts empty, but for `kept` tokens of the last prompt."""

    def decode(self, prompt: list[int], steps: int, kept: int = 0) -> float:
        """From the first greedy token until `steps` more have become text, end tokens or not."""

    def prefill(self, prompt: list[int], kept: int = 0) -> float:
        """From the request to its first token."""

    def rows(self, tokens: list[int], depth: int, counts: Sequence[int]) -> list[float] | None:
        """One step of each count of rows, all with logits, after `tokens[:depth]`. None if it cannot."""


def greedy(tokens: int, *, ignore_eos: bool = True) -> SamplingParams:
    return SamplingParams(max_tokens=tokens, temperature=0, repeat_penalty=1, ignore_eos=ignore_eos)


class Streamed(NamedTuple):
    arrivals: list[float]  # when each token reached the caller, from the request
    output: Output


class OwnArm:
    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self.hit_rates: list[float] = []  # of attention's guesses in the last decode

    def decode(self, prompt: list[int], steps: int, kept: int = 0) -> float:
        arrivals, output = self.stream(prompt, greedy(steps + 1), kept)
        self.hit_rates = output.stats.attention_hit_rates
        return arrivals[-1] - arrivals[0]

    def prefill(self, prompt: list[int], kept: int = 0) -> float:
        return self.stream(prompt, greedy(1), kept).arrivals[0]

    def rows(self, tokens: list[int], depth: int, counts: Sequence[int]) -> list[float]:
        with self._llm._driver.paused() as engine:
            backend, cache, table = engine.runner.backend, engine.runner.cache, PageTable()
            if not cache.reserve(table, depth + max(counts)):
                raise ForerunError(f"the cache cannot hold {depth + max(counts)} tokens; raise memory")

            def step(start: int, count: int, logits: int) -> float:
                batch = [
                    engine.runner.segment(table, tokens[start : start + count], logits=logits, start=start)
                ]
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
        passes: list[Pass] = []
        with self._llm._driver.paused() as engine:
            runner = engine.runner
            engine.runner = timed(runner, passes)
        try:
            steps = len(self.stream(prompt, params).arrivals) - 1
        finally:
            engine.runner = runner
        return sum(b.started - a.ended for a, b in pairwise(passes[-steps - 1 :])) / steps

    def _catch_up(self, table: PageTable, tokens: list[int]) -> None:
        """A recurrent model resumes only at a checkpoint, so this makes one at the end of `tokens`."""
        runner = self._llm._runner
        while chunk := tokens[table.length : table.length + runner.capacity.rows]:
            if not runner.cache.reserve(table, table.length + len(chunk)):
                return
            runner.run([runner.segment(table, chunk)])
            runner.cache.advance(table, chunk)
        runner.cache.checkpoint(table)

    def stream(self, prompt: list[int], params: SamplingParams, kept: int = 0) -> Streamed:
        cache, table = self._llm._runner.cache, PageTable(prompt=len(prompt))
        with self._llm._driver.paused():
            cache.adopt(table, prompt, kept)
            if cache.recurrent:
                self._catch_up(table, prompt[:kept])
            cache.clear()
            cache.release(table)
        started = perf_counter()
        pieces = [(perf_counter() - started, piece.output) for piece in self._llm.stream(prompt, params)]
        output = pieces[-1][1]
        assert output is not None
        if output.stats.cached_tokens != kept:
            raise ForerunError(f"the cache could not keep {kept} tokens between rounds; raise memory")
        return Streamed([arrival for arrival, _ in pieces], output)
