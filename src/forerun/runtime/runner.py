"""A model ready to run, with its backend, its cache and its costs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from time import perf_counter

from forerun.cache.prefix import PageTable, PrefixCache
from forerun.load import Checkpoint
from forerun.models import record_plan, trained_context
from forerun.options import MAX_GUESSES
from forerun.plan.batch import Backend, Batch, Capacity, Logits, Segment
from forerun.plan.layout import Layouts
from forerun.plan.ops import Plan
from forerun.runtime.costs import CostCurve
from forerun.runtime.machine import page_faults

MAX_SEQUENCES = 64  # that run at once; more wait their turn
TOP_K = 64  # candidates a row: room for the usual top_k of 40 or 50, and for a few that penalties push out
DRAFT_TOP_K = 24
GUESSING = Capacity(MAX_GUESSES, DRAFT_TOP_K)  # of a plan that runs nothing but guesses


@dataclass(frozen=True)
class Model:
    """A plan that has no memory yet."""

    name: str
    plan: Plan
    context: int  # as trained
    is_head: bool = False  # it reads the target's hidden states, and its pages mirror the target's
    guesser: Plan | None = None  # a drafter's plan that runs on this model's weights and cache

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Model":
        return cls(checkpoint.name, record_plan(checkpoint), trained_context(checkpoint))


@dataclass(frozen=True)
class Runner:
    plan: Plan
    backend: Backend
    cache: PrefixCache
    costs: CostCurve
    capacity: Capacity
    context: int
    threads: int
    short_of_memory: bool  # the budget set the context, not the model or the user
    layouts: Layouts

    def segment(
        self,
        table: PageTable,
        tokens: list[int],
        parents: Sequence[int] = (),
        logits: int = 0,
        start: int | None = None,
    ) -> Segment:
        """Rows for slots that the table has reserved: from `start`, or else from its end."""
        start = table.length if start is None else start
        # A tree's row may lie in a later slot than its position. Its guess then sees all, and so is exact.
        guessing = min(max(start + len(tokens) - self.cache.exact_length(table), 0), len(tokens))
        return Segment(tokens, start, table.pages, list(parents), logits, table.state, guessing)

    def guesser(self, plan: Plan) -> "Runner":
        """Runs a `Model.guesser`. It holds nothing but activations."""
        plan = replace(plan, cache=self.plan.cache)
        backend = self.backend.companion(plan, GUESSING, own_cache=False)
        return replace(self, plan=plan, backend=backend, capacity=GUESSING)

    def run(self, batch: Batch) -> Logits:
        started, faults = perf_counter(), page_faults()
        logits = self.backend.run(batch)
        seconds = perf_counter() - started
        load = self.costs.load([(x.start, len(x.tokens), x.logits) for x in batch])
        self.costs.observe(load, seconds, faulted=page_faults() != faults)
        return logits
