"""What the benchmarks do with a loaded model's runner, cache and backend, which no request can ask for."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from forerun.cache.prefix import PageTable
from forerun.engine import Engine
from forerun.errors import ForerunError
from forerun.mesh.rewrite import HITS
from forerun.plan.batch import Backend, Batch, Outputs
from forerun.plan.shapes import PAGE, addresses, pages_for
from forerun.runtime.runner import Runner

Row = NDArray[np.float32]  # [vocabulary]
Watcher = Callable[[Batch, float, float], None]  # hears of each pass, with when it started and ended


def runner_of(engine: Engine) -> Runner:
    with engine.paused() as core:
        return core.runner


def token_bytes(engine: Engine) -> int:
    """Of one token's keys and values."""
    return runner_of(engine).plan.cache.page_bytes // PAGE


def cache_bytes(engine: Engine) -> int:
    """Of the pages that the cache has taken from the system so far."""
    return runner_of(engine).cache.nbytes


def watched(runner: Runner, watcher: Watcher) -> Runner:
    """The same runner, with a backend that tells of its passes."""
    return replace(runner, backend=cast(Backend, _WatchedBackend(runner.backend, watcher)))


@contextmanager
def watching(engine: Engine, watcher: Watcher) -> Iterator[None]:
    with engine.paused() as core:
        runner, core.runner = core.runner, watched(core.runner, watcher)
    try:
        yield
    finally:
        core.runner = runner


@dataclass(frozen=True)
class _WatchedBackend:
    backend: Backend
    watcher: Watcher

    def run(self, batch: Batch) -> Outputs:
        started = perf_counter()
        logits = self.backend.run(batch)
        self.watcher(batch, started, perf_counter())
        return logits

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)


@contextmanager
def without_drafts(engine: Engine) -> Iterator[None]:
    with engine.paused() as core:
        speculator, core.speculator = core.speculator, None
    try:
        yield
    finally:
        with engine.paused():
            core.speculator = speculator


def forget(engine: Engine) -> None:
    """Empties the cache, and the drafters' memory of any text."""
    with engine.paused() as core:
        core.runner.cache.clear()
        if core.speculator:
            core.speculator.forget()


def keep_only(engine: Engine, prompt: list[int], kept: int) -> None:
    """Empties the cache, but for the first `kept` tokens of this prompt."""
    with engine.paused() as core:
        cache, table = core.runner.cache, PageTable(prompt=len(prompt))
        cache.adopt(table, prompt, kept)
        # A recurrent model resumes only at a checkpoint, and a sliding one only where it kept a window.
        if (cache.recurrent or cache.windows) and core.runner.prefill(table, prompt[table.length : kept]):
            cache.checkpoint(table)
        cache.clear()
        cache.release(table)


def step_seconds(engine: Engine, tokens: list[int], depth: int, counts: Sequence[int]) -> list[float]:
    """The backend's time for one step of each count of rows, all with logits, after `tokens[:depth]`."""
    with _tables(engine, [PageTable()]) as [table], engine.paused() as core:
        runner = core.runner
        if not runner.cache.reserve(table, depth + max(counts)):
            raise ForerunError(f"the cache cannot hold {depth + max(counts)} tokens; raise memory")

        def step(start: int, count: int, logits: int) -> float:
            batch = [runner.segment(table, tokens[start : start + count], logits=logits, start=start)]
            started = perf_counter()
            runner.backend.run(batch)
            return perf_counter() - started

        step(0, depth, 1)
        return [step(depth, count, count) for count in counts]


@contextmanager
def prefilled(
    engine: Engine, prompts: Sequence[list[int]], room: int, prefill: Callable[[list[int]], object]
) -> Iterator[None]:
    """Holds the prompts in the cache, with room for that many more tokens each."""
    cache = runner_of(engine).cache
    pages = sum(pages_for(len(prompt) + room) + 1 for prompt in prompts)
    if pages > cache.pool.limit or (cache.recurrent and 2 * len(prompts) > cache.most_tables):
        raise ForerunError("the cache cannot hold the prompts of a batch; raise memory or lower concurrency")
    with _tables(engine, [PageTable() for _ in prompts]) as tables:
        for table, prompt in zip(tables, prompts, strict=True):
            prefill(prompt)
            with engine.paused():
                cache.adopt(table, prompt, len(prompt))
        yield


@contextmanager
def planted(
    engine: Engine, prompts: list[list[int]], prompt_length: int, stops: Sequence[int] = ()
) -> Iterator[None]:
    """Computes each prompt's first page, and files copies as the rest. Attention takes as long over them.

    Pages past `prompt_length` are laid out as decode pages. A recurrent model can resume at the end, and at
    each of `stops`.
    """
    runner, length = runner_of(engine), len(prompts[0])
    cache = runner.cache
    with _tables(engine, [PageTable(prompt=prompt_length) for _ in prompts]) as tables:
        with engine.paused():
            for table, prompt in zip(tables, prompts, strict=True):
                # A page at a time, since a sliding window may have room for no more.
                for end in sorted({*range(PAGE, length, PAGE), *stops, length} - {0}):
                    if not cache.reserve(table, end):
                        raise too_small(len(tables), length)
                    if not table.length:
                        runner.backend.run([runner.segment(table, (prompt * 2)[:PAGE], logits=1)])
                    elif not table.length % PAGE:
                        for pool, pages in zip(cache.pools, table.lists, strict=True):
                            pool.copy(*(addresses([page], range(PAGE)) for page in pages[-2:]))
                    cache.advance(table, prompt[table.length : end])
                    if end in (*stops, length):
                        cache.checkpoint(table)
        yield


def too_small(sequences: int, depth: int) -> ForerunError:
    return ForerunError(f"the cache cannot hold {sequences} x {depth} tokens; lower depth or raise memory")


def logit_rows(
    engine: Engine,
    tokens: list[int],
    depth: int = 1,
    stepwise: bool = False,
    hits: list[NDArray[np.uint8]] | None = None,
) -> Generator[Row, None, None]:
    """The row that predicts each token from `depth` on. The next row may overwrite it.

    This drives the runner, so nothing else may use the engine meanwhile. No cached prefix is used or left.
    Rows past the depth count as decoded, so they may take guesses of attention; `hits` gathers those.
    """
    runner, chunk = runner_of(engine), engine.options.prefill_chunk
    inputs, first = tokens[:-1], depth - 1  # row i predicts token i + 1
    prompt = depth if stepwise or engine.options.attention_speculation is not None else len(inputs)
    table = PageTable(prompt=prompt)
    try:
        start = 0
        while start < len(inputs):
            end = min(start + chunk, prompt if start < prompt else start + 1 if stepwise else len(inputs))
            if not runner.cache.reserve(table, end):
                raise ForerunError(f"the cache has no room for {len(inputs)} tokens; try a smaller context")
            wanted = max(end - max(start, first), 0)
            segment = runner.segment(table, inputs[start:end], logits=wanted, start=start)
            logits = runner.run([segment])
            runner.cache.advance(table, segment.tokens)
            if hits is not None and segment.lossy:
                hits.append(logits.named[HITS][end - start - segment.lossy : end - start].T.astype(np.uint8))
            yield from logits.whole[:wanted]
            start = end
    finally:
        runner.cache.release(table, keep=False)


@contextmanager
def _tables(engine: Engine, tables: list[PageTable]) -> Iterator[list[PageTable]]:
    try:
        yield tables
    finally:
        with engine.paused() as core:
            for table in tables:
                core.runner.cache.release(table)
