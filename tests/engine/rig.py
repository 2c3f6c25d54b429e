"""Ways to watch a real engine, to squeeze it, and to feed it guesses."""

import itertools
import json
import random
import threading

import pytest

from forerun import LLM
from forerun.engine.generation import Generation
from forerun.engine.request import Extras
from forerun.runtime import budget, memory
from forerun.speculate.drafters.foreign import ForeignDraft
from forerun.speculate.drafters.model import DraftModel
from forerun.speculate.tree import NO_DRAFT, ROOT, DraftTree


def text(length, seed=0):
    """Ordinary token ids. Those of one seed are prefixes of each other."""
    rng = random.Random(seed)
    return [rng.randrange(3, 279) for _ in range(length)]


def bits(output):
    logprobs = [
        (x.token_id, x.logprob.hex(), [(i, v.hex()) for i, v in x.top.items()]) for x in output.logprobs
    ]
    return output.token_ids, output.text, output.finish_reason, logprobs


def core_of(llm):
    """Its runner, scheduler and speculator, without pausing them."""
    return llm._engine._driver.core


def with_pages(model, pages, states=12, window_pages=None, **options):
    """An LLM whose budget holds exactly this many pages and states. It drafts only if asked to."""
    options, seen = {"draft": "off"} | options, []

    def divide(_, sizes, *rest):
        """So that `auto` leaves out what it will later."""
        seen[:] = map(sum, zip(*sizes, strict=True))
        return memory.CacheLimits(pages, window_pages or pages, states if seen[3] else 0)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(budget, "divide", divide)
        llm = LLM(model, **options)
    fixed, page, window_page, state = seen
    llm = llm if state or window_page else LLM(model, memory=fixed + pages * page, **options)
    assert core_of(llm).runner.cache.pool.limit == pages
    return llm


def draft_runners(llm):
    speculator = core_of(llm).speculator
    return (
        [x.runner for x in speculator.proposers if isinstance(x, DraftModel | ForeignDraft)]
        if speculator
        else []
    )


def watch(llm, before=lambda step: None):
    """A list that gains each step's row count. `before` runs on the engine's thread, ahead of each step."""
    backend, rows = core_of(llm).runner.backend, []
    run = backend.run

    def counted(batch):
        before(len(rows))
        rows.append(sum(len(segment.tokens) for segment in batch))
        return run(batch)

    backend.run = counted
    return rows


def preempt_at(llm, step):
    """The youngest sequence gives its pages back before that step, counted from now."""
    scheduler, steps = core_of(llm).scheduler, itertools.count()
    schedule = scheduler.next

    def preempting():
        if next(steps) == step:
            scheduler._preempt()
        return schedule()

    scheduler.next = preempting


def settle():
    """Waits until every engine has run out of work."""
    for thread in threading.enumerate():
        if thread.name == "forerun-engine":
            thread.join()


def pages_in_use(llm):
    """In the target's cache and in its drafts'."""
    caches = [x.cache for x in (core_of(llm).runner, *draft_runners(llm))]
    return sum(sum(pool.limit for pool in cache.pools) - cache.room().sum() for cache in caches)


def write_costs(folder, row_price=1e-10, draft_share=0.02):
    """Prices at which a tiny target's step takes some 60 ms, and a draft's takes a share of that."""
    shares = {"target": 1.0} | dict.fromkeys(["self", "mtp", "eagle", "model", "model 2"], draft_share)
    models = {
        name: {"seconds_per_byte": 7e-7 * share, "seconds_per_multiply": row_price * share}
        for name, share in shares.items()
    }
    path = folder / "costs.json"
    path.write_text(json.dumps({"version": 1, "models": models}), encoding="utf-8")
    return path


class Knowing:
    """A user's drafter that knows the texts, and guesses wrong once it has left them."""

    def __init__(self, texts):
        self._texts = texts

    def guess(self, tokens):
        size = len(tokens)
        return {next((x[size] for x in self._texts if len(x) > size and x[:size] == tokens), 0): 0.95}


class Oracle:
    """A speculator that knows the texts, and hides their next tokens among wrong guesses."""

    def __init__(self, llm, texts, depths=range(7)):
        self._runner, self._texts, self._depths = core_of(llm).runner, texts, depths
        self._rng, self.proposers = random.Random(0), []
        core_of(llm).speculator = self

    def draft(self, work):
        rows = self._runner.capacity.rows - sum(item.count for item in work)
        trees = []
        for sequence, _, wanted in work:
            tree = self._tree(sequence.tokens) if wanted and isinstance(sequence, Generation) else NO_DRAFT
            slots = len(sequence.tokens) + len(tree)
            fits = 0 < len(tree) <= rows and self._runner.cache.reserve(sequence.table, slots)
            trees.append(tree if fits else NO_DRAFT)
            rows -= len(trees[-1])
        return trees

    def learn(self, logits, first_rows):
        """It knows all already."""

    def release(self):
        """It holds nothing."""

    stop = release

    def _tree(self, so_far):
        rng, size = self._rng, len(so_far)
        ahead = next((x[size:] for x in self._texts if len(x) > size and x[:size] == so_far), [])
        tokens, parents, tip = [], [], ROOT
        for token in [*ahead[: rng.choice(self._depths)], None]:
            for _ in range(rng.randrange(4)):  # decoys, among them right tokens in wrong places
                decoy = rng.choice([*ahead[:4], rng.randrange(279)]), rng.randrange(ROOT, len(tokens))
                if decoy != (token, tip):
                    tokens.append(decoy[0])
                    parents.append(decoy[1])
            if token is not None:
                tokens.append(token)
                parents.append(tip)
                tip = len(tokens) - 1
        return DraftTree(tokens, parents)


class Listener:
    """Starts a job as a server would, and keeps each choice's events."""

    def __init__(self, llm, prompt, params, **extras):
        self.job = llm._engine.prepare(llm._engine.encode(prompt), params, Extras(**extras))
        self.events = [[] for _ in range(extras.get("choices", 1))]

    def start(self):
        self.job.start(lambda choice, event: self.events[choice].append(event))
        return self

    @property
    def outputs(self):
        """Each choice's last event, once the engine has run out of work."""
        settle()
        return [events[-1] for events in self.events]


def answer(llm, prompt, params, **extras):
    """A job's first output, or its error."""
    return Listener(llm, prompt, params, **extras).start().outputs[0]


def start_together(llm, listeners):
    """They reach the scheduler in this order and before its first step, so the run repeats."""
    arrivals = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(llm._engine._driver, "submit", arrivals.extend)
        for listener in listeners:
            listener.start()
    llm._engine._driver.submit(arrivals)
    return listeners
