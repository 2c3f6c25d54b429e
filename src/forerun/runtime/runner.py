"""A model ready to run, with its backend, its cache and its costs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any, NamedTuple

from forerun.cache.prefix import PageTable, PrefixCache
from forerun.load import Checkpoint
from forerun.models import record_plan, trained_context
from forerun.plan.batch import Backend, Batch, Capacity, Outputs, Segment
from forerun.plan.layout import Layouts
from forerun.plan.ops import Plan
from forerun.runtime.costs import CostCurve

MAX_SEQUENCES = 64  # that run at once; more wait their turn
ON_CPU = "the CPU"
TOP_K = 64  # candidates a row: room for the usual top_k of 40 or 50, and for a few that penalties push out


@dataclass(frozen=True)
class Model:
    """A plan that has no memory yet."""

    name: str
    plan: Plan
    context: int  # as trained
    top_k: int = TOP_K
    own_pages: bool = True  # or it follows the first model's page numbers, and has no prefix tree
    companions: tuple[tuple[Plan, Capacity], ...] = ()  # for the budget to hold; see `Runner.companion`
    reserved: int = 0  # bytes of the budget that it leaves for a model which `load_beside` will load

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Model":
        return cls(checkpoint.name, record_plan(checkpoint), trained_context(checkpoint))


class KeptRows(NamedTuple):
    """A sequence's rows of a step that are about to become its table's text."""

    table: PageTable
    tokens: list[int]
    outputs: Outputs  # the whole batch's
    rows: list[int]  # in the batch, one for each token
    answered: int  # how many of the last rows led to a new token
    stats: Any  # the request's
    last_logits: int  # if any was answered, the last row's place among those with logits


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
    readers: list[Callable[[KeptRows], None]] = field(default_factory=list)  # of the plan's named outputs
    placement: str = ON_CPU  # as a phrase
    on_gpu: int = 0  # bytes of weights and activations there, with those of the models beside it
    drafts_on: str = "cpu"  # the device of whatever is loaded beside it
    spare: int = 0  # bytes of a split model's budget on the host that its own cache cannot fill

    @property
    def failure(self) -> str | None:
        """Why the backend can run no more steps, if that shows between them."""
        return getattr(self.backend, "failure", None)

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
        lossy = min(max(start + len(tokens) - self.cache.exact_length(table), 0), len(tokens))
        pages, windows = table.pages, table.windows
        return Segment(
            tokens, start, pages, list(parents), logits, table.state, lossy, {}, windows, shift=table.shift
        )

    def prefill(self, table: PageTable, tokens: list[int]) -> bool:
        """Adds text to the table, a chunk at a time. False if the cache had room for only part of it."""
        for start in range(0, len(tokens), self.capacity.rows):
            chunk = tokens[start : start + self.capacity.rows]
            if not self.cache.reserve(table, table.length + len(chunk)):
                return False
            self.run([self.segment(table, chunk)])
            self.cache.advance(table, chunk)
        return True

    def companion(self, plan: Plan, capacity: Capacity) -> "Runner":
        """Runs another plan on this model's weights and cache. It holds nothing but activations."""
        plan = replace(plan, cache=self.plan.cache)
        backend = self.backend.companion(plan, capacity, own_cache=False)
        return replace(self, plan=plan, backend=backend, capacity=capacity, readers=[])

    def run(self, batch: Batch) -> Outputs:
        started = perf_counter()
        outputs = self.backend.run(batch)
        seconds = perf_counter() - started
        load = self.costs.load([(x.start, len(x.tokens), x.logits) for x in batch])
        self.costs.observe(load, seconds, outputs.cold)
        return outputs
