"""The scheduler and the cache, stepped by hand over a backend that only keeps accounts."""

import itertools
import random

import pytest
from cache.ledger import Ledger, related_text

from forerun.engine.scheduler import Scheduler
from forerun.engine.sequence import Sequence
from forerun.plan.shapes import PAGE
from forerun.runtime.runner import MAX_SEQUENCES


class Request(Sequence):
    verify = commit = None

    def __init__(self, prompt, answer):
        self.events = []
        super().__init__(prompt, self.events.append)
        self.limit = len(prompt) + answer
        self.boundaries = [x for x in (20, 64, 100) if x < len(prompt)]

    @property
    def first_wanted(self):
        return len(self.tokens) - 1


class Simulation:
    def __init__(self, pages, chunk, states=0):
        self.ledger, self.chunk = Ledger(pages, states=states), chunk
        self.scheduler = Scheduler(self.ledger.cache, chunk)
        self.rows = 0
        self._names = itertools.count(1000)

    @property
    def live(self):
        return self.scheduler.running + self.scheduler.waiting

    def add(self, prompt, answer=1):
        """A number stands for that many tokens, shared with no other request."""
        request = Request([next(self._names)] * prompt if isinstance(prompt, int) else prompt, answer)
        self.scheduler.add(request)
        return request

    def step(self):
        work = self.scheduler.next()
        assert len(work) <= MAX_SEQUENCES
        assert sum(item.count for item in work) <= self.chunk + MAX_SEQUENCES
        for request, count, wanted in work:
            assert count > 0
            assert wanted == (count == request.pending)
            tokens = request.tokens[request.table.length :][:count]
            self.ledger.write(request.table, tokens)
            self.ledger.cache.advance(request.table, tokens)
            if request.table.length in request.boundaries:
                self.ledger.cache.checkpoint(request.table)
            self.rows += count
            request.tokens += [len(request.tokens) % 7] * wanted
            if len(request.tokens) == request.limit:
                self.scheduler.finish(request, [])

    def steps_until_done(self, *requests, meanwhile=lambda: None, most=5000):
        for steps in range(most):
            if all(request.events or request.cancelled for request in requests):
                return steps
            meanwhile()
            self.step()
        raise AssertionError(f"not done after {most} steps")


@pytest.mark.parametrize("seed", range(60))
def test_any_traffic_in_tight_memory_ends_with_the_accounts_right(seed):
    rng = random.Random(seed)
    pages = rng.randint(1, 8)
    engine, requests = Simulation(pages, rng.choice([3, 16, 64, 200]), states=[0, 0, 1, 5][seed % 4]), []

    def check():
        engine.ledger.check({request.table: request.tokens for request in engine.live})

    for _ in range(60):
        if rng.random() < 0.2:
            prompt = related_text(rng, pages * PAGE - 1)
            requests.append(engine.add(prompt, rng.randint(1, min(pages * PAGE - len(prompt), 80))))
        if engine.live and rng.random() < 0.03:
            rng.choice(engine.live).cancelled = True
        engine.step()
        check()
    engine.steps_until_done(*requests, meanwhile=check)
    engine.step()
    assert all(len(request.events) == (not request.cancelled) for request in requests)
    assert engine.ledger.cache.available == pages


@pytest.mark.parametrize("chunk", [1, 7, 64, 128, 4096])
@pytest.mark.parametrize("shared", [30, 128, 300])
def test_requests_that_arrive_together_compute_their_shared_prefix_once(chunk, shared):
    engine = Simulation(100, chunk)
    requests = [engine.add([*range(shared), *[500 + n] * (5 + n)]) for n in range(6)]
    engine.steps_until_done(*requests)
    assert engine.rows == shared + sum(5 + n for n in range(6))


def test_a_short_prompt_does_not_wait_for_a_long_one():
    engine = Simulation(100, 32)
    engine.add(3000)
    for _ in range(8):
        assert engine.steps_until_done(engine.add(20)) <= 2


def test_a_long_prompt_that_is_mostly_cached_counts_as_short():
    engine, history = Simulation(100, 32), list(range(2000))
    engine.steps_until_done(engine.add(history))
    engine.add(1500)
    assert engine.steps_until_done(engine.add(history + [7] * 10)) <= 2


@pytest.mark.parametrize("chunk", [1, 3, 32])
def test_a_long_prompt_ends_under_an_endless_stream_of_short_ones(chunk):
    engine = Simulation(200, chunk)
    long = engine.add(20 * chunk)
    assert engine.steps_until_done(long, meanwhile=lambda: engine.add(max(chunk, 2))) <= 4 * 20


@pytest.mark.parametrize("seed", range(10))
def test_a_request_that_needs_most_pages_ends_while_small_ones_keep_coming(seed):
    engine, rng = Simulation(8, 8), random.Random(seed)

    def crowd():
        while len(engine.live) < 12:
            engine.add(rng.randint(30, 64), rng.randint(20, 100))

    crowd()
    large = engine.add(6 * PAGE, 100)
    assert engine.steps_until_done(large, meanwhile=crowd) < 2500


def test_a_small_request_passes_one_that_waits_for_pages():
    engine = Simulation(4, 256)
    engine.add(130, 60)
    blocked, small = engine.add(130), engine.add(10)
    assert engine.steps_until_done(small) == 1
    assert engine.scheduler.waiting == [blocked]


def test_more_requests_than_a_batch_holds_take_turns():
    engine = Simulation(500, 4096)
    assert engine.steps_until_done(*(engine.add(3, 5) for _ in range(3 * MAX_SEQUENCES))) == 3 * 5
