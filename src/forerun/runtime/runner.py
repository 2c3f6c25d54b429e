"""Models ready to run: each with its backend, its cache and its costs, all under one memory budget."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from time import perf_counter

from forerun.cache.pages import PagePool, pages_for
from forerun.cache.prefix import PrefixCache
from forerun.errors import ForerunError
from forerun.load import Checkpoint
from forerun.models import record_plan, trained_context
from forerun.options import MAX_GUESSES, Options, format_size, pair, parse_size
from forerun.plan.batch import Backend, Batch, Capacity, Logits
from forerun.plan.layout import Layouts
from forerun.plan.ops import Plan
from forerun.plan.shapes import PAGE
from forerun.runtime.costs import CostCurve
from forerun.runtime.devices import draft_backend, draft_footprint, target_backend, target_footprint
from forerun.runtime.machine import free_memory, usable_threads
from forerun.runtime.profile import tuned_layouts

MAX_SEQUENCES = 64  # that run at once; more wait their turn
TOP_K = 64  # candidates a row: room for the usual top_k of 40 or 50, and for a few that penalties push out
_DRAFT_TOP_K = 24
_FREE_SHARE = 0.9  # of free memory, as the budget when none is given


@dataclass(frozen=True)
class Model:
    """A plan that has no memory yet."""

    name: str
    plan: Plan
    context: int  # as trained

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

    def run(self, batch: Batch) -> Logits:
        started = perf_counter()
        logits = self.backend.run(batch)
        seconds = perf_counter() - started
        self.costs.observe(self.costs.load([(x.start, len(x.tokens), x.logits) for x in batch]), seconds)
        return logits


def load_runners(models: Sequence[Model], options: Options) -> list[Runner]:
    """The target, then its draft models. They share threads, and each may hold the same count of pages."""
    target = models[0]
    context = options.context or target.context
    if context > target.context:
        raise ForerunError(
            f"context is {context}, but {target.name} reaches {target.context} tokens; ask for fewer"
        )
    pages = page_limit(models, options)
    # Old prefixes may fill a budget that the user set; unasked, they keep one context's worth.
    idle_limit = pages_for(context) if options.memory is None else pages
    threads = options.threads or usable_threads()

    runners: list[Runner] = []
    for model, plan in zip(models, _plans(models, options), strict=True):
        capacity = _capacity(options, TOP_K if model is target else _DRAFT_TOP_K)
        layouts = _layouts(plan, options, threads)
        if runners:
            backend = draft_backend(runners[0].backend, plan, capacity, options, layouts.compute)
        else:
            backend = target_backend(plan, capacity, options, threads, layouts.compute)
        cache = PrefixCache(PagePool(backend, plan.cache.page_bytes, pages, layouts), idle_limit)
        held, short = min(context, model.context, pages * PAGE), pages * PAGE < context
        runners.append(Runner(plan, backend, cache, CostCurve(plan), capacity, held, threads, short, layouts))
    return runners


def page_limit(models: Sequence[Model], options: Options) -> int:
    """How many pages of each model the budget holds beside their weights and activations."""
    if options.memory is None:
        budget, remedy = int(free_memory() * _FREE_SHARE), "free some memory"
    else:
        budget, remedy = parse_size(options.memory), "raise memory"
    capacity = _capacity(options, TOP_K)
    target, *drafts = _plans(models, options)
    sizes = [target_footprint(target, capacity, options)]
    sizes += [draft_footprint(target, plan, capacity, options) for plan in drafts]
    fixed, page_bytes = sum(x.fixed for x in sizes), sum(x.page for x in sizes)
    needed = fixed + pages_for(options.context or 1) * page_bytes
    if needed > budget:
        what = models[0].name + (" and its draft" if len(models) > 1 else "")
        what += f" with a context of {options.context}" if options.context else ""
        smaller = (
            "a smaller context" if options.context and fixed < budget else "weights=q4 or a smaller model"
        )
        raise ForerunError(
            f"{what} needs {format_size(needed)} of memory, and the budget is {format_size(budget)}; "
            f"{remedy}, or try {smaller}"
        )
    return (budget - fixed) // page_bytes


def _plans(models: Sequence[Model], options: Options) -> list[Plan]:
    """With their KV types. Beside a quantized cache a draft's is q8: q4 would cost it right guesses."""
    target, *drafts = (model.plan for model in models)
    shape = target.cache.stored_as(options.kv)
    small = shape.keys.quantized or shape.values.quantized
    return [
        replace(target, cache=shape),
        *(replace(x, cache=x.cache.stored_as("q8")) if small and x.cache.quantizable else x for x in drafts),
    ]


def _layouts(plan: Plan, options: Options, threads: int) -> Layouts:
    asks = "auto" in (options.kv_layout, options.compute_layout) and options.device != "reference"
    auto = (asks and tuned_layouts(plan, threads)) or Layouts()
    prompt, decode = (auto.prompt, auto.decode) if options.kv_layout == "auto" else pair(options.kv_layout)
    return Layouts(
        auto.compute if options.compute_layout == "auto" else options.compute_layout, prompt, decode
    )


def _capacity(options: Options, top_k: int) -> Capacity:
    return Capacity(options.prefill_chunk + MAX_SEQUENCES + MAX_GUESSES, top_k)
